"""Each way to store an image gives the same pixels, and the size that its header promised."""

import io
import struct
import sys
from pathlib import Path

import av
import numpy as np
import OpenEXR
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from footage import texture, write_split_ome
from runner import ImageReader, UserError, image_header, open_clip, read_exr, read_image

RGB = texture((24, 40))[0].permute(1, 2, 0).byte().numpy().copy()
RGB[0, 0], RGB[0, 1] = 0, 255
GREY = RGB[..., 1]
STACK = np.stack([np.roll(GREY, n, 1) for n in range(6)])


def read(path, **options):
    pixels = ImageReader(**options).read(path)
    assert image_header(path).size == pixels.shape[:2]
    return pixels


def frames_of(path, **options):
    clip = open_clip(Path(path), reader=ImageReader(**options))
    return np.stack([frame.pixels for frame in clip.frames(range(clip.length))])


def deep(values):
    return values.astype(np.uint16) * 257


def encode(path, codec, pixels, pixel_format):
    frame = av.VideoFrame.from_ndarray(deep(pixels), "rgb48le").reformat(format=pixel_format)
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, pixel_format
    Path(path).write_bytes(b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)])))


def write_exr(path, channels, **header):
    planes = {name: np.ascontiguousarray(values, np.float32) for name, values in channels.items()}
    OpenEXR.File(header, planes).write(str(path))


TIFFS = {
    "planar": (deep(RGB).transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
    "big-endian": (deep(RGB), {"byteorder": ">"}),
    "tiled LZW": (deep(RGB), {"tile": (16, 16), "compression": "lzw", "predictor": True}),
    "BigTIFF": (RGB, {"bigtiff": True}),
    "alpha": (np.dstack([RGB, 0 * GREY]), {"extrasamples": ["unassalpha"]}),
    "float": (RGB / 255, {"photometric": "rgb"}),
    "grey with alpha": (np.dstack([GREY, 0 * GREY]), {"extrasamples": ["unassalpha"]}),
    "grey, white as zero": (~deep(GREY), {"photometric": "miniswhite"}),
    "grey float, white as zero": (1 - GREY / np.float32(255), {"photometric": "miniswhite"}),
    "grey, signed": (GREY.astype(np.int16) - 100, {}),
    "grey of 32 bits": (GREY.astype(np.uint32) + 2**31, {}),
    "grey of half floats": (GREY.astype(np.float16), {}),
    "grey palette": (GREY, {"colormap": deep(np.stack([np.arange(256)] * 3))}),
}


@pytest.mark.parametrize("kind", TIFFS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_reads_right_in_every_orientation(kind, orientation):
    values, options = TIFFS[kind]
    tifffile.imwrite("a.tif", values, extratags=[(274, "H", 1, orientation)], **options)
    expected = Image.fromarray(GREY if kind.startswith("grey") else RGB).convert("RGB")
    expected.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(expected), np.float32)
    if "float" in kind or "signed" in kind or "32" in kind:
        low, high = np.percentile(expected, (0.1, 99.9), method="nearest")
        expected = (255 * (expected - low) / (high - low)).clip(0, 255)
    np.testing.assert_allclose(read("a.tif"), expected, atol=0.05)


def test_12_packed_bits_span_their_own_range():
    values = (GREY * (4095 / 255)).round().astype(">u2")
    bits = np.unpackbits(values[..., None].view(np.uint8), 2)[..., 4:]
    tifffile.imwrite("a.tif", np.packbits(bits.reshape(24, -1), 1), metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(40)
        file.pages[0].tags["BitsPerSample"].overwrite(12)
    np.testing.assert_allclose(read("a.tif")[..., 0], GREY, atol=0.05)


def page_by_page(path):
    for page in STACK:
        tifffile.imwrite(path, page, append=True)


def with_thumbnail(path):
    tifffile.imwrite(path, STACK, metadata=None)
    tifffile.imwrite(path, GREY[::4, ::4], append=True, metadata=None)


def by_pillow(path, mode="L", **options):
    first, *others = (Image.fromarray(page).convert(mode) for page in STACK)
    first.save(path, save_all=True, append_images=others, **options)


STACKS = {
    "plain.tif": lambda path: tifffile.imwrite(path, deep(STACK), compression="zlib"),
    "appended.tif": page_by_page,
    "thumbnail.tif": with_thumbnail,
    "pillow.tif": by_pillow,
    "palette.tif": lambda path: by_pillow(path, "P"),
    "imagej.tif": lambda path: tifffile.imwrite(path, STACK, imagej=True, metadata={"axes": "TYX"}),
    "imagej-over-4-GB.tif": lambda path: tifffile.imwrite(
        path, deep(STACK), imagej=True, truncate=True, byteorder=">", metadata={"axes": "ZYX"}
    ),
    "imagej-without-axes.tif": lambda path: tifffile.imwrite(
        path, STACK[:, None, None], imagej=True
    ),
    "a.ome.tif": lambda path: tifffile.imwrite(path, STACK, metadata={"axes": "TYX"}),
    "a.webp": lambda path: by_pillow(path, lossless=True),
    "a.png": by_pillow,
    "grey.npy": lambda path: np.save(path, deep(STACK)),
    "last.npy": lambda path: np.save(path, np.stack([STACK] * 3, 3)),
    "first.npy": lambda path: np.save(path, np.asfortranarray(np.stack([STACK] * 3, 1))),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_is_a_clip(name):
    STACKS[name](name)
    assert np.array_equal(frames_of(name), np.stack([STACK] * 3, 1))


def test_an_animation_keeps_its_timestamps():
    by_pillow("a.webp", lossless=True, duration=[100, 40, 60, 100, 100, 100])
    assert [frame.time for frame in open_clip(Path("a.webp")).frames(range(4))] == [
        0,
        0.1,
        0.14,
        0.2,
    ]


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TCYX", {"imagej": True}),
        ("TCYX", {"ome": True}),
        ("CTYX", {"ome": True}),
        ("TYXS", {"photometric": "minisblack", "planarconfig": "contig"}),
        ("TSYX", {"photometric": "minisblack", "planarconfig": "separate"}),
    ],
)
def test_one_of_several_channels_has_to_be_picked(axes, options):
    both = np.stack([~STACK, STACK], axes.replace("S", "C").index("C"))
    tifffile.imwrite("a.tif", both, metadata={"axes": axes}, **options)
    assert np.array_equal(frames_of("a.tif", channel=1)[:, 0], STACK)
    with pytest.raises(UserError, match=r"2 channels that are not RGB; pick one with --channel"):
        frames_of("a.tif")
    with pytest.raises(UserError, match="no --channel 2"):
        frames_of("a.tif", channel=2)


def test_each_file_of_a_split_ome_recording_gives_its_own_pages():
    write_split_ome(".", "T", STACK.reshape(2, 3, 24, 40))
    halves = [frames_of(f"{n}.ome.tif")[:, 0] for n in range(2)]
    assert np.array_equal(np.concatenate(halves), STACK)


def test_the_channels_of_a_split_ome_recording_are_kept_apart():
    pages = np.stack([~STACK, STACK], 1).reshape(2, 6, 24, 40)
    write_split_ome(".", "T", pages, channels=2)
    assert np.array_equal(frames_of("1.ome.tif", channel=1)[:, 0], STACK[3:])


def test_ambiguous_stacks_are_refused():
    tifffile.imwrite("a.tif", STACK.reshape(3, 2, 24, 40), imagej=True, metadata={"axes": "TZYX"})
    with pytest.raises(UserError, match=r"3 \(T\)×2 \(Z\) pages, so their order in time is ambig"):
        image_header("a.tif")
    np.save("a.npy", RGB)
    with pytest.raises(UserError, match=r"\(24, 40, 3\), but frames are"):
        image_header("a.npy")
    np.save("a.npy", np.array([print], object), allow_pickle=True)
    with pytest.raises(UserError, match=r"a\.npy: "):
        image_header("a.npy")


def test_a_stack_that_breaks_off_says_so(capsys):
    page_by_page("a.tif")
    with tifffile.TiffFile("a.tif") as file:
        end = file.pages[4].offset
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:end])
    assert np.array_equal(frames_of("a.tif")[:, 0], STACK[:4])
    assert "a.tif is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("pixel_format", ["rgb24", "gbrp10le", "gbrp12le", "rgb48be", "rgb48le"])
