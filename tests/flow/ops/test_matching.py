"""Local and global feature matching."""

import pytest
import torch

from runner_flow.ops import correlate
from runner_flow.ops.matching import FeaturePair, LocalCorrelation


@pytest.mark.parametrize("size", [(1, 1), (8, 16), (11, 19)])
def test_local_correlation_has_the_values_and_gradients_of_correlate(size):
    torch.manual_seed(0)
    pair = torch.randn(2, 3, 5, *size, requires_grad=True)
    ours, expected = LocalCorrelation(3)(*pair), 5 * correlate(*pair, 3)
    torch.testing.assert_close(ours, expected)
    weight = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(v, pair, weight) for v in (ours, expected)))


@pytest.fixture
def shifted_pair():
    """Make random features whose true flow is (3, -2)."""
    torch.manual_seed(0)
    first = torch.randn(1, 32, 10, 14)
    return FeaturePair(torch.cat([first, first.roll((-2, 3), (2, 3))]))


def constant_flow(u, v, size=(10, 14)):
    return torch.tensor([u, v]).float().view(1, 2, 1, 1).expand(1, 2, *size)


def test_soft_argmax_finds_the_residual_flow(shifted_pair):
    pair, correlation = shifted_pair, LocalCorrelation(3)
    shift = correlation.soft_argmax(
        50 * correlation(pair.first, pair.warp_second(constant_flow(1, -1)))
    )
    torch.testing.assert_close(
        shift[..., 2:, :11], constant_flow(2, -1, (8, 11)), atol=1e-3, rtol=0
    )


def test_global_match_searches_the_whole_frame(shifted_pair):
    flow, variance = shifted_pair.global_match(torch.tensor(50.0))
    assert flow[0, :, 5, 5].tolist() == pytest.approx([3, -2], abs=1e-3)
    assert flow[0, :, 0, 13].tolist() == pytest.approx([-11, 8], abs=1e-3)  # wrapped around
    assert variance.max() < 1e-2 and shifted_pair.global_match(torch.tensor(0.0))[1].min() > 1


def test_similarity_is_one_for_the_true_flow_and_zero_outside(shifted_pair):
    flows = torch.stack([constant_flow(3, -2), constant_flow(0, 0), constant_flow(30, 0)], 1)
    right, wrong, outside = shifted_pair.similarities(flows)[0, :, 2:, :11]
    assert right.min() > 0.999 and wrong.max() < 0.7 and not outside.any()
    assert shifted_pair.overshoot(constant_flow(3, 0))[0, :, 0, 13].tolist() == [2.5, -0.5]
