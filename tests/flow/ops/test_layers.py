"""The replacements for flownet2-pytorch's CUDA layers."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from runner import UserError
from runner_flow.ops import ChannelNorm, Correlation, Resample2d


def correlate_by_definition(first, second, pad, kernel, max_shift, stride1, stride2):
    """Compute equation 1 of the FlowNet paper, with a mean in place of the sum."""
    first, second = (F.pad(features, [pad] * 4) for features in (first, second))
    rows, columns = (
        math.ceil((n - 2 * max_shift - kernel + 1) / stride1) for n in first.shape[-2:]
    )
    shifts = [stride2 * n for n in range(-(max_shift // stride2), max_shift // stride2 + 1)]
    volume = torch.empty(len(first), len(shifts) ** 2, rows, columns)
    for row, column in itertools.product(range(rows), range(columns)):
        y, x = max_shift + row * stride1, max_shift + column * stride1
        patch = first[..., y : y + kernel, x : x + kernel]
        for channel, (dy, dx) in enumerate(itertools.product(shifts, shifts)):
            other = second[..., y + dy : y + dy + kernel, x + dx : x + dx + kernel]
            volume[:, channel, row, column] = (patch * other).mean((1, 2, 3))
    return volume


@pytest.mark.parametrize(
    "arguments",
    [(4, 1, 4, 1, 2), (2, 1, 2, 1, 1), (0, 1, 2, 1, 1), (4, 3, 3, 2, 2), (3, 1, 1, 3, 1)],
)
def test_correlation(arguments):
    first, second = torch.randn(2, 2, 3, 7, 10, generator=torch.Generator().manual_seed(0))
    expected = correlate_by_definition(first, second, *arguments)
    torch.testing.assert_close(Correlation(*arguments, 1)(first, second), expected)


@pytest.mark.parametrize(("bilinear", "row"), [(True, [5, 15, 25, 30]), (False, [10, 20, 30, 30])])
def test_resample2d(bilinear, row):
    image = torch.tensor([0.0, 10, 20, 30]).expand(1, 1, 2, 4)
    flow = torch.tensor([0.5, 0]).view(1, 2, 1, 1).expand(1, 2, 2, 4)
    assert Resample2d(bilinear=bilinear)(image, flow)[0, 0, 0].tolist() == pytest.approx(row)


def test_channel_norm():
    assert ChannelNorm()(torch.tensor([3.0, 4]).view(1, 2, 1, 1)).tolist() == [[[[5]]]]


@pytest.mark.parametrize(
    "make", [lambda: Correlation(kernel_size=2), lambda: Resample2d(3), lambda: ChannelNorm(1)]
)
def test_unsupported_settings_are_refused(make):
    with pytest.raises(UserError):
        make()
