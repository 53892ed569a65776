import hashlib
import json
import shutil
import threading
import weakref
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

from footage import Ruler, motions, picture, write_frames, write_video
from runner_flow import FlowEstimator
from runner_flow.clips import job, painting
from runner_flow.clips.folder import Folder
from runner_flow.colours import colour_flow
from runner_flow.formats import read_flow, read_frame
from runner_flow.models import RAFTSmall
from support import Constant, contents, write_frame, write_plugin

FLOW = "--model Ruler --output out"
PLACES = [(0, 0), (1, 0), (3, 1), (6, 1), (10, -2)]
STEPS = [(1, 0), (2, 1), (3, 0), (4, -3)]
pytestmark = pytest.mark.usefixtures("ruler")


def index():
    return json.loads(Path("out/index.json").read_text())


def clip(**options):
    return write_video("clip.mp4", [picture(*place) for place in PLACES], **options)


def test_two_pictures(cli):
    write_frames([(0, 0), (3, -4)], ".", ["a.png", "b.png"])
    cli("flow a.png b.png --model Ruler")
    assert motions("work/a-flow/flow") == {"a.flo": (3, -4)}
    assert {*contents("work/a-flow")} == {
        "flow/a.flo",
        "pictures/a.png",
        "legend.png",
        "index.json",
    }


def test_a_video_gives_flow_an_index_and_an_ordinary_mp4(cli):
    screen = cli("flow", clip(ticks=[0, 10, 15, 40, 50]), FLOW)
    assert motions() == {f"{number:06d}.flo": step for number, step in enumerate(STEPS)}
    assert screen.out.index("Disk: about") < screen.out.index("Time: about")
    pair = {"name": "000002", "frame1": 2, "frame2": 3, "time1": 0.15, "time2": 0.4}
    assert index()["pairs"][2].items() >= (pair | {"scene_cut": False}).items()
    assert index()["complete"] and "pixels" in index()["units"]["flow"]
    with av.open("out/flow.mp4") as video:
        codec = video.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        frames = list(video.decode(video=0))
    assert [frame.time for frame in frames] == [0, 0.1, 0.15, 0.4]
    for frame, name in zip(frames, motions(), strict=True):
        drawn = colour_flow(read_flow(f"out/flow/{name}"), index()["max_flow"])
        assert frame.to_ndarray(format="rgb24")[8, 8] == pytest.approx(drawn[8, 8], abs=6)


def test_a_range_and_a_stride(cli):
    cli("flow", clip(), FLOW, "--start 1 --stop 4 --stride 2")
    assert motions() == {"000001.flo": (5, 1)}
    assert "has 1 of 5 with start 4" in cli.refusal("flow clip.mp4 --start 4")


@pytest.mark.parametrize("extension", ["flo5", "pfm", "npy", "png"])
def test_each_format(cli, extension):
    cli("flow", write_frames(PLACES[:2]), FLOW, f"--format {extension} --backward")
    assert motions() == {f"0.{extension}": (1, 0)}
    assert motions("out/backward") == {f"0.{extension}": (-1, 0)}


def test_without_flow_files_the_pictures_are_the_same(cli, ruler):
    cli("flow", clip(), FLOW, "--format none")
    cli("flow clip.mp4 --model Ruler --output kept")
    kept = {name: data for name, data in contents("kept").items() if not name.endswith(".flo")}
    assert contents("out") | {"index.json": b""} == kept | {"index.json": b""}
    ruler.clear()
    assert "finished earlier" in cli("flow clip.mp4", FLOW, "--format none").out and not ruler


def test_a_folder_as_people_keep_it(cli):
    folder = write_frames(PLACES, names=["f1.png", "f2.BMP", "F3.PNG", "f10.tiff", "f11.png"])
    for name in ("._f1.png", "notes.txt", "Thumbs.db", "empty.png"):
        (folder / name).write_bytes(b"")
    write_frame(folder / "cover.jpg", (9, 9))
    write_frame(folder / "f1.jpg")
    (folder / "inner.png").mkdir()
    screen = cli("flow frames", FLOW, "--fps 2")
    assert motions() == dict(zip(["f1.flo", "f2.flo", "F3.flo", "f10.flo"], STEPS, strict=True))
    assert all(name in screen.err for name in ("empty.png", "cover.jpg", "f1.jpg"))
    assert index()["pairs"][3]["time2"] == 2


def test_frames_of_one_name_do_not_overwrite_each_other(cli):
    for folder, place in zip("abc", PLACES, strict=False):
        write_frames([place], folder)
    cli("flow a/0.png b/0.png c/0.png", FLOW)
    assert motions() == {"000000-0.flo": (1, 0), "000001-0.flo": (2, 1)}


