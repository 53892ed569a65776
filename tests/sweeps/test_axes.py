import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import UserError
from runner.components import values
from runner.sweeps.axes import Choices, Range, parse_axis


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("a=1e-4,1e-3", [["1e-4"], ["1e-3"]]),
        ("a= x , y z", [["x"], ["y z"]]),
        ("a=[64,64],(96, 128),[]", [["64", "64"], ["96", "128"], []]),
        ("a='x,y',\"[z]\"", [["x,y"], ["[z]"]]),
        ("a=../data,..,s3://b/k=1", [["../data"], [".."], ["s3://b/k=1"]]),
        ("a=-1", [["-1"]]),
    ],
)
def test_lists(word, expected):
    assert parse_axis(word) == Choices("a", tuple(expected))


@pytest.mark.parametrize(
    ("word", "value_type", "expected"),
    [
        ("a=1..4", values.INT, (1, 2, 3, 4)),
        ("a=0..1:5", values.FLOAT, (0.0, 0.25, 0.5, 0.75, 1.0)),
        ("a=1e-5..1e-2:log:4", values.FLOAT, (1e-5, 1e-4, 1e-3, 1e-2)),
        ("a=16..256:5:log", values.INT, (16, 32, 64, 128, 256)),
        ("a=1..2:9", values.INT, (1, 2)),
        ("a=-1..+1:3", values.NUMBER, (-1, 0, 1)),
        ("a=0.99990..0.99999:4", values.FLOAT, (0.9999, 0.99993, 0.99996, 0.99999)),
    ],
)
def test_grid_points_of_a_range(word, value_type, expected):
    points = parse_axis(word).with_type(value_type).values
    assert points == expected and [*map(type, points)] == [*map(type, expected)]


def test_a_flag_is_spelled_as_anywhere_else():
    assert parse_axis("--optimizer-lr=1..2:gain=.5") == Range("optimizer_lr", 1, 2, gain=0.5)
    assert parse_axis("num_workers=1").flag == "number_workers"


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("1e-3", "in quotes if there are spaces"),
        ("a=", "a value is missing"),
        ("a=1,", "no space after a comma"),
        ("a=[1,2", "opens a bracket"),
        ("a=2..1", "from a lower"),
        ("a=0..1e999", "finite"),
        ("a=0..1:log", "above 0"),
        ("a=0..1:1", "got :1"),
        ("a=0..1:lgo", "got :lgo"),
        ("a=1e-4:1e-2", "LOW..HIGH"),
        ("a=1..", "LOW..HIGH"),
    ],
)
def test_refusals(word, cause):
    with pytest.raises(UserError, match=cause):
        parse_axis(word)


@given(st.text("019.,:e-+[]()'\" loggain=", max_size=24))
def test_any_text_parses_or_raises_a_user_error(text):
    try:
        axis = parse_axis(f"a={text}").with_type(values.FLOAT)
    except UserError as error:
        assert str(error).startswith("--vary a: ")
    else:
        assert (axis.interpolate(0.3) if isinstance(axis, Range) else axis.values[0]) in axis


@given(
    st.lists(st.floats(-1e12, 1e12), min_size=2, max_size=2, unique=True), st.floats(-1e13, 1e13)
)
def test_a_rounded_value_is_within_the_range_and_near(ends, value):
    low, high = sorted(ends)
    nearest = parse_axis(f"a={low!r}..{high!r}").with_type(values.FLOAT).nearest(value)
    assert low <= nearest <= high
    assert abs(nearest - min(max(value, low), high)) <= (high - low) / 500
