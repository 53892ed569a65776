from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runner import read_image


@pytest.mark.parametrize(
    ("mode", "name", "expected"),
    [
        ("L", "a.jpg", (76, 76, 76)),
        ("CMYK", "a.jpg", (255, 0, 0)),
        ("CMYK", "a.tif", (255, 0, 0)),
        ("P", "a.gif", (255, 0, 0)),
        ("RGBA", "a.png", (255, 0, 0)),
        ("LA", "a.png", (76, 76, 76)),
    ],
)
def test_every_colour_mode_is_read_as_rgb(mode, name, expected):
    Image.new("RGB", (8, 8), "red").convert(mode).save(name)
    assert read_image(Path(name)).getpixel((4, 4)) == pytest.approx(expected, abs=2)


def test_16_bit_grey_is_scaled_and_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.full((4, 8), 257 * 90, np.uint16)).save("a.png", exif=exif)
    image = read_image(Path("a.png"))
    assert (image.size, image.getpixel((0, 0))) == ((4, 8), (90, 90, 90))