def test_an_order_that_is_in_doubt(cli):
    write_frames(PLACES[:3], "times", ["t0.05.png", "t0.1.png", "t0.15.png"])
    assert "if they are decimal points" in cli.refusal("flow times", FLOW)
    write_frames(PLACES[:3], ".", ["1.png", "10.png", "2.png"])
    assert "10.png comes before 2.png" in cli("flow 1.png 10.png 2.png", FLOW).err
    assert motions() == {"1.flo": (1, 0), "10.flo": (2, 1)}


def test_files_that_a_power_cut_left_empty_are_made_again(cli):
    cli("flow", clip(), FLOW)
    whole = contents("out")
    for name in ("flow/000001.flo", "pictures/000002.png"):
        Path("out", name).write_bytes(b"")
    cli("flow clip.mp4", FLOW)
    assert contents("out") == whole


def test_exif_orientation(cli):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, place in (("a.png", (0, 0)), ("b.png", (3, 1))):
        Image.fromarray(np.rot90(picture(*place))).save(name, exif=exif)
    cli("flow a.png b.png", FLOW)
    assert read_flow("out/flow/a.flo").shape == (2, 20, 30) and motions() == {"a.flo": (3, 1)}


def test_one_colour_scale_with_a_floor(cli):
    cli("flow", write_frames([(0, 0), (2, 0), (10, 0)]), FLOW)
    slow, fast = (read_frame(f"out/pictures/{number}.png")[:, 0, 0] for number in (0, 1))
    assert (index()["max_flow"], slow.tolist(), fast.tolist()) == (8, [255, 191, 191], [255, 0, 0])
    cli("flow frames", FLOW, "--max_flow 4")
    assert read_frame("out/pictures/0.png")[1, 0, 0] == 127
    cli("flow frames", FLOW)
    assert index()["max_flow"] == 8


def test_a_still_scene_stays_pale(cli, register):
    register("model", Constant)
    cli("flow", write_frames(PLACES[:2]), "--model Constant --model_u 0.1 --output out")
    assert read_frame("out/pictures/0.png").min() > 240


def test_the_occlusion_mask_and_the_warped_frame(cli):
    cli("flow", write_frames([(0, 0), (3, 0)]), FLOW, "--occlusion --warped")
    hidden, warped = read_frame("out/occlusion/0.png")[0], read_frame("out/warped/0.png")
    assert (hidden[:, 27:] == 255).all() and not hidden[:, :27].any()
    assert (warped == read_frame("frames/0.png"))[..., :27].all()
    assert not Path("out/backward").exists()


@pytest.mark.parametrize(
    "flags", ["--warm_start --backward --overwrite", "--format none --warm_start"]
)
@pytest.mark.parametrize("writes", [2, 5, 7, 11])
def test_a_job_that_is_cut_off_ends_with_the_same_files(cli, register, monkeypatch, flags, writes):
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


def test_a_job_may_go_further_and_add_outputs(cli, ruler):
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
def test_other_settings_do_not_mix(cli, flags, cause):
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


def test_a_refusal_deletes_nothing_and_a_budget_counts_by_its_tiles(cli):
    cli("flow", clip(), FLOW)
    before = contents("out")
    assert "needs at least" in cli.refusal("flow clip.mp4", FLOW, "--overwrite --memory_budget 0.1")
    assert "finished earlier" in cli("flow clip.mp4", FLOW, "--memory_budget 9").out
    assert contents("out") == before
    write_frames(PLACES[:2], size=(600, 1000))
    cli("flow frames", FLOW, "--overwrite --no_pictures --memory_budget 0.454")
    assert "not whole frames)" in cli.refusal("flow frames", FLOW)


def test_a_damaged_frame_costs_no_finished_pair(cli, ruler):
    broken = write_frames(PLACES) / "3.png"
    broken.write_bytes(broken.read_bytes()[:60])
    assert "3.png: the picture is damaged" in cli.refusal("flow frames", FLOW)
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


@pytest.mark.parametrize("flags", ["", "--max_flow 9"])
def test_frames_are_let_go_as_the_clip_goes_on(cli, monkeypatch, flags):
    alive, counts = weakref.WeakValueDictionary(), []

    def noted(array):
        alive[id(array)] = array
        counts.append(len(alive))
        return array

    def between(self, first, second, start):
        noted(second)
        return noted(np.zeros((2, *first.shape[1:]), np.float32))

    monkeypatch.setattr(FlowEstimator, "between", between)
    monkeypatch.setattr(painting, "colour_flow", lambda *given: noted(colour_flow(*given)))
    write_video("clip.mp4", [picture(x) for x in range(40)])
    cli("flow clip.mp4 --model Ruler", flags)
    assert len(counts) >= 3 * 39 and max(counts) < 20


