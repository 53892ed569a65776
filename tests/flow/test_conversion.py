from pathlib import Path

import numpy as np
import pytest

from footage import motions
from runner import VideoFile
from runner_flow.formats import read_flow, read_frame, write_flow
from support import contents, write_flo, write_frame


@pytest.fixture(autouse=True)
def flows(isolated):
    write_flo("in/2.flo", vector=(8, 0))
    write_flo("in/deep/10.FLO", vector=(2, 0))
    write_frame("in/frame.png")
    Path("in/._2.flo").touch()


@pytest.mark.parametrize("extension", ["flo5", "pfm", "npy", "png"])
def test_a_file_keeps_its_values_and_its_holes(cli, extension):
    flow = np.arange(-12, 12, dtype="f4").reshape(2, 3, 4) / 4
    flow[:, 1, 1] = np.nan
    write_flow("a.flo", flow)
    output = cli(f"convert a.flo b.{extension}").out
    assert np.array_equal(read_flow(f"b.{extension}"), flow, equal_nan=True)
    assert ("--format image" in output) == (extension == "png")


def test_a_folder_keeps_its_layout_and_skips_images(cli):
    cli("convert in in/npy --format npy")
    assert {*contents("in/npy")} == {"2.npy", "deep/10.npy"}
    cli("convert in in/npy --format npy --overwrite")
    assert motions("in/npy/deep") == {"10.npy": (2, 0)}


def test_images_share_one_scale(cli):
    cli("convert in out --format image")
    greens = [read_frame(name)[1, 0, 0] for name in ("out/2.png", "out/deep/10.png")]
    assert greens == [0, 191] and Path("out/legend.png").exists()
    cli("convert in/2.flo one.jpg --max_flow 16")
    assert Path("one.jpg").read_bytes()[:2] == b"\xff\xd8"
    assert read_frame("one.jpg")[1, 0, 0] == pytest.approx(127, abs=2)


def test_a_video(cli):
    assert "a video needs one folder" in cli.refusal("convert in flow.mp4")
    Path("in/deep/10.FLO").rename("in/10.FLO")
    cli("convert in flow.mp4 --fps 5")
    shown = list(VideoFile(Path("flow.mp4")).frames(range(9)))
    assert [each.time for each in shown] == [0, 0.2]
    assert [each.pixels[8, 8, 1] for each in shown] == pytest.approx([0, 191], abs=6)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent out", "does not exist"),
        ("in out", "choose a format for out"),
        ("in a.flo", "must be a folder or an .mp4"),
        ("in/2.flo a.txt", "name a folder, or a file in .flo"),
        ("in/2.flo a.npy --format pfm", "does not match"),
        ("in/2.flo in/frame.png", "add --overwrite"),
        ("in/2.flo in/2.flo --overwrite", "one of the files to convert"),
        ("in/frame.png a.flo", "this PNG is an image"),
        ("twice out --format pfm", "2 files would become out/a.pfm"),
        ("broken out --format pfm", "b.flo"),
    ],
)
def test_refusals_write_nothing(cli, words, cause):
    for name in ("twice/a.flo", "twice/a.npy", "broken/a.flo"):
        write_flo(name)
    Path("broken/b.flo").write_bytes(b"PIEH")
    before = contents(".")
    assert cause in cli.refusal("convert", words)
    assert contents(".") == before
