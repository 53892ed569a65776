"""`runner flow` on many clips, and in several processes."""

import csv
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tifffile

from footage import FLOW, PLACES, motions, scene_image, texture, write_frames, write_video
from runner_flow import FlowEstimator
from runner_flow.clips.pairs import Pairing
from runner_flow.clips.sources import open_source
from support import contents, launch, on_two_ranks, start

pytestmark = pytest.mark.usefixtures("ruler")


def video(path, step=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_video(path, [scene_image(step * n) for n in range(3)])


def report(root="out"):
    rows = csv.DictReader(Path(root, "clips.csv").read_text().splitlines())
    return {row["folder"]: row for row in rows}


def test_a_tree_is_mirrored_and_the_model_is_loaded_once(cli, monkeypatch):
    video("videos/a.mp4"), video("videos/cats/b.MP4", 2), video("videos/cats/b.mkv", 3)
    write_frames(PLACES[:2], "videos/frames")
    write_frames(PLACES[:2], "videos/cats")  # thumbnails
    np.save("videos/c.npy", [scene_image(0), scene_image(4)])
    Path("videos/loop").symlink_to(".")
    loads, load = [], FlowEstimator.__init__
    monkeypatch.setattr(FlowEstimator, "__init__", lambda *a, **k: loads.append(load(*a, **k)))
    cli("flow videos", FLOW)
    steps = {folder: max(motions(f"out/{folder}/flow").values())[0] for folder in report()}
    assert steps == {"a": 1, "cats/b_MP4": 2, "cats/b_mkv": 3, "frames": 1, "c": 4}
    assert len(loads) == 1


def test_a_bad_clip_is_reported_and_the_same_command_resumes(cli, ruler):
    video("videos/a.mp4"), video("videos/c.mp4")
    Path("videos/b.mp4").write_bytes(b"no video")
    screen = cli.attempt("flow videos", FLOW)
    assert (
        screen.status == 2 and "b.mp4: not a video" in screen.err and "1 of 3 clips" in screen.err
    )
    assert [row["pairs"] for row in report().values()] == ["2", "", "2"]
    video("videos/b.mp4")
    ruler.clear()
    cli("flow videos", FLOW)
    assert len(ruler) == 2 and not any(row["error"] for row in report().values())


def test_results_inside_the_tree_are_never_taken_for_clips(cli):
    video("a.mp4")
    for output in ("out", "out", "other"):
        cli("flow . --model Ruler --output", output)
        assert [*report(output)] == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_list_names_clips_relative_to_itself(cli, encoding):
    video("data/x/é 1.mp4"), video("data/y/b.mp4")
    lines = '# clips\r\n"x/é 1.mp4"\r\n\r\n y\\b.mp4 \r\ny/b.mp4\r\ny/gone.mp4'
    Path("data/list.txt").write_bytes(lines.encode(encoding))
    assert "gone.mp4 does not exist" in cli.attempt("flow data/list.txt", FLOW).err
    assert {name: row["pairs"] for name, row in report().items()} == {
        "x/é 1": "2",
        "y/b": "2",
        "y/gone": "",
    }


def test_stacks_and_plates_beside_videos_are_not_dropped(cli):
    video("shots/a/review.mp4")
    write_frames(PLACES, "shots/a")
    tifffile.imwrite("shots/top.tif", [scene_image(0), scene_image(1)])
    cli("flow shots", FLOW)
    assert {name: row["pairs"] for name, row in report().items()} == {
        "top": "1",
        "a": "4",
        "a/review": "2",
    }


def test_a_users_own_table_is_not_replaced(cli):
    video("videos/a.mp4")
    Path("out").mkdir()
    Path("out/clips.csv").write_text("clip,label\n")
    assert "not from an earlier job" in cli.refusal("flow videos --overwrite", FLOW)


def test_several_videos_may_be_named(cli):
    cli("flow", video("videos/a.mp4"), video("videos/b.mp4"), "--model Ruler")
    assert [*report("work/videos-flow")] == ["a", "b"]


def test_a_folder_of_frames_stays_one_clip_whatever_else_it_holds(cli):
    write_frames(PLACES), video("frames/preview.mp4"), video("frames/more/a.mp4")
    assert "preview.mp4" in cli("flow frames", FLOW).err
    assert len(motions()) == 4


@pytest.mark.parametrize("mode", ["consecutive", "disjoint", "reference"])
@pytest.mark.parametrize("includes_last", [False, True])
def test_any_part_of_a_clip_has_the_pairs_of_the_whole(mode, includes_last):
    source = open_source([write_frames([(x, 0) for x in range(14)])], None)
    pairing = Pairing(range(1, 14, 2), mode, 5, includes_last and mode == "consecutive")

    def described(positions):
        return [
            [
                frame and frame.number
                for frame in (
                    p.first,
                    p.second,
                    p.previous,
                    *p.earlier,
                    p.following and p.following.second,
                )
            ]
            for p in pairing.read(source, positions, 2, with_following=True)
        ]

    count = len(pairing.pairs)
    whole = described(range(count))
    assert [tuple(pair[:2]) for pair in whole] == pairing.pairs
    for middle in range(count + 1):
        assert described(range(middle)) + described(range(middle, count)) == whole


def moving_texture(path, seed, frames):
    scene = texture((40, 64 + 2 * frames), seed)[0].permute(1, 2, 0).byte().numpy()
    write_video(path, [scene[:, 2 * n :][:, :64].copy() for n in range(frames)])


def in_one_process(flags):
    process = start(flags, env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""})
    process.communicate(timeout=600)
    return process.returncode


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--occlusion --summary", "--format exr --style arrows"])
def test_two_processes_share_the_frames_of_one_clip(flags):
    moving_texture("clip.mp4", 0, 10)
    assert in_one_process(f"flow clip.mp4 --output one {flags}") == 0
    on_two_ranks(f"flow clip.mp4 --output two {flags}")
    assert contents("two") == contents("one")


@pytest.mark.slow
def test_200_clips_on_two_processes_with_a_kill_end_like_one_unbroken_process():
    for number in range(200):
        Path(f"videos/{number % 7}").mkdir(parents=True, exist_ok=True)
        moving_texture(f"videos/{number % 7}/{number}.mp4", number, 3)
    Path("videos/3/3.mp4").write_bytes(Path("videos/3/3.mp4").read_bytes()[:900])
    assert in_one_process("flow videos --output one") == 2

    with launch("flow videos --output two") as first:
        try:
            while len([*Path("two").glob("*/*/flow.mp4")]) < 100:
                assert first.poll() is None
                time.sleep(0.05)
        finally:
            kill_with_ranks(first)
    assert len([*Path("two").glob("*/*/flow.mp4")]) < 199
    with launch("flow videos --output two") as second:
        try:
            errors = second.communicate(timeout=600)[1]
        finally:
            kill_with_ranks(second)
    assert second.returncode and "1 of 200 clips failed" in errors
    assert contents("two") == contents("one") and len(contents("one")) > 199 * 7


def kill_with_ranks(torchrun):
    children = Path(f"/proc/{torchrun.pid}/task").glob("*/children")
    for pid in [int(pid) for file in children for pid in file.read_text().split()]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    torchrun.kill()
    torchrun.communicate()
