"""`runner flow` resumes, replaces or refuses what its output folder already holds."""

import hashlib
import json
import shutil
from pathlib import Path

import av
import pytest
import torch
from filelock import FileLock

from footage import FLOW, PLACES, Ruler, clip, index, motions, write_frames
from support import Constant, contents, write_frame

pytestmark = pytest.mark.usefixtures("ruler")


def test_files_that_a_power_cut_left_empty_are_made_again(cli):
    cli("flow", clip(), FLOW)
    whole = contents("out")
    for name in ("flow/000001.flo", "pictures/000002.png"):
        Path("out", name).write_bytes(b"")
    cli("flow clip.mp4", FLOW)
    assert contents("out") == whole


@pytest.mark.parametrize(
    "flags", ["--warm_start --backward --overwrite", "--format none --warm_start"]
)
@pytest.mark.parametrize("writes", [2, 5, 7, 11])
def test_an_interrupted_job_resumes_to_the_same_files(cli, register, monkeypatch, flags, writes):
    class Drifting(Ruler):
        def forward(self, frames, start=None):
            return super().forward(frames) + (0 if start is None else start / 3)

    def failing(partial, path):
        if len(done) == writes:
            raise KeyboardInterrupt
        done.append(path)
        return replace(partial, path)

    register("model", Drifting)
    command, done, replace = f"flow {clip()} --model Drifting {flags} --output", [], Path.replace
    cli(command, "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing)
        assert cli.attempt(command, "out").status == 130
    assert not index()["complete"]
    finished = {path: path.stat().st_mtime_ns for path in done if path.parent.name == "flow"}
    cli(command, "out")
    assert contents("out") == contents("whole")
    assert {path: path.stat().st_mtime_ns for path in finished} == finished


def test_a_finished_job_can_get_more_frames_and_outputs(cli, ruler):
    cli("flow", write_frames(PLACES), FLOW, "--stop 3")
    stray = Path(shutil.copy("out/flow/0.flo", "out/flow/3.flo"))
    assert "it holds flow/3.flo" in cli.refusal("flow frames", FLOW, "--overwrite")
    stray.unlink()
    assert "2 finished earlier" in cli("flow frames", FLOW).out
    cli("flow frames", FLOW, "--warped")
    cli("flow frames --model Ruler --warped --output whole")
    assert contents("out") == contents("whole")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--inference_scale 0.5", "--inference_scale 1.0, not 0.5"),
        ("--stride 2", "--stride 1, not 2"),
        ("--format npy", "--format flo, not npy"),
        ("--stop 3", "other frames, such as those of the pair 000002"),
        ("--warm_start", "--warm_start False, not True"),
    ],
)
def test_resuming_with_other_settings_is_refused(cli, flags, cause):
    cli("flow", clip(), FLOW)
    before = contents("out")
    assert cause in cli.refusal("flow clip.mp4", FLOW, flags)
    assert contents("out") == before
    mine = dict.fromkeys(["mine.txt", "pictures/holiday.png", "warped/000000.png"], b"")
    for path in (Path("out", name) for name in mine):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    cli("flow clip.mp4", FLOW, flags, "--overwrite")
    cli("flow clip.mp4 --model Ruler --output whole", flags)
    assert contents("out") == contents("whole") | mine


def test_a_refusal_deletes_nothing_and_a_budget_matters_only_if_the_tiles_change(cli):
    cli("flow", clip(), FLOW)
    before = contents("out")
    assert "needs at least" in cli.refusal("flow clip.mp4", FLOW, "--overwrite --memory_budget 0.1")
    assert "finished earlier" in cli("flow clip.mp4", FLOW, "--memory_budget 9").out
    assert contents("out") == before
    write_frames(PLACES[:2], size=(600, 1000))
    cli("flow frames", FLOW, "--overwrite --no_images --memory_budget 0.454")
    assert "not whole frames)" in cli.refusal("flow frames", FLOW)


def test_finished_pairs_survive_a_damaged_frame(cli, ruler):
    broken = write_frames(PLACES) / "3.png"
    broken.write_bytes(broken.read_bytes()[:60])
    assert "3.png: the image is damaged" in cli.refusal("flow frames", FLOW)
    broken.unlink()
    assert "2 finished earlier" in cli("flow frames", FLOW).out
    assert motions() == {"0.flo": (1, 0), "1.flo": (2, 1), "2.flo": (7, -3)}


def test_another_rate_changes_the_times_and_the_video(cli):
    cli("flow", write_frames(PLACES), FLOW, "--fps 10")
    cli("flow frames", FLOW, "--fps 20")
    with av.open("out/flow.mp4") as video:
        assert [frame.time for frame in video.decode(video=0)][1] == 0.05
    assert index()["pairs"][1]["time1"] == 0.05
    assert "removed the earlier video" in cli("flow frames", FLOW, "--no_video").err
    Path("out/flow.mp4").write_text("mine")
    cli("flow frames", FLOW, "--no_video --max_flow 9")
    assert Path("out/flow.mp4").read_text() == "mine"


def test_resuming_with_other_frames_or_weights_is_refused(cli, register):
    register("model", Constant)
    command = "flow frames --model Constant --weights w.pth --output out"
    torch.save({"flow": torch.ones(2)}, "w.pth")
    write_frames(PLACES)
    cli(command)
    assert (
        index()["weights"]["file_sha256"] == hashlib.sha256(Path("w.pth").read_bytes()).hexdigest()
    )
    write_frames([(9, 9)])
    assert "other frames" in cli.refusal(command)
    torch.save({"flow": torch.zeros(2)}, "w.pth")
    assert "other weights" in cli.refusal(command)


def test_other_people_s_files_are_never_touched(cli):
    write_frames(PLACES)
    write_frame("out/flow/truth.png")
    assert "it holds flow, which is not from" in cli.refusal("flow frames", FLOW, "--overwrite")
    shutil.rmtree("out")
    cli("flow frames", FLOW, "--warped")
    assert "would mix with" in cli.refusal("flow out/warped", FLOW, "--overwrite")
    write_frame("out/occlusion/0.png")
    assert "it holds occlusion" in cli.refusal("flow frames", FLOW, "--occlusion")
    sound = Path("out/index.json").read_text()
    Path("out/index.json").write_text(sound.replace('"name": "0"', '"name": "../../frames/0"'))
    assert "is damaged" in cli.refusal("flow frames", FLOW, "--overwrite")
    Path("out/index.json").write_text(sound)
    with FileLock("out/.lock"):
        assert "another job" in cli.refusal("flow frames", FLOW)
    Path("out/index.json").write_text(json.dumps(index() | {"format": 2}))
    assert "upgrade" in cli.refusal("flow frames", FLOW)
