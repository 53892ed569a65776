"""What `runner flow` writes for other programs: compact flow, EXR, tables and arrows."""

import csv
from pathlib import Path

import cv2
import numpy as np
import OpenEXR
import pytest
from PIL import Image

from footage import FLOW, PLACES, clip, index, scene_image, texture, write_frames
from runner_flow import FlowEstimator
from runner_flow.clips import resume
from runner_flow.formats import read_flow, write_flow
from runner_flow.measurements import grid_vectors, summarise
from runner_flow.viz.arrows import draw_arrows
from support import contents

pytestmark = pytest.mark.usefixtures("ruler")


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def exr_vectors(path):
    channels = OpenEXR.File(str(path), separate_channels=True).channels()
    return {name: float(channel.pixels[3, 3]) for name, channel in channels.items()}


def test_npz_is_small_and_close_and_numpy_opens_it():
    scene = texture((200, 280))[0].byte().numpy()
    turned = cv2.warpAffine(
        scene.transpose(1, 2, 0), cv2.getRotationMatrix2D((9, 9), 2, 1), (280, 200)
    )
    flow = FlowEstimator()(scene, turned)
    write_flow("a.npz", flow)
    with np.load("a.npz") as file:
        stored = file["differences"].cumsum(-1) * file["step"]
    assert np.hypot(*stored - flow).max() <= 0.02
    assert Path("a.npz").stat().st_size * 8 <= flow.nbytes


def test_a_large_job_mentions_the_compact_formats(cli, monkeypatch):
    clip()
    assert "npz" not in cli("flow clip.mp4", FLOW).out
    monkeypatch.setattr(resume, "_LARGE_JOB_BYTES", 1000)
    assert "--format npz" in cli("flow clip.mp4 --overwrite", FLOW).out


def test_jpg_has_denseflows_names_and_levels(cli):
    clip()
    assert (
        "--bound 3, and is clipped"
        in cli("flow clip.mp4 --format jpg --bound 3 --start 1", FLOW).err
    )
    levels = {
        path.name: cv2.imread(path, cv2.IMREAD_UNCHANGED) for path in Path("out/flow").iterdir()
    }
    assert {name: int(image[5, 5]) for name, image in levels.items()} == {
        **{"flow_x_00000.jpg": 212, "flow_x_00001.jpg": 255, "flow_x_00002.jpg": 255},
        **{"flow_y_00000.jpg": 170, "flow_y_00001.jpg": 128, "flow_y_00002.jpg": 0},
    }
    whole = contents("out")
    Path("out/flow/flow_y_00001.jpg").unlink()
    cli("flow clip.mp4 --format jpg --bound 3 --start 1", FLOW)
    assert contents("out") == whole
    assert "--bound 3.0, not 20.0" in cli.refusal("flow clip.mp4 --format jpg --start 1", FLOW)
    cli("flow clip.mp4 --overwrite", FLOW)
    assert not [*Path("out").rglob("*.jpg")]


def test_exr_has_a_file_for_each_frame_with_both_directions_and_v_up(cli):
    write_frames([(0, 0), (1, 2), (4, 1)], names=[f"shot.{n}.png" for n in (1001, 1002, 1003)])
    cli("flow frames --format exr", FLOW)
    names = ("forward.u", "forward.v", "backward.u", "backward.v")
    expected = {1001: (1, -2, 0, 0), 1002: (3, 1, -1, 2), 1003: (0, 0, -3, -1)}
    for number, values in expected.items():
        assert exr_vectors(f"out/flow/shot.{number}.exr") == dict(zip(names, values, strict=True))
    cli("convert out/flow converted --format npy")
    assert np.load("converted/shot.1001.npy")[0, 0].tolist() == [1, 2]


def test_the_last_exr_of_a_shorter_job_is_never_taken_for_finished(cli):
    clip()
    cli("flow clip.mp4 --format exr --stop 3", FLOW)
    assert "other frames" in cli.refusal("flow clip.mp4 --format exr", FLOW)


def test_convert_skips_other_exr_and_npz_files_in_a_folder_and_explains_one_by_itself(cli):
    Path("mixed").mkdir()
    write_flow("mixed/flow.exr", np.ones((2, 4, 4)))
    OpenEXR.File({}, {"Z": np.ones((4, 4), np.float32)}).write("mixed/depth.exr")
    np.savez("mixed/poses.npz", poses=np.eye(4))
    assert "Converted 1 file" in cli("convert mixed out --format npz").out
    assert "no forward.u and forward.v, only Z" in cli.refusal("convert mixed/depth.exr a.flo")
    assert "differences and step" in cli.refusal("convert mixed/poses.npz a.flo")


