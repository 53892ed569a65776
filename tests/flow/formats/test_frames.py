import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from runner import UserError
from runner_flow.formats import frame_size, read_frame
from support import write_frame

DEEP = np.random.default_rng(0).integers(0, 2**16, (5, 7, 4), dtype=np.uint16)


def read_channels_last(path):
    frame = read_frame(path)
    assert frame.dtype == np.float32 and frame.shape == (3, *frame_size(path))
    return frame.transpose(1, 2, 0)


def png(width, height, depth, colour_type, data):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(data), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P"])
def test_8_bit_modes(mode):
    colours = np.array([[(0, 0, 0), (51, 51, 51), (255, 255, 255)]], np.uint8)
    Image.fromarray(colours).convert(mode).save("a.png")
    assert np.array_equal(read_channels_last("a.png"), colours)


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_16_bit_png_keeps_its_precision(colour_type, channels):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in DEEP[..., :channels])
    Path("a.png").write_bytes(png(7, 5, 16, colour_type, rows))
    expected = DEEP[..., :3] if channels >= 3 else DEEP[..., [0, 0, 0]]
    np.testing.assert_allclose(read_channels_last("a.png"), expected / 257, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "channels"), [("a.tif", 1), ("a.pgm", 1), ("a.tif", 3), ("a.ppm", 3)]
)
def test_other_16_bit_files_have_the_same_range(name, channels):
    cv2.imwrite(name, np.ascontiguousarray(DEEP[..., :channels][..., ::-1]))
    expected = np.broadcast_to(DEEP[..., :channels] / 257, (5, 7, 3))
    np.testing.assert_allclose(
        read_channels_last(name), expected, atol=1e-4 if channels == 1 else 1
    )


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_orientation_is_applied(name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    left_half_white = np.zeros((16, 32), np.uint8)
    left_half_white[:, :16] = 255
    Image.fromarray(left_half_white).convert("RGB").save(name, exif=exif)
    image = read_channels_last(name)
    assert image.shape == (32, 16, 3) and image[:14].min() > 240 and image[18:].max() < 15


@pytest.mark.parametrize("side", [10_000, 1_000_000])
def test_a_header_that_claims_a_huge_size_is_refused(side):
    Path("a.png").write_bytes(png(side, side, 8, 2, b""))
    with pytest.raises(UserError, match="over the limit"):
        read_frame("a.png")


@pytest.mark.parametrize("name", ["a.png", "deep.png", "a.ppm", "a.jpg", "a.bmp"])
@given(position=st.integers(0, 10**6), byte=st.integers(0, 255), cut=st.booleans())
def test_a_damaged_image_is_read_or_named(name, position, byte, cut):
    cv2.imwrite(name, DEEP) if name == "deep.png" else write_frame(name, (5, 7))
    data = bytearray(Path(name).read_bytes())
    position %= len(data)
    data[position] = byte
    Path(name).write_bytes(data[:position] if cut else data)
    try:
        frame = read_frame(name)
    except UserError as error:
        assert str(error).startswith(name)
    else:
        assert len(frame) == 3 and 0 <= frame.min() <= frame.max() <= 255
