import csv
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from footage import scene_image, write_video
from runner import UserError
from runner_flow.datasets import FlowPairs, Video
from runner_flow.datasets.custom.entry import Entry
from runner_flow.datasets.custom.split import split_by_sequence
from runner_flow.datasets.pairs import Pair
from support import SMALL, make_sintel, result, write_frame, write_truth

ROWS = [["é 1/a.png", "é 1/b.png", "é 1/a.flo"], ["two/a.JPG", "two/b.bmp", "two/a.pfm"]]
PAIRS = [Pair(*(Path("data", cell) for cell in row)) for row in ROWS]
VALIDATION = "validation_dataset"


@pytest.fixture(autouse=True)
def files(isolated):
    for pair, size in zip(PAIRS, [(20, 30), (24, 26)], strict=True):
        write_frame(pair.first, size)
        write_frame(pair.second, size)
        write_truth(pair.flow, size)


def table(text, encoding="utf-8", **options):
    Path("data/pairs.csv").write_bytes(text.encode(encoding))
    return FlowPairs(Path("data/pairs.csv"), **options)


def lines(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **dialect).writerows(rows)
    return text.getvalue()


@given(
    title=st.sampled_from([[], [["My pairs"]], [["Pairs; of 2026, all", "", ""], [], ["sep=;"]]]),
    header=st.sampled_from(
        [[], ["frame1", "frame2", "flow"], ["Frame 1", " FRAME_2 ", "Flow file", "Mask (optional)"]]
    ),
    gap=st.sampled_from([[], [[]], [["", "", ""]], [["# the second"]]]),
    delimiter=st.sampled_from(",;\t"),
    slash=st.sampled_from("/\\"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_csv_is_read_in_any_dialect_and_encoding(
    title, header, gap, delimiter, slash, ending, quoting, encoding
):
    first, second = ([cell.replace("/", slash) for cell in row] for row in ROWS)
    rows = [*title, header, first, *gap, second, *gap]
    text = lines(rows, delimiter, lineterminator=ending, quoting=quoting)
    assert table(text, encoding).pairs == PAIRS


@settings(max_examples=200)
@given(st.text('frame12low,;\t"\n\r.png/\\\0~ #', max_size=60))
def test_any_text_is_read_or_refused_with_a_line_number(noise):
    try:
        assert table(lines([["frame1", "frame2", "flow"], *ROWS]) + noise).pairs == PAIRS
    except UserError as error:
        assert "pairs.csv: line" in str(error)


@pytest.mark.parametrize("names", [("image2", "image1"), ("next", "prev"), ("im1", "im0")])
def test_columns_in_any_order(capsys, names):
    rows = [["gt", "notes", *names], *([c, "x", b, a] for a, b, c in ROWS)]
    assert table(lines(rows)).pairs == PAIRS
    assert "ignoring notes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([["frame1", "frame2", "flow"], [], ROWS[0][:2]], "line 3 has no flow"),
        ([["frame1", "frame2", "flow", "gt"], ROWS[0]], "both flow and gt may be the flow"),
        ([["a", "b", "flow"], ROWS[0]], "line 1 may be a title or a header"),
        ([ROWS[0][:2], ROWS[1]], "line 1 has no flow"),
        ([["frame1", "frame2"]], "it lists no pairs"),
        ([["a", "b"], ["1", "2"]], "found no row that names the columns"),
        ([["C:\\a.png", "b.png"]], "line 1: there is no C:.a.png; paths are relative to"),
        ([["PK\x03\x04"]], "save the sheet as CSV"),
    ],
)
def test_refusals(rows, cause):
    with pytest.raises(UserError, match=cause):
        table(lines(rows))


def test_a_pair_that_lacks_a_file_is_named_and_left_out(capsys):
    PAIRS[0].flow.unlink()
    assert table(lines(ROWS)).pairs == PAIRS[1:]
    assert "line 1: there is no é 1/a.flo" in capsys.readouterr().err


@pytest.mark.parametrize("white", [1, 255])
def test_a_mask_marks_flow_as_unknown(white):
    mask = np.zeros((20, 30), np.uint8)
    mask[:5] = white
    Image.fromarray(mask).save("data/mask.png")
    data = table(lines([[*ROWS[0], "mask.png"], ROWS[1]]))
    assert [int(data[n][1][0].isfinite().sum()) for n in (0, 1)] == [150, 24 * 26]
    assert [data.has_sparse_flow(data[n][1]) for n in (0, 1)] == [True, False]


