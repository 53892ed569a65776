import numpy as np
import pytest

from runner_flow.viz import colours
from runner_flow.viz.colours import colour_flow


@pytest.mark.parametrize(
    ("vector", "colour"),
    [
        ((0, 0), (255, 255, 255)),
        ((1, 0), (255, 0, 0)),
        ((1, -0.0), (255, 0, 0)),
        ((0, 1), (255, 229, 0)),
        ((-1, 0), (0, 209, 255)),
        ((0, -1), (88, 0, 255)),
        ((0.5, 0), (255, 127, 127)),
        ((2, 0), (191, 0, 0)),
        ((np.nan, 0), (0, 0, 0)),
    ],
)
def test_the_middlebury_wheel(vector, colour):
    flow = np.array(vector, np.float32).reshape(2, 1, 1)
    np.testing.assert_allclose(colour_flow(flow, radius=1)[0, 0].astype(int), colour, atol=1)


def test_the_longest_known_vector_gets_full_colour():
    for seed in range(50):
        flow = np.random.default_rng(seed).normal(0, 9, (2, 4, 4)).astype(np.float32)
        flow[:, 0, 0] = np.nan
        image = colour_flow(flow).reshape(-1, 3)[1:]
        assert image.max(axis=1).min() >= 254 and image.min() == 0


def test_the_table_is_within_one_level_of_the_formula():
    u, v = flow = np.random.default_rng(0).normal(0, 5, (2, 300, 300)).astype(np.float32)
    position = (np.arctan2(-v, -u) / np.pi + 1) / 2 * 54
    hue = np.stack([np.interp(position, range(55), channel) for channel in colours._WHEEL], 2)
    length = np.hypot(u, v)[..., None] / 8
    exact = np.floor(255 * np.where(length > 1, 0.75 * hue, 1 - length * (1 - hue)))
    assert np.abs(colour_flow(flow, 8) - exact).max() <= 1
