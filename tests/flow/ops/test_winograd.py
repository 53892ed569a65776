"""Winograd's convolution, against torch's."""

import pytest
import torch
import torch.nn.functional as F

from runner_flow.ops import winograd


@pytest.mark.parametrize("size", [(1, 1), (4, 8), (5, 7), (70, 66), (3, 1030)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_conv3x3_matches_conv2d(size, has_bias):
    torch.manual_seed(0)
    inputs, weight = torch.randn(2, 5, *size), torch.randn(7, 5, 3, 3)
    bias = torch.randn(7) if has_bias else None
    expected = F.conv2d(inputs, weight, bias, padding=1)
    error = (winograd.conv3x3(inputs, weight, bias) - expected).abs().max()
    assert error < 2e-5 * expected.abs().max()
