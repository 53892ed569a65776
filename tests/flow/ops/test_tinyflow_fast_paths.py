"""TinyFlow's operations give the same in CPU inference as on their plain paths."""

import pytest
import torch

from runner_flow.models.tinyflow_full import convex_upsample
from runner_flow.ops.matching import FeaturePair, LocalCorrelation


def assert_both_paths_agree(compute):
    plain = compute()
    with torch.no_grad():
        torch.testing.assert_close(compute(), plain, rtol=0, atol=2e-5)


@pytest.mark.parametrize("seed", range(8))
def test_sampling_inside_and_outside_the_map(seed):
    torch.manual_seed(seed)
    size = torch.randint(1, 9, (2,)).tolist()
    features, flows = torch.randn(4, 5, *size), 4 * torch.randn(2, 3, 2, *size)
    flows[0, :, :, 0, 0] = torch.tensor([[torch.nan, 0], [torch.inf, 0], [0, -1e30]])
    assert_both_paths_agree(lambda: FeaturePair(features).similarities(flows))
    assert_both_paths_agree(lambda: FeaturePair(features).warp_second(flows[:, 0].round()))


def test_correlation_in_chunks():
    first, second = torch.randn(2, 2, 4, 27, 170)
    assert_both_paths_agree(lambda: LocalCorrelation(3)(first, second))


def test_convex_upsampling():
    flow, mask = torch.randn(2, 2, 3, 5), 3 * torch.randn(2, 144, 3, 5)
    assert_both_paths_agree(lambda: convex_upsample(flow, mask))
