import numpy as np
import pytest
from PIL import Image

from runner import write_image


@pytest.mark.parametrize("seed", range(20))
def test_pillow_reads_back_every_pixel(seed):
    random = np.random.default_rng(seed)
    image = random.integers(0, 256, (3, *random.integers(1, 40, 2)), np.uint8).transpose(1, 2, 0)
    write_image("image.png", image)
    with Image.open("image.png") as written:
        written.verify()  # the chunks' checksums
    with Image.open("image.png") as written:
        assert np.array_equal(written, image)
