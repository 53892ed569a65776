"""`runner track`: its points, its chains and its files."""

import csv
import runpy
from pathlib import Path

import cv2
import numpy as np
import OpenEXR
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from footage import PLACES, clip, scene_image, texture, write_frames
from runner import UserError, VideoFile
from runner_flow import FlowEstimator
from runner_flow.tracking.chains import PointTracker
from runner_flow.tracking.links import Link
from runner_flow.tracking.points import read_points

pytestmark = pytest.mark.usefixtures("ruler")
TRACK = "--model Ruler --output out"
SIZE = (20, 30)


def rows():
    return list(csv.DictReader(Path("out/tracks.csv").read_text().splitlines()))


def points_of(text):
    Path("points.csv").write_text(text)
    return read_points(Path("points.csv"), SIZE)


@pytest.mark.parametrize("reference", [0, 2, 4])
def test_points_follow_the_motion_both_ways_from_the_reference(cli, reference):
    x, y = np.add(PLACES[reference], (5.5, 8))
    Path("points.csv").write_text(f"name,x,y\n=nose,{x},{y}\n")
    cli("track", clip(), f"--points points.csv --reference {reference}", TRACK)
    expected = [
        [str(n), str(n / 10), "'=nose", str(5.5 + right), str(8.0 + down), "1"]
        for n, (right, down) in enumerate(PLACES)
    ]
    assert [[*row.values()] for row in rows()] == expected
    assert VideoFile(Path("out/tracks.mp4")).length == 5


def test_a_point_that_leaves_the_frame_is_hidden_until_it_is_back(cli):
    write_frames([(x, 0) for x in (0, 3, 9, 9, 2)])
    cli("track frames --grid 10 --no_video", TRACK)
    last_column = [row for row in rows() if row["point"] == "2"]
    assert [row["visible"] for row in last_column] == list("11001")
    assert last_column[-1]["x"] == "27.0" and len(rows()) == 5 * 6


def test_the_surest_chain_wins_among_those_that_pass_the_round_trip():
    def link(motion, error, back=None):
        maps = ([motion, 0, error], [-motion if back is None else back, 0, error])
        return Link(*(torch.tensor(m).view(3, 1, 1).expand(3, *SIZE).float() for m in maps))

    tracker = PointTracker(torch.tensor([[5.0, 5]]), longest_gap=2)
    tracker.step({0: link(1, error=1)})
    assert tracker.step({1: link(1, error=1), 0: link(2.5, error=1.2)}).positions[0, 0] == 7.5
    occluded = tracker.step({2: link(1, error=0, back=4)})
    assert not occluded.visible[0]
    found = tracker.step({3: link(9, error=0), 2: link(2, error=30)})
    assert found.visible[0] and found.positions[0, 0] == 9.5


def test_an_stmap_warps_the_reference_frame_onto_each_frame(cli):
    write_frames(PLACES)
    cli("track frames --stmap --reference 1", TRACK)
    for number, place in enumerate(PLACES):
        channels = OpenEXR.File(f"out/stmap/{number}.exr", separate_channels=True).channels()
        s, t, alpha = (channels[name].pixels for name in "RGA")
        # As in Nuke, (0, 0) is the bottom left corner of the bottom left pixel.
        bottom_up = scene_image(*PLACES[1])[::-1].copy()
        warped = cv2.remap(bottom_up, s * 30 - 0.5, t * 20 - 0.5, cv2.INTER_LINEAR)
        right, down = np.subtract(place, PLACES[1])
        assert alpha.sum() == (30 - abs(right)) * (20 - abs(down))
        assert np.array_equal(warped[alpha > 0], scene_image(*place)[alpha > 0])


def test_earlier_results_are_replaced_only_on_request(cli):
    cli("track", clip(), "--grid 10 --stmap", TRACK)
    assert "--overwrite" in cli.refusal("track clip.mp4 --grid 5", TRACK)
    assert "would replace" in cli.refusal("track out/tracks.mp4 --grid 5 --overwrite", TRACK)
    assert "--channel 7" in cli.refusal("track clip.mp4 --grid 5 --channel 7 --overwrite", TRACK)
    assert len(rows()) == 30
    Path("out/stmap/lens.exr").touch()
    cli("track clip.mp4 --grid 20 --overwrite --stop 2", TRACK)
    assert len(rows()) == 2 and [*Path("out/stmap").iterdir()] == [Path("out/stmap/lens.exr")]
    Path("out/stmap/000001.exr").touch()
    assert "not from an earlier job" in cli.refusal("track clip.mp4 --stmap --overwrite", TRACK)


def test_points_that_name_another_frame_get_a_warning(capsys):
    points_of("frame,x,y\n7,1,2")
    assert "name frame 7, but are taken to be in frame 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "say what to track"),
        ("--grid 4 --points a.csv", "exclude each other"),
        ("--grid 4 --reference 1 --stride 2", "0 to 4 in steps of 2"),
        ("--points a.csv", "--points a.csv: no such file"),
    ],
)
def test_refusals(cli, flags, message):
    assert message in cli.refusal("track", clip(), flags)


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1.5,2\n3,4",
        "1.5,2\n3,4\n",
        "# from a script\n1.5 2\n3   4\n",
        "Y (px);X (px)\r\n2;1,5\r\n4;3\r\n",
        "1,5;2\n3;4",
        " ,Area,X,Y,Slice\n1,0,1.5,2,1\n2,0,3,4,1",
        'Points of day 2\n\nx\ty\n"1.5"\t2\nx\ty\n3\t4\n\t\n',
    ],
)
def test_points_as_people_save_them(text):
    assert points_of(text).positions.tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n1,3,4", "no row that names the columns x and y"),
        ("row,column\n1,2", "no row that names the columns x and y"),
        ("x,y\n1,2\n3,", "line 3 must have one number"),
        ("x,y\n1,5,2,5", "line 2 must have one number"),
        ("1,2\n3,4,5", "line 2 must have one number"),
        ("x,y\n1,25", "outside the frame, which is 30 pixels wide and 20 high"),
        ("x,y,frame\n1,2,0\n1,2,7", "several frames"),
        ("x,y,x,y\n1,2,3,4", "several columns"),
        ("x,y\n", "no points"),
    ],
)
def test_ambiguous_points_are_refused(text, message):
    with pytest.raises(UserError, match=message):
        points_of(text)


@given(st.text('xy,;\t "\n#.-e1n5a', max_size=30))
def test_any_text_gives_points_in_the_frame_or_one_line(text):
    try:
        names, positions = points_of(text)
    except UserError as error:
        assert str(error).startswith("--points points.csv: ")
    else:
        assert len({*names}) == len(positions) and (abs(positions - (14.5, 9.5)) <= (15, 10)).all()


@pytest.mark.slow
def test_tracks_drift_less_than_plain_chaining_and_lucas_kanade():
    benchmark = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/tracking.py"))
    photos = (texture((320, 320), seed)[0].permute(1, 2, 0).numpy() for seed in (1, 2))
    errors = benchmark["errors"](benchmark["Clip"](*photos, 7, size=(128, 192)), FlowEstimator())
    for average in (np.nanmean, np.nanmedian):
        ours = average(errors["runner track"])
        assert ours <= average(errors["plain chaining"]) / 2 and ours < average(
            errors["Lucas-Kanade"]
        )
    assert errors["visible"].mean() > 0.9
