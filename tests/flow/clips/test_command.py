"""What `runner flow` reads, writes and refuses."""

import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from footage import FLOW, PLACES, clip, index, motions, scene_image, write_frames, write_video
from runner_flow.clips.output_dir import OutputDir
from runner_flow.formats import read_flow, read_frame
from runner_flow.viz.colours import colour_flow
from support import Constant, contents, write_frame, write_plugin

STEPS = [(1, 0), (2, 1), (3, 0), (4, -3)]
pytestmark = pytest.mark.usefixtures("ruler")


def test_two_images(cli):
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


def test_without_flow_files_the_images_are_the_same(cli, ruler):
    cli("flow", clip(), FLOW, "--format none")
    cli("flow clip.mp4 --model Ruler --output kept")
    kept = {name: data for name, data in contents("kept").items() if not name.endswith(".flo")}
    assert contents("out") | {"index.json": b""} == kept | {"index.json": b""}
    ruler.clear()
    assert "finished earlier" in cli("flow clip.mp4", FLOW, "--format none").out and not ruler


def test_a_folder_s_stray_files_are_skipped_with_a_warning(cli):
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


def test_an_ambiguous_frame_order_is_refused_or_warned_of(cli):
    write_frames(PLACES[:3], "times", ["t0.05.png", "t0.1.png", "t0.15.png"])
    assert "if they are decimal points" in cli.refusal("flow times", FLOW)
    write_frames(PLACES[:3], ".", ["1.png", "10.png", "2.png"])
    assert "10.png comes before 2.png" in cli("flow 1.png 10.png 2.png", FLOW).err
    assert motions() == {"1.flo": (1, 0), "10.flo": (2, 1)}


def test_exif_orientation(cli):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, place in (("a.png", (0, 0)), ("b.png", (3, 1))):
        Image.fromarray(np.rot90(scene_image(*place))).save(name, exif=exif)
    cli("flow a.png b.png", FLOW)
    assert read_flow("out/flow/a.flo").shape == (2, 20, 30) and motions() == {"a.flo": (3, 1)}


def test_all_pairs_share_one_colour_scale(cli):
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


def test_a_user_s_plugin_wins_over_built_in_names(cli):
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


def test_a_warm_start_is_reset_at_a_cut(cli, ruler):
    frames = [scene_image(*place) for place in PLACES[:3]]
    frames += [255 - scene_image(x, 0) for x in (0, 1, 2)]
    screen = cli("flow", write_video("clip.mp4", frames), FLOW, "--warm_start")
    starts = [None if start is None else start[0, :, 5, 5].tolist() for _, start in ruler[-5:]]
    assert starts == [None, pytest.approx([1, 0]), None, None, pytest.approx([-1, 0])]
    assert [pair["scene_cut"] for pair in index()["pairs"]] == [False, False, True, False, False]
    assert "scene cut" in screen.err and index()["max_flow"] < 3


def test_a_job_too_large_for_the_disk_is_refused_before_any_work(cli, ruler, monkeypatch):
    monkeypatch.setattr(OutputDir, "free_bytes", lambda self: 20_000)
    assert "has 20 kB free" in cli.refusal("flow", clip(), FLOW)
    assert not ruler and not contents("out")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent.mp4", "absent.mp4 does not exist"),
        pytest.param(
            "x" * 300,
            "name too long" if sys.version_info < (3, 14) else "does not exist",
            id="long",
        ),
        ("frames/0.png", "is a single image"),
        ("frames/0.png small.png", "sizes in a pair differ"),
        ("--stride 2 frames", "flags come last"),
        ("frames --output a.mp4", "name a folder"),
        ("frames out", "out holds no clips"),
        ("notes.mp4", "not a video"),
        ("out", "holds 0 images"),
        ("frames --model Ruler --output frames", "would mix"),
        ("frames --model Ruler --output frames/0.png/x", "not a directory"),
        ("frames --model Ruler --outptu x", "did you mean --output?"),
        ("frames --model Ruler --accumulate 2", "--accumulate: it is a flag of runs"),
        ("frames --model Constant --warm_start", "Constant takes no initial flow"),
        ("frames --format none --backward", "--format none writes none"),
        ("frames --model Ruler --task generic", "not an optical flow model"),
    ],
)
def test_refusals(cli, register, words, cause):
    register("model", Constant)
    write_frames(PLACES[:2])
    write_frame("small.png", (9, 9))
    Path("notes.mp4").write_text("no video")
    Path("out").mkdir()
    assert cause in cli.refusal("flow", words)


def test_a_frame_that_is_a_dead_link_is_reported(cli, ruler):
    write_frames(PLACES)
    Path("frames/2.png").unlink()
    Path("frames/2.png").symlink_to("gone.png")
    assert "1 unreadable image, such as frames/2.png" in cli("flow frames", FLOW).err