def test_dpx_at_every_depth(pixel_format):
    encode("a.dpx", "dpx", RGB, pixel_format)
    np.testing.assert_allclose(read("a.dpx"), RGB, atol=1)
    assert image_header("a.dpx").is_deep == (pixel_format != "rgb24")


def test_a_dpx_that_runs_from_the_bottom_up_is_turned_and_has_its_pixel_aspect():
    encode("a.dpx", "dpx", RGB, "rgb48be")
    contents = bytearray(Path("a.dpx").read_bytes())
    struct.pack_into(">H", contents, 768, 2)
    struct.pack_into(">II", contents, 1628, 4, 2)
    Path("a.dpx").write_bytes(contents)
    assert np.array_equal(read("a.dpx"), RGB[::-1]) and image_header("a.dpx").pixel_aspect == 2


def test_linear_light_gets_a_display_curve_that_a_lamp_does_not_darken():
    light = (RGB / 255) ** 2.2 * 40
    light[5, 5], light[6, 6] = 1e6, (np.inf, np.nan, -1)
    write_exr("a.exr", dict(zip("RGB", light.transpose(2, 0, 1), strict=True)))
    shown = read("a.exr")
    assert shown[5, 5].tolist() == [255] * 3 and shown[6, 6].tolist() == [255, 0, 0]
    assert 100 < np.median(shown) < 180
    order = np.argsort(RGB[8:].ravel())
    assert np.array_equal(
        np.diff(shown[8:].ravel()[order]) > 0, np.diff(RGB[8:].ravel()[order]) > 0
    )


