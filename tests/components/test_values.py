"""Parsing flag values by type."""

import enum
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner import at_least
from runner.components.text import Words, to_plain, to_text
from runner.components.values import type_of_annotation, type_of_default


class Mode(enum.Enum):
    FAST = "quick"
    SLOW = 2


def read(value_type, text):
    return value_type.read(Words(shlex.split(text)))


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (bool, "False", False),
        (bool, "yes", True),
        (int, "010", 10),
        (int, "1e6", 1_000_000),
        (int, "9007199254740993", 9007199254740993),
        (float, "-1e-4", -1e-4),
        (float, "1024.", 1024.0),
        (str, "010", "010"),
        (str, "none", "none"),
        (Path, "~/data", Path.home() / "data"),
        (Path | None, "''", None),
        (bool | None, "none", None),
        (bool | None, "false", False),
        (bool | int, "1", 1),
        (Literal[True] | Path | None, "yes", True),
        (Literal[True] | Path | None, "false", None),
        (Literal[True] | Path | None, "1", Path("1")),
        (int | float, "2.0", 2.0),
        (int | str, "5", 5),
        (str | int, "five", "five"),
        (float | torch.Tensor, "3", 3.0),
        (Literal["L1", "L2"], "l2", "L2"),
        (Literal["a", "A"], "A", "A"),
        (Literal[1, 2], "2", 2),
        (Literal["auto"] | int, "auto", "auto"),
        (Mode, "fast", Mode.FAST),
        (Mode, "quick", Mode.FAST),
        (Mode, "2", Mode.SLOW),
        (tuple[float, float], "0.9 0.99", (0.9, 0.99)),
        (tuple[float, float], "'(0.9, 0.99)'", (0.9, 0.99)),
        (tuple[int, str], "1 2", (1, "2")),
        (tuple[float | None, float], "none 1", (None, 1.0)),
        (tuple[int, ...], "1,2,3", (1, 2, 3)),
        (list[int], "", []),
        (list[str], "a,b c", ["a,b", "c"]),
        (Sequence[Path], "a", [Path("a")]),
        (list[tuple[int, int]], "1,2 3,4", [(1, 2), (3, 4)]),
        (float | list[float], "1", 1.0),
        (float | list[float], "1 2", [1.0, 2.0]),
        (Any, "1 0.5 true x none", [1, 0.5, True, "x", None]),
        (Annotated[int, at_least(1)] | None, "none", None),
    ],
)
def test_valid_text_is_parsed_by_annotation(annotation, text, value):
    value_type = type_of_annotation(annotation)
    assert repr(read(value_type, text)) == repr(value)
    assert repr(value_type.read(to_plain(value))) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (bool, "maybe"),
        (int, "0.5"),
        (int, "inf"),
        (int, "1 2"),
        (int, ""),
        (float, "nan"),
        (float, "0,5"),
        (Path, "''"),
        (Literal["L1"], "L3"),
        (tuple[int, int], "1"),
        (tuple[int, int], "1 2 3"),
        (list[int], "1 x"),
        (Annotated[int, at_least(1)], "0"),
    ],
)
def test_invalid_text_is_refused_by_annotation(annotation, text):
    with pytest.raises(ValueError):
        read(type_of_annotation(annotation), text)


@pytest.mark.parametrize(
    ("default", "text", "value"),
    [
        (20, "0.5", 0.5),
        (20, "7", 7),
        (0.5, "2", 2.0),
        (False, "true", True),
        ("a", "1", "1"),
        (None, "1e-3", 1e-3),
        ((2, 2), "3 4 5", (3, 4, 5)),
        ([], "a 1", ["a", 1]),
        (Mode.FAST, "slow", Mode.SLOW),
        (Path("a"), "b", Path("b")),
    ],
)
def test_the_type_is_inferred_from_the_default(default, text, value):
    assert repr(read(type_of_default(default), text)) == repr(value)


@pytest.mark.parametrize(
    "annotation", [Callable, torch.Tensor | None, list[torch.nn.Module], dict[str, torch.Tensor]]
)
def test_an_unsupported_annotation_has_no_value_type(annotation):
    assert type_of_annotation(annotation) is None


def test_a_stored_list_of_one_stays_a_list():
    assert type_of_annotation(float | list[float]).read([1.0]) == [1.0]


NUMBERS = st.floats(allow_nan=False)
VALUES_BY_TYPE = [
    (int, st.integers()),
    (float | None, NUMBERS | st.none()),
    (str, st.text()),
    (Mode, st.sampled_from(Mode)),
    (tuple[int, float, bool], st.tuples(st.integers(), NUMBERS, st.booleans())),
    (list[str], st.lists(st.text())),
    (list[tuple[int, float]], st.lists(st.tuples(st.integers(), NUMBERS))),
]


@pytest.mark.parametrize(("annotation", "strategy"), VALUES_BY_TYPE)
@given(data=st.data())
def test_a_formatted_value_parses_back(annotation, strategy, data):
    value = data.draw(strategy)
    assert read(type_of_annotation(annotation), to_text(value)) == value


JUNK = st.recursive(st.none() | st.booleans() | st.floats() | st.text(max_size=5), st.lists)


@pytest.mark.parametrize("annotation", [*(a for a, _ in VALUES_BY_TYPE), Path, Any])
@given(raw=JUNK | st.lists(st.text(max_size=5)).map(Words) | st.just({"a": 1}))
def test_any_input_is_refused_or_gives_a_stable_value(annotation, raw):
    value_type = type_of_annotation(annotation)
    try:
        value = value_type.read(raw)
    except ValueError:
        return
    assert value_type.read(to_plain(value)) == value