def test_the_dominant_motion_ignores_an_object_and_unknown_pixels():
    rows, columns = np.indices((150, 301))
    offsets = columns - 150 + 1j * (rows - 74.5)
    motion = offsets * (1.01 * np.exp(1j * np.radians(0.5)) - 1) + (4 - 2j)
    flow = np.stack([motion.real, motion.imag]).astype(np.float32)
    flow[:, 20:70, 30:130], flow[:, :5] = 30, np.nan
    found = summarise(flow)
    assert found[:4] == pytest.approx((4, -2, 0.5, 1.01), abs=0.01)
    assert found.zoom == pytest.approx(1.01, abs=2e-4)
    assert found.p95_speed == pytest.approx(30 * 2**0.5)
    assert np.isnan(summarise(np.full((2, 1, 1), np.nan))).all()
    assert summarise(np.ones((2, 1, 1)))[:4] == pytest.approx((1, 1, 0, 1))


def test_grid_vectors_are_the_means_of_their_cells():
    flow = np.indices((5, 9), np.float32)[::-1].copy()
    positions, vectors = grid_vectors(flow, 4)
    assert positions[0, 0].tolist() == [1.5, 5.5, 8] and np.array_equal(vectors, positions)


def test_tables_in_physical_units_need_no_second_run_of_the_model(cli, ruler):
    clip(ticks=[0, 10, 30, 40, 90])
    cli("flow clip.mp4 --summary --vectors 16", FLOW)
    assert table("out/summary.csv")[1]["dominant_u"] == "2.0"
    ruler.clear()
    cli("flow clip.mp4 --summary --vectors 10 --pixel_size 0.5", FLOW)
    last = table("out/summary.csv")[-1]
    found = [float(last[key]) for key in ("dominant_v", "mean_speed", "p95_speed_per_s")]
    assert found == [-1.5, 2.5, 5] and not ruler
    rows = table("out/vectors/000001.csv")
    expected = {"x": 7.25, "y": 2.25, "u": 1, "v": 0.5, "u_per_s": 5, "v_per_s": 2.5}
    assert len(rows) == 6 and {key: float(cell) for key, cell in rows[1].items()} == expected


def test_fps_replaces_a_videos_timestamps_and_speeds_are_never_negative(cli):
    cli("flow", clip(), "--summary --fps 100 --pairs reference --reference 1", FLOW)
    first = table("out/summary.csv")[0]
    assert [first[f"{key}_per_s"] for key in ("dominant_u", "mean_speed")] == ["100.0", "100.0"]


def test_the_last_exr_is_not_in_the_summary(cli):
    cli("flow", clip(), "--summary --format exr", FLOW)
    assert [row["dominant_u"] for row in table("out/summary.csv")] == ["1.0", "2.0", "3.0", "4.0"]


def test_a_high_speed_cameras_times_are_not_rounded_away(cli):
    write_frames(PLACES)
    cli("flow frames --summary --fps 3e6", FLOW)
    assert float(table("out/summary.csv")[0]["dominant_u_per_s"]) == pytest.approx(3e6, rel=1e-5)
    assert Path("out/flow.mp4").exists()


def test_an_arrow_starts_at_its_cell_and_points_along_the_flow():
    flow = np.zeros((2, 24, 24), np.float32)
    flow[1, :12, :12], flow[:, 12:] = 5, np.nan
    rows, columns = draw_arrows(np.zeros((3, 24, 24)), flow, 5)[:, :12].any(2).nonzero()
    assert (rows.min(), rows.max()) == (6, 18) and abs(columns - 6).max() == 2


def test_changing_the_style_redraws_the_images(cli):
    clip()
    cli("flow clip.mp4", FLOW)
    cli("flow clip.mp4 --style arrows", FLOW)
    image = np.asarray(Image.open("out/pictures/000002.png"))
    assert np.array_equal(image[0], (0.55 * scene_image(3, 1)[0]).astype(np.uint8))
    assert index()["drawing"]["style"] == "arrows" and read_flow("out/flow/000002.flo").any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--format exr --backward", "both directions"), ("--format jpg --summary", "too coarse")],
)
def test_flags_that_exclude_each_other(cli, flags, message):
    assert message in cli.refusal("flow", clip(), flags)