def test_an_exr_is_its_main_layer_in_its_display_window():
    layers = {
        f"Layer.{name}.{c}": v for name, v in (("AO", ~GREY), ("Combined", GREY)) for c in "RGB"
    }
    window = (np.array([4, -2], np.int32), np.array([43, 21], np.int32))
    display = (np.array([0, 0], np.int32), np.array([39, 23], np.int32))
    write_exr("a.exr", layers, dataWindow=window, displayWindow=display)
    expected = np.pad(GREY[2:, :36], ((0, 2), (4, 0)))
    assert np.array_equal(read_exr("a.exr")["Layer.Combined.R"], expected)
    write_exr("plain.exr", {"Y": expected})
    np.testing.assert_allclose(read("a.exr"), read("plain.exr"), atol=1)


def test_an_exr_without_its_library_names_the_extra(monkeypatch):
    write_exr("a.exr", {"Y": GREY})
    monkeypatch.setitem(sys.modules, "OpenEXR", None)
    with pytest.raises(UserError, match=r"a\.exr: this needs OpenEXR"):
        read("a.exr")


def test_a_jpeg_may_lack_its_end_marker_but_no_pixels():
    Image.fromarray(RGB).save("whole.jpg")
    contents = Path("whole.jpg").read_bytes()
    Path("a.jpg").write_bytes(contents[:-2])
    assert np.array_equal(read("a.jpg"), read("whole.jpg"))
    Path("a.jpg").write_bytes(contents[:-40])
    with pytest.raises(UserError, match="damaged"):
        read("a.jpg")


def test_orientation_in_xmp():
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    Image.fromarray(np.rot90(RGB)).save("a.webp", xmp=xmp, lossless=True)
    assert np.array_equal(read("a.webp"), RGB)


@given(st.integers(6, 10**6), st.integers(1, 255))
def test_damaged_exif_data_never_keeps_an_image_from_reading(position, flip):
    exif = Image.Exif()
    exif.update({274: 6, 271: "maker", 282: 72.0, 34665: {36867: "2020:01:01 00:00:00"}})
    data = bytearray(exif.tobytes())
    data[6 + position % (len(data) - 6)] ^= flip
    Image.fromarray(RGB).save("a.jpg", exif=bytes(data))
    assert sorted(read("a.jpg").shape) == [3, 24, 40]


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.exr", "a.dpx", "a.npy", "a.png"])
@settings(max_examples=40)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_a_damaged_file_is_read_or_refused_in_one_line(name, fraction, flip):
    writers = {
        "exr": lambda: write_exr(name, {"Y": GREY[:4]}),
        "dpx": lambda: encode(name, "dpx", RGB[:2], "gbrp10le"),
        "png": lambda: encode(name, "png", RGB[:2], "rgb48be"),
        "npy": lambda: np.save(name, STACK[:2, :2]),
        "tif": lambda: tifffile.imwrite(name, deep(STACK[:2, :2, :8]), compression="lzw"),
    }
    writers[name[-3:]]()
    data = bytearray(Path(name).read_bytes())
    data[int(fraction * len(data))] ^= flip
    Path(name).write_bytes(data if flip % 4 else data[: int(fraction * len(data))])
    try:
        pixels = read(name)
    except UserError as error:
        assert str(error).startswith(name)
    else:
        assert pixels.shape[2] == 3 and 0 <= pixels.min() <= pixels.max() <= 255


def test_a_huge_tiff_is_refused_by_its_header():
    file = io.BytesIO()
    tifffile.imwrite(file, GREY, metadata=None)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages[0].tags[tag].overwrite(60_000)
    Path("a.tif").write_bytes(file.getvalue())
    with pytest.raises(UserError, match="over the limit"):
        read("a.tif")


@pytest.mark.parametrize(
    ("names", "part", "tolerance"),
    [
        ("odd_exif.jpg odd_exif2.jpg no_eoi.jpg xmp6.jpg", "RGB", 3),  # JPEG's own loss
        ("turned_RGB.tif", "RGB", 0),
        ("turned_L.tif turned_I16.tif", "luma", 0),
        ("true12bit.tif white_is_zero16.tif", "green", 0.5),
        ("int32.tif", "stretched", 1),
    ],
)
def test_the_shared_images(shared, names, part, tolerance):
    upright = read_image(shared / "cases/images/upright.png")
    green = np.asarray(upright, np.float32)[..., 1:2]
    low, high = np.percentile(green, (0.1, 99.9))
    expected = {
        "RGB": np.asarray(upright, np.float32),
        "luma": np.asarray(upright.convert("L"), np.float32)[..., None],
        "green": green,
        "stretched": 255 * (green - low) / (high - low),
    }[part]
    for name in names.split():
        assert np.abs(read(shared / "cases/images" / name) - expected).mean() <= tolerance