def test_patterns(capsys):
    data = FlowPairs(Path("data"), "*/a.*", "*/b.*")
    assert data.pairs == [Pair(*PAIRS[0][:2])] and "left out" in capsys.readouterr().err
    for number in (9, 10, 11):
        write_frame(f"s[1]/img{number}.png")
        write_truth(f"truth/{number}.flo")
    data = FlowPairs(frames1="s[1]\\img*.png", flows="truth/*.flo")
    assert [[path.stem for path in pair] for pair in data.pairs] == [
        ["img9", "img10", "9"],
        ["img10", "img11", "10"],
    ]
    with pytest.raises(UserError, match="text like 9, but those of frames1 match img9"):
        FlowPairs(frames1="s[1]/*.png", flows="truth/*.flo")
    with pytest.raises(UserError, match="no file matches"):
        FlowPairs(frames1="absent/*.png")


def chain(prefix, length, sequence=""):
    frames = [Path(f"{prefix}{number}.png") for number in range(length + 1)]
    return [Entry(Pair(*frames[n : n + 2]), sequence=sequence) for n in range(length)]


@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=12),
    st.floats(0.01, 0.9),
    st.sampled_from(["folders", "shared frames", "names"]),
)
def test_no_sequence_is_in_both_training_and_validation(lengths, fraction, grouped_by):
    sequences = [
        chain(f"{n}-", length)
        if grouped_by == "shared frames"
        else chain(f"{n}/", 2 * length)[::2]
        if grouped_by == "folders"
        else chain(f"{n}-", 2 * length, f"s{n}")[::2]
        for n, length in enumerate(lengths)
    ]
    entries = [entry for sequence in sequences for entry in sequence]
    kept, held = split_by_sequence(entries, fraction)
    assert kept and held and sorted(kept + held) == sorted(entries)
    assert all({*each} <= {*kept} or {*each} <= {*held} for each in sequences)
    assert abs(len(held) - fraction * len(entries)) <= max(lengths)


def test_folders_whose_frames_are_named_alike_are_still_shuffled():
    _, held = split_by_sequence([e for n in range(20) for e in chain(f"{n:02d}/", 1)], 0.2)
    assert len(held) == 4 and held[-1].pair.first.parent.name != "03"


def test_a_single_sequence_holds_out_its_end_after_a_gap():
    entries = chain("a", 10)
    assert split_by_sequence(entries, 0.2) == (entries[:7], entries[8:])


@pytest.mark.parametrize(
    "more", ["", "--validation_dataset FlowPairs --validation_dataset_root data/pairs.csv"]
)
def test_validation_fraction_splits_a_csv(cli, more):
    table(lines(ROWS))
    make_sintel("MPI-Sintel/flow/training")  # the default, which the held-out pairs replace
    data = "--training_dataset FlowPairs --training_dataset_root data/pairs.csv"
    screen = cli(SMALL, data, "--training_dataset_validation_fraction 0.5", more)
    assert "Training: FlowPairs, 1 sample;" in screen.out and result()["samples"] == 1
    sides = [
        table(lines(ROWS), validation_fraction=0.5, slot=s).pairs
        for s in ("training_dataset", VALIDATION)
    ]
    assert sorted(sides[0] + sides[1]) == sorted(PAIRS)


def test_a_video_as_a_dataset():
    path = write_video("a.mp4", [scene_image(x) for x in range(7)])
    data = Video(path, start=1, stride=2, replicates=2)
    frames, flow = data[3]
    assert len(data) == 4 and flow is None
    assert torch.equal(frames[0, :, 0, 0], torch.tensor([97.0, 95.0]))
    assert torch.allclose(Video(path, flips=(1, 0))[0][0][0, 0, 0], torch.arange(129.0, 99, -1))


def test_a_worker_reads_a_video_that_its_parent_has_read():
    data = Video(write_video("a.mp4", [scene_image(size=(128, 128))] * 3, lossless=False))
    in_parent = data[1][0]
    loader = torch.utils.data.DataLoader(data, None, num_workers=1, timeout=20)
    assert torch.equal([*loader][1][0], in_parent)
