"""Both ways to compute `correlate`, against its definition."""

import pytest
import torch
import torch.nn.functional as F

from runner_flow.ops import correlate


def correlate_by_definition(first, second, radius, stride):
    reach, (height, width) = radius * stride, first.shape[-2:]
    padded = F.pad(second, (reach,) * 4)
    starts = range(0, 2 * reach + 1, stride)
    shifted = [padded[..., y : y + height, x : x + width] for y in starts for x in starts]
    return torch.stack([(first * other).mean(1) for other in shifted], dim=1)


@pytest.mark.parametrize(
    ("size", "radius", "stride"),
    [
        ((5, 8), 2, 1),
        ((7, 9), 2, 2),
        ((1, 1), 3, 1),
        ((4, 7), 10, 2),
        ((6, 5), 1, 3),
        ((3, 3), 0, 1),
        ((2, 129), 3, 1),
        ((2, 531), 2, 2),
    ],
)
def test_values_and_gradients_match_the_definition(size, radius, stride):
    torch.manual_seed(0)
    pair = [torch.randn(2, 3, *size, requires_grad=True) for _ in range(2)]
    ours, expected = (
        correlate(*pair, radius, stride),
        correlate_by_definition(*pair, radius, stride),
    )
    torch.testing.assert_close(ours, expected)
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(volume, pair, upstream) for volume in (ours, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("size", "radius", "stride"),
    [((1, 1), 10, 2), ((7, 9), 10, 2), ((37, 71), 10, 2), ((9, 33), 6, 1), ((25, 4), 6, 3)],
)
@torch.no_grad()
def test_cpu_inference_by_blocks_matches_the_definition(monkeypatch, size, radius, stride, layout):
    torch.manual_seed(0)
    pair = [torch.randn(2, 128, *size).contiguous(memory_format=layout) for _ in range(2)]
    monkeypatch.delattr("runner_flow.ops.correlation._correlate_by_rows")
    ours = correlate(*pair, radius, stride)
    torch.testing.assert_close(ours, correlate_by_definition(*pair, radius, stride))
