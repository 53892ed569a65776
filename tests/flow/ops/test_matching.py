import pytest
import torch
import torch.nn.functional as F

from runner_flow.ops import correlate, warp
from runner_flow.ops.lucas_kanade import Patches
from runner_flow.ops.matching import Level, Window


@pytest.mark.parametrize("size", [(1, 1), (8, 16), (11, 19)])
def test_a_window_has_the_values_and_gradients_of_correlate(size):
    torch.manual_seed(0)
    pair = torch.randn(2, 3, 5, *size, requires_grad=True)
    ours, expected = Window(3)(*pair), 5 * correlate(*pair, 3)
    torch.testing.assert_close(ours, expected)
    weight = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(v, pair, weight) for v in (ours, expected)))


@pytest.fixture
def moved_by_3_and_minus_2():
    torch.manual_seed(0)
    first = torch.randn(1, 32, 10, 14)
    return Level(torch.cat([first, first.roll((-2, 3), (2, 3))]))


def everywhere(u, v, size=(10, 14)):
    return torch.tensor([u, v]).float().view(1, 2, 1, 1).expand(1, 2, *size)


def test_the_soft_argmax_finds_what_the_flow_still_lacks(moved_by_3_and_minus_2):
    level, window = moved_by_3_and_minus_2, Window(3)
    shift = window.mean_shift(50 * window(level.here, level.seen_along(everywhere(1, -1))))
    torch.testing.assert_close(shift[..., 2:, :11], everywhere(2, -1, (8, 11)), atol=1e-3, rtol=0)


def test_the_best_match_may_be_anywhere(moved_by_3_and_minus_2):
    flow, doubt = moved_by_3_and_minus_2.best_match(torch.tensor(50.0))
    assert flow[0, :, 5, 5].tolist() == pytest.approx([3, -2], abs=1e-3)
    assert flow[0, :, 0, 13].tolist() == pytest.approx([-11, 8], abs=1e-3)  # rolled around
    assert doubt.max() < 1e-2 and moved_by_3_and_minus_2.best_match(torch.tensor(0.0))[1].min() > 1


def test_the_right_flow_scores_one_and_nothing_scores_outside(moved_by_3_and_minus_2):
    offers = torch.stack([everywhere(3, -2), everywhere(0, 0), everywhere(30, 0)], 1)
    right, wrong, outside = moved_by_3_and_minus_2.scores(offers)[0, :, 2:, :11]
    assert right.min() > 0.999 and wrong.max() < 0.7 and not outside.any()
    assert moved_by_3_and_minus_2.overshoot(everywhere(3, 0))[0, :, 0, 13].tolist() == [2.5, -0.5]


@pytest.mark.parametrize("brighter", [0, 0.5])
def test_patches_find_a_fraction_of_a_pixel(brighter):
    torch.manual_seed(0)
    second = F.interpolate(torch.randn(1, 1, 12, 16), scale_factor=4, mode="bicubic")
    first = warp(second, everywhere(1.2, -0.15, (48, 64)))
    flow, patches = everywhere(0.25, 0, (12, 16)), Patches(first, second + brighter)
    steps, _ = patches.steps(flow, flow / everywhere(8, 6, (12, 16)))
    in_pixels = 4 * steps[0, :, 1:-1, 1:-1].flatten(1).median(1).values
    assert in_pixels.tolist() == pytest.approx([0.2, -0.15] * 2, abs=0.03)


def test_patches_without_texture_stay_where_they_are():
    flat, flow = torch.ones(1, 1, 8, 8), torch.rand(1, 2, 2, 2)
    steps, worth = Patches(flat, 2 * flat).steps(flow, flow)
    assert steps.abs().max() < 1e-6 and worth.isfinite().all()
