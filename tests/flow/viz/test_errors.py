"""The error map, and the page of a failed pair."""

import numpy as np
import torch

from runner import Batch
from runner_flow.viz.errors import colour_epe, failure_page, truth_and_error

BLUE, RED = [0x31, 0x36, 0x95], [0xA5, 0x00, 0x26]


def test_errors_have_one_scale_and_nan_is_the_worst():
    assert colour_epe(np.array([0, 0.18, 48, np.inf, np.nan])).tolist() == [BLUE] * 2 + [RED] * 3


def test_a_lone_known_pixel_grows_but_not_around_the_edge():
    truth = np.full((2, 5, 6), np.nan, np.float32)
    truth[:, 0, 0] = 100
    _, error = truth_and_error(np.zeros_like(truth), truth, np.full((5, 6, 3), 100, np.uint8), 1)
    assert (error[:2, :2] == RED).all() and (error[2:] == 30).all() and (error[:, 2:] == 30).all()


def test_only_pixels_with_truth_count_as_occluded():
    def pink_area(valid):
        extras = {"valid": valid[None], "occluded": torch.ones(1, 40, 40, dtype=torch.bool)}
        batch = Batch(torch.zeros(1, 3, 2, 40, 40), torch.zeros(1, 2, 40, 40), extras, [0])
        return (failure_page(batch.target, batch, "") == (178, 0, 112)).all(2).sum()

    lower_half = torch.arange(40)[:, None].expand(40, 40) > 20
    assert 0.45 < pink_area(lower_half) / pink_area(torch.ones_like(lower_half)) < 0.55
