import struct
import sys
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from runner import UserError
from runner_flow.formats import flow_size, read_flow, write_flow
from support import write_frame

ENDINGS = pytest.mark.parametrize(
    "ending", [".flo", ".png", ".pfm", ".flo5", ".npy", ".npz", ".exr"]
)
VALUES = st.floats(-512, 511.5, width=32) | st.sampled_from([np.nan, np.inf, 2.0**31])
FLOWS = arrays(
    np.float32, st.tuples(st.just(2), st.integers(1, 5), st.integers(1, 5)), elements=VALUES
)
RAMP = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 7.5
FIELD = RAMP.transpose(1, 2, 0)


@ENDINGS
@settings(max_examples=40)
@given(FLOWS)
def test_round_trip(ending, flow):
    before = flow.copy()
    write_flow(f"a{ending}", flow)
    expected = np.where((np.abs(flow) < 1e9).all(0), flow, np.nan)
    again = read_flow(f"a{ending}")
    rounding = {".png": 1 / 128, ".npz": 0.02 / 2**0.5}.get(ending, 0)
    np.testing.assert_allclose(again, expected, rtol=0, atol=rounding)
    assert again.dtype == np.float32 and flow_size(f"a{ending}") == flow.shape[1:]
    assert np.array_equal(flow, before, equal_nan=True)


@ENDINGS
@settings(max_examples=40)
@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_refused(ending, fraction):
    path = Path(f"a{ending}")
    write_flow(path, RAMP)
    whole = path.read_bytes()
    spare = 4 * (ending == ".png")  # the checksum of its empty last chunk
    path.write_bytes(whole[: int(fraction * (len(whole) - spare))])
    with pytest.raises(UserError, match=rf"^a\{ending}: "):
        read_flow(path)


@ENDINGS
@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_damaged_byte_is_refused_or_leaves_a_flow(ending, fraction, flip):
    path = Path(f"a{ending}")
    write_flow(path, RAMP)
    data = bytearray(path.read_bytes())
    data[int(fraction * len(data))] ^= flip
    path.write_bytes(data)
    try:
        flow = read_flow(path)
    except UserError as error:
        assert str(error).startswith(f"{path}: ")
        return
    assert flow.ndim == 3 and len(flow) == 2 and not (np.abs(flow) > 1e9).any()
    assert ending != ".png" or np.array_equal(flow, RAMP)  # it has checksums


def test_kitti_s_encoding_as_opencv_reads_it(capsys):
    write_flow("a.png", np.array([[[1.5, np.nan, 600, -9000]], [[-2, 0, 0, 0]]]))
    expected = [[32864, 32640, 1], [0, 0, 0], [65535, 32768, 1], [0, 32768, 1]]
    assert cv2.imread("a.png", cv2.IMREAD_UNCHANGED)[0, :, ::-1].tolist() == expected
    assert "clamped" in capsys.readouterr().err
    write_flow("fine/a.png", RAMP)
    assert not capsys.readouterr().err


def test_pfm_as_opencv_reads_it():
    write_flow("a.pfm", RAMP)
    assert np.array_equal(cv2.imread("a.pfm", cv2.IMREAD_UNCHANGED)[..., :0:-1], FIELD)


@pytest.mark.parametrize(
    ("header", "order"),
    [(b"PF\n4 3\n-1\n", "<"), (b"PF\n4 3\n1.000000\n", ">"), (b"PF \r\n 4  3 \r\n-0.5 \r\n", "<")],
)
def test_pfm_headers(header, order):
    field = np.pad(FIELD[::-1], ((0, 0), (0, 0), (0, 1)))
    field[0, 0, 0] = struct.unpack("<f", b"\n \n ")[0]  # data that starts like blanks
    Path("a.pfm").write_bytes(header + field.astype(f"{order}f4").tobytes())
    assert np.array_equal(read_flow("a.pfm"), field[::-1, :, :2].transpose(2, 0, 1))


@pytest.mark.parametrize(
    "array",
    [FIELD, RAMP, RAMP[None], FIELD.astype(">f8"), FIELD.astype("f2"), np.asfortranarray(FIELD)],
)
def test_npy_arrays_are_read_in_any_layout_and_dtype(array):
    np.save("a.npy", array)
    Path("a.npy").rename("a.bin")
    assert np.array_equal(read_flow("a.bin"), RAMP)


def hdf5(**dataset):
    with h5py.File("a.flo5", "w") as file:
        file.create_dataset(**dataset)
    return "a.flo5"


def test_spring_s_half_precision():
    assert np.array_equal(read_flow(hdf5(name="flow", data=FIELD.astype("f2"))), RAMP)


def saved(array):
    np.save("a.npy", array)
    return "a.npy"


def written(name, contents):
    Path(name).write_bytes(contents)
    return name


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: write_frame("a.png") is None or "a.png", "this PNG is an image"),
        (lambda: cv2.imwrite("a.png", np.uint16([[[32768, 32768, 1]]])) and "a.png", "swapped"),
        (lambda: written("a.pfm", b"Pf\n1 1\n-1\n1234"), "one channel"),
        (lambda: written("a.pfm", b"PF\n90000 90000\n-1\n"), "the limit is 80,000,000 pixels"),
        (lambda: saved(np.array([print], object)), "not an .npy file of numbers"),
        (lambda: saved(np.zeros((4, 4, 3))), r"float64 of \(4, 4, 3\)"),
        (lambda: hdf5(name="disparity", data=FIELD), "no dataset `flow`"),
        (lambda: hdf5(name="flow", shape=(90000, 90000, 2), dtype="f2", chunks=True), "the limit"),
        (
            lambda: hdf5(name="flow", shape=(1, 1, 2), dtype="f4", external=written("b", bytes(8))),
            "of its own",
        ),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(UserError, match=cause):
        read_flow(make())


def test_without_h5py(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(UserError, match="pip install h5py"):
        write_flow("a.flo5", RAMP)
