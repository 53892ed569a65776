from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from runner import UserError
from runner_flow.formats import read_flow, write_flow
from support import write_flo

SHAPES = st.tuples(st.just(2), st.integers(1, 5), st.integers(1, 5))


@given(arrays(np.float32, SHAPES, elements=st.floats(-1e6, 1e6, width=32)))
def test_round_trip_through_opencv(flow):
    write_flow("ours.flo", flow)
    theirs = cv2.readOpticalFlow("ours.flo")
    assert np.array_equal(theirs, flow.transpose(1, 2, 0))
    cv2.writeOpticalFlow("theirs.flo", theirs)
    assert np.array_equal(read_flow("theirs.flo"), flow)


def test_unknown_pixels_are_nan_in_memory_and_1e10_on_disk():
    write_flo("a.flo", (1, 4), [[(1, 2), (2e9, 0), (0, np.nan), (-np.inf, 0)]])
    flow = read_flow("a.flo")
    assert np.isnan(flow[:, 0]).tolist() == [[False, True, True, True]] * 2
    write_flow("b.flo", flow)
    assert cv2.readOpticalFlow("b.flo")[0].tolist() == [[1, 2]] + [[1e10, 1e10]] * 3


@given(length=st.integers(0, 80).filter(lambda length: length != 12 + 8 * 6))
def test_any_other_length_is_refused(length):
    write_flo("a.flo", (2, 3))
    Path("a.flo").write_bytes(Path("a.flo").read_bytes().ljust(length)[:length])
    with pytest.raises(UserError, match=r"a\.flo: .*too (short|long)"):
        read_flow("a.flo")


@given(position=st.integers(0, 11), flip=st.integers(1, 255))
def test_any_damage_to_the_header_is_refused(position, flip):
    write_flo("a.flo", (2, 3))
    data = bytearray(Path("a.flo").read_bytes())
    data[position] ^= flip
    Path("a.flo").write_bytes(data)
    with pytest.raises(UserError, match=r"a\.flo: "):
        read_flow("a.flo")
