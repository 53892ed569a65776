import pytest
import torch

from runner_flow.ops.patch_errors import PatchErrors
from runner_flow.ops.propagation import borrow_flow, dominant_motion

ROWS, COLUMNS = torch.meshgrid(torch.arange(30.0), torch.arange(40.0), indexing="ij")
CAMERA = torch.stack([3 + 0.01 * COLUMNS - 0.02 * ROWS, -2 + 0.02 * COLUMNS])[None]


@pytest.mark.parametrize("step", [1, 2])
def test_the_dominant_motion_ignores_an_object_and_scattered_guesses(step):
    torch.manual_seed(0)
    flow = CAMERA.where(torch.rand(30, 40) < 0.6, 20 * torch.randn(1, 2, 30, 40))
    flow[..., :8, :10] = -9
    fitted = dominant_motion(flow, torch.ones(1, 1, 30, 40), tolerance=0.125, step=step)
    torch.testing.assert_close(fitted, CAMERA, atol=0.02, rtol=0)


def test_a_sure_minority_outweighs_a_doubtful_majority():
    is_sure = (ROWS % 4 == 0)[None, None]
    fitted = dominant_motion(CAMERA.where(is_sure, 50), is_sure + 0.01, tolerance=0.125)
    torch.testing.assert_close(fitted, CAMERA, atol=0.02, rtol=0)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (3, 2)])
def test_too_few_vectors_for_a_slope_give_their_own_motion(size):
    flow = torch.full((2, 2, *size), 7.0)
    torch.testing.assert_close(dominant_motion(flow, torch.zeros(2, 1, *size), 0.125), flow)


def test_a_doubtful_position_borrows_from_sure_ones_that_look_like_it():
    is_left = (COLUMNS < 20)[None, None]
    truth = torch.where(is_left, 5.0, -3).expand(1, 2, 30, 40)
    is_sure = ((COLUMNS - 22).abs() > 6)[None, None]
    borrowed = borrow_flow(truth * is_sure, is_sure.float(), 9.0 * is_left, torch.tensor(3.0))
    torch.testing.assert_close(borrowed, truth, atol=1e-3, rtol=0)


def test_patch_errors_are_lowest_at_the_true_motion_and_ignore_brightness():
    torch.manual_seed(0)
    first = torch.randn(1, 1, 16, 32)
    patches = PatchErrors(first, first.roll(4, -1) + 0.5)
    one_patch_right = torch.tensor([2 / 8, 0]).view(1, 2, 1, 1).expand(1, 2, 4, 8)
    error, brightness = (each[..., :-1] for each in patches.after(one_patch_right))
    assert error.exp().max() < 2e-4 and brightness.sub(0.5).abs().max() < 1e-4
    torch.testing.assert_close(patches.at_rest(), patches.after(0 * one_patch_right))
    assert patches.at_rest()[0].exp().min() > 0.3