def test_reading_and_writing_go_on_beside_the_model(cli, monkeypatch):
    calls, between = [], FlowEstimator.between
    model_went_on = threading.Event()

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            model_went_on.set()
        return between(*arguments)

    def waiting(self, name, flow, write=Folder.write_flow):
        assert name != "000001" or model_went_on.wait(20)
        write(self, name, flow)

    readers = set()
    monkeypatch.setattr(FlowEstimator, "between", counted)
    monkeypatch.setattr(Folder, "write_flow", waiting)
    monkeypatch.setattr(job, "is_scene_cut", lambda *_: bool(readers.add(threading.get_ident())))
    write_video("clip.mp4", [picture(x) for x in range(6)])
    cli("flow clip.mp4 --model Ruler")
    assert len(calls) == 5 and readers and threading.get_ident() not in readers


@pytest.mark.parametrize("flags", ["--occlusion", "--max_flow 3 --warm_start"])
def test_threads_and_remembered_frames_change_no_file(cli, monkeypatch, flags):
    torch.save(RAFTSmall().state_dict(), "raft.pth")
    write_video("clip.mp4", [picture(x) for x in range(5)])
    command = f"flow clip.mp4 --weights raft.pth --model_iterations 2 {flags} --output"
    cli(command, "beside")
    monkeypatch.setattr(job, "_MOST_PIXELS_OVERLAPPED", 0)
    cli(command, "in_turn")
    beside, in_turn = (
        {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*.*")}
        for root in ("beside", "in_turn")
    )
    assert len(beside) >= 11 and beside == in_turn


def test_a_plugin_keeps_the_names_that_it_had_first(cli):
    write_plugin("""
        import runner

        class Video:
            def __init__(self, mine: int = 1): ...
            def __len__(self): ...
            def __getitem__(self, index): ...

        for name in ("flow", "export"):
            runner.register(lambda: 7, kind="command", name=name)
    """)
    assert [cli.attempt(name).status for name in ("flow", "export")] == [7, 7]
    assert "--training_dataset_mine" in cli("--training_dataset Video --help").out


def test_other_frames_or_weights_do_not_mix(cli, register):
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


def test_a_warm_start_is_reset_at_a_cut(cli, ruler):
    frames = [picture(*place) for place in PLACES[:3]]
    frames += [255 - picture(x, 0) for x in (0, 1, 2)]
    screen = cli("flow", write_video("clip.mp4", frames), FLOW, "--warm_start")
    starts = [None if start is None else start[0, :, 5, 5].tolist() for _, start in ruler[-5:]]
    assert starts == [None, pytest.approx([1, 0]), None, None, pytest.approx([-1, 0])]
    assert [pair["scene_cut"] for pair in index()["pairs"]] == [False, False, True, False, False]
    assert "scene cut" in screen.err and index()["max_flow"] < 3


def test_what_cannot_fit_is_refused_before_any_work(cli, ruler, monkeypatch):
    monkeypatch.setattr(Folder, "free_bytes", lambda self: 20_000)
    assert "has 20 kB free" in cli.refusal("flow", clip(), FLOW)
    assert not ruler and not contents("out")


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


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent.mp4", "absent.mp4 does not exist"),
        pytest.param("x" * 300, "name too long", id="long"),
        ("frames/0.png", "counts as one picture"),
        ("frames/0.png small.png", "sizes in a pair differ"),
        ("--stride 2 frames", "flags come last"),
        ("frames --output a.mp4", "name a folder"),
        ("frames out", "frames is not a picture"),
        ("notes.mp4", "not a video"),
        ("out", "holds 0 pictures"),
        ("frames --model Ruler --output frames", "would mix"),
        ("frames --model Ruler --output frames/0.png/x", "not a directory"),
        ("frames --model Ruler --outptu x", "did you mean --output?"),
        ("frames --model Ruler --batch_size 2", "--batch_size: it is a flag of runs"),
        ("frames --model TinyFlow --warm_start", "TinyFlow takes no first guess"),
        ("frames --format none --backward", "--format none writes none"),
        ("frames --model Ruler --task generic", "not a model of optical flow"),
    ],
)
def test_refusals(cli, words, cause):
    write_frames(PLACES[:2])
    write_frame("small.png", (9, 9))
    Path("notes.mp4").write_text("no video")
    Path("out").mkdir()
    assert cause in cli.refusal("flow", words)
