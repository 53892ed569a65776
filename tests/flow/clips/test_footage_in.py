"""`runner flow` on stacks and deep data, and the ways in which frames pair up."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
from PIL import Image

from footage import (
    FLOW,
    PLACES,
    clip,
    index,
    motions,
    scene_image,
    texture,
    write_frames,
    write_split_ome,
)
from runner_flow import FlowEstimator
from runner_flow.formats import read_flow
from runner_flow.scene_cuts import is_scene_cut

pytestmark = pytest.mark.usefixtures("ruler")
STEPS = [(1, 0), (2, 1), (3, 0), (4, -3)]
SCENES = np.stack([scene_image(*place) for place in PLACES])


def test_a_recording_in_several_files_is_one_clip(cli):
    Path("parts").mkdir()
    tifffile.imwrite("parts/part9.tif", SCENES[:2])
    tifffile.imwrite("parts/part10.tif", SCENES[2:])
    cli("flow parts --fps 50", FLOW)
    assert motions() == {f"00000{n}.flo": step for n, step in enumerate(STEPS)}
    assert [pair["time1"] for pair in index()["pairs"]] == [0, 0.02, 0.04, 0.06]
    assert "finished earlier" in cli("flow parts/part9.tif parts/part10.tif --fps 50", FLOW).out


@pytest.mark.parametrize("name", ["a.npy", "a.png", "a.webp", "a.tif"])
def test_one_file_of_frames_is_a_clip_and_a_dataset(cli, name):
    first, *others = map(Image.fromarray, SCENES)
    if name == "a.npy":
        np.save(name, SCENES)
    else:
        first.save(name, save_all=True, append_images=others, lossless=True)
    cli("flow", name, FLOW)
    assert [*motions().values()] == STEPS
    cli(
        "--inference --save_flow --model Ruler --inference_dataset Video --inference_dataset_root",
        name,
    )
    assert [tuple(read_flow(p)[:, 0, 0]) for p in sorted(Path("work").rglob("*.flo"))] == STEPS


def test_disjoint_pairs(cli):
    write_frames(PLACES)
    assert "last of 5 frames has no partner" in cli("flow frames --pairs disjoint", FLOW).err
    assert motions() == {"0.flo": (1, 0), "2.flo": (3, 0)}
    assert "--pairs disjoint, not consecutive" in cli.refusal("flow frames", FLOW)


def test_disjoint_pairs_never_shift(cli):
    write_frames(PLACES[:4])
    Path("frames/1.png").write_bytes(b"")
    assert "the pairs would shift" in cli.refusal("flow frames --pairs disjoint", FLOW)


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        ("s.1001 s.1002 s.1004 s.1005", "missing between frames/s.1002.png and s.1004.png"),
        ("bg.1 bg.2 bg_clean.1 bg_clean.2", "sequences bg.# and bg_clean.# are read as one"),
        ("v2_0 v2_10 v2_20 v2_30", ""),
        ("t100 t133 t167 t199", ""),
    ],
)
def test_an_uneven_sequence_gets_a_warning(cli, names, warning):
    write_frames(PLACES[:4], names=[f"{name}.png" for name in names.split()])
    errors = cli("flow frames", FLOW).err
    assert warning in errors if warning else not errors


def test_channels_in_separate_files_are_not_taken_for_time(cli):
    write_split_ome("frames", "C", SCENES[:4, ..., 0].reshape(2, 2, 20, 30))
    assert "hold different channels" in cli.refusal("flow frames", FLOW)
    cli("flow frames/1.ome.tif", FLOW)
    assert motions() == {"000000.flo": (3, 3)}


def test_a_wrong_channel_deletes_nothing(cli):
    cli("flow", clip(), FLOW)
    assert "no --channel 5" in cli.refusal("flow clip.mp4 --overwrite --channel 5", FLOW)
    assert len(motions()) == 4


def test_pairs_with_a_reference_frame(cli):
    clip()
    cli("flow clip.mp4 --pairs reference --reference 2", FLOW)
    expected = {0: (-3, -1), 1: (-2, -1), 3: (3, 0), 4: (7, -3)}
    assert motions() == {f"00000{number}.flo": motion for number, motion in expected.items()}
    assert {pair["frame1"] for pair in index()["pairs"]} == {2}
    cli("flow clip.mp4 --pairs reference --start 3 --overwrite", FLOW)
    assert motions() == {"000004.flo": (4, -3)}
    assert "frames are 0 to 4" in cli.refusal("flow clip.mp4 --pairs reference --reference 5")
    assert "needs --pairs reference" in cli.refusal("flow clip.mp4 --reference 1")


def test_a_job_keeps_its_intensity_range_when_frames_are_added(cli):
    Path("frames").mkdir()
    for number in range(2):
        tifffile.imwrite(f"frames/{number}.tif", SCENES[number] * np.float32(1), photometric="rgb")
    cli("flow frames", FLOW)
    measured = index()["settings"]["measured_range"]
    assert measured == [0, 129, "float"]
    tifffile.imwrite("frames/2.tif", SCENES[2] * np.float32(5), photometric="rgb")
    assert "1 finished earlier" in cli("flow frames", FLOW).out
    assert index()["settings"]["measured_range"] == measured
    assert "with no --intensity_range" in cli.refusal("flow frames --intensity_range 0 255", FLOW)


def test_a_job_of_the_first_release_is_not_mixed_with_another_channel(cli):
    write_frames(PLACES)
    cli("flow frames", FLOW)
    old = index()
    for flag in ("pairs", "reference", "bound", "channel", "intensity_range", "measured_range"):
        del old["settings"][flag]
    Path("out/index.json").write_text(json.dumps(old))
    assert "finished earlier" in cli("flow frames", FLOW).out
    assert "with no --channel" in cli.refusal("flow frames --channel 1", FLOW)


def test_two_float_frames_share_one_range_from_python():
    tifffile.imwrite("a.tif", SCENES[0] / np.float32(9), photometric="rgb")
    tifffile.imwrite("b.tif", SCENES[4] / np.float32(9), photometric="rgb")
    flow = FlowEstimator(model="Ruler")("a.tif", "b.tif")
    np.testing.assert_allclose(flow[:, 9, 9], np.array([10, -2]) * 255 / 129, rtol=1e-4)
    stretched = FlowEstimator(model="Ruler", intensity_range=(0, 510))
    assert stretched(*SCENES[[0, 4]].astype(np.uint16))[:, 9, 9].tolist() == [5, -1]


def test_exr_files_beside_frames_are_not_frames(cli):
    write_frames(PLACES)
    for number in range(9):
        Path(f"frames/{number}.exr").touch()
    assert "EXR and DPX files are skipped" in cli("flow frames", FLOW).err
    assert [*motions().values()] == STEPS


def test_a_folder_of_other_files_says_which_kinds_it_holds(cli):
    Path("raw").mkdir()
    for name in ("1.czi", "2.czi", "notes.txt"):
        Path("raw", name).touch()
    assert "it has 2 .czi, 1 .txt" in cli.refusal("flow raw")


def write_coded(name, codec, pixel_format="yuv420p", container=None, **context):
    with av.open(name, "w", container) as file:
        stream = file.add_stream(codec, 25, width=48, height=32, pix_fmt=pixel_format)
        for key, value in context.items():
            setattr(stream.codec_context, key, value)
        for _ in range(3):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(scene_image(size=(32, 48)), "rgb24")))
        file.mux(stream.encode(None))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.m2v", "mpeg2video", {}),
        ("a.m4v", "mpeg4", {"container": "m4v"}),
        ("a.mjpeg", "mjpeg", {"pixel_format": "yuvj420p"}),
        ("a.nut", "ffv1", {}),
        *[("a.mp4", "libx264", {"colorspace": matrix}) for matrix in (8, 10, 11, 12, 13, 14)],
        *[("a.mp4", "libx264", {"color_trc": curve}) for curve in (9, 10, 17)],
    ],
)
def test_raw_streams_and_rare_colours_are_read(cli, name, codec, options):
    write_coded(name, codec, **options)
    cli("flow", name, FLOW)
    assert len(index()["pairs"]) == 2


def test_the_video_keeps_the_pixel_aspect(cli):
    write_coded("wide.mp4", "libx264", sample_aspect_ratio=Fraction(4, 3))
    cli("flow wide.mp4", FLOW)
    with av.open("out/flow.mp4") as file:
        assert file.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


@pytest.mark.parametrize("brightness", [1, 0.1])
@pytest.mark.parametrize("bars", [(0, 0), (30, 0), (0, 120)])
def test_cuts_are_found_behind_bars_and_in_the_dark(bars, brightness):
    rng = np.random.default_rng(0)

    def shot(seed, shift=0):
        scene = np.kron(texture((30, 42), seed)[0].numpy(), np.ones((4, 4)))[..., shift:][..., :160]
        noisy = brightness * scene + rng.normal(0, 1, scene.shape)
        return np.pad(noisy, [(0, 0), *((width, width) for width in bars)])

    assert all(is_scene_cut(shot(seed), shot(seed + 1)) for seed in range(8))
    assert not any(is_scene_cut(shot(seed), shot(seed, 3)) for seed in range(8))


def test_noise_in_the_dark_is_no_cut():
    assert not is_scene_cut(*np.random.default_rng(0).normal(4, 3, (2, 3, 120, 160)).clip(0))


@pytest.mark.parametrize(
    ("source", "count", "motion"),
    [
        ("planar-tiff", 1, (3, -2)),
        ("tiff-stack/part0.tif", 4, (3, -2)),
        ("tiff-stack", 9, (3, -2)),
        ("float-frames/exr", 1, (3, -2)),
        ("float-frames/float", 1, (3, -2)),
        ("double-frames --pairs disjoint", 3, (3, -2)),
        *[
            (f"videos/{n}", 11, (3, 0))
            for n in ["a.m2v", "a.mjpeg", "a.nut", "ictcp.mp4", "ycgco.mp4"]
        ],
    ],
)
def test_the_shared_cases_move_as_they_should(cli, shared, source, count, motion):
    cli(f"flow {shared}/cases/{source} --output out --no_images --no_video")
    medians = [np.median(read_flow(path), (1, 2)) for path in Path("out/flow").iterdir()]
    np.testing.assert_allclose(medians, [motion] * count, atol=0.1)


def test_the_shared_cuts(cli, shared):
    cli(f"flow {shared}/cases/scene-cuts", FLOW)
    assert Path("out/clips.csv").read_text().count(",1,1,\n") == 3


def test_the_shared_narrow_flow(cli, shared):
    root, errors = shared / "cases/narrow-flow", []
    for name in ("narrow", "narrow.mkv", "stretched"):
        plain = cli(f"flow {root / name} --output out --overwrite")
        assert ("--intensity_range auto" in plain.err) == (name != "stretched")
        cli(f"flow {root / name} --output out --overwrite --intensity_range auto --warped")
        (flow,), (warped,) = Path("out/flow").iterdir(), Path("out/warped").iterdir()
        errors.append(np.hypot(*read_flow(flow) - read_flow(root / "truth.flo")).mean())
        assert np.ptp(np.asarray(Image.open(warped))) > 200
    assert max(errors) < 0.12 and np.ptp(errors) < 0.01
    for name in ("narrow", "stretched"):
        data = f"--training_dataset FlowPairs --training_dataset_root {root / name}.csv"
        screen = cli.attempt("check", data, "--crop_size 64 64 --intensity_range auto")
        assert screen.status and "labels fit better negated" in screen.out
