"""Subpixel Lucas-Kanade steps."""

import pytest
import torch
import torch.nn.functional as F

from runner_flow.ops import warp
from runner_flow.ops.lucas_kanade import LucasKanade


def constant_flow(u, v, size):
    return torch.tensor([u, v]).float().view(1, 2, 1, 1).expand(1, 2, *size)


@pytest.mark.parametrize("brighter", [0, 0.5])
def test_steps_find_subpixel_motion(brighter):
    torch.manual_seed(0)
    second = F.interpolate(torch.randn(1, 1, 12, 16), scale_factor=4, mode="bicubic")
    first = warp(second, constant_flow(1.2, -0.15, (48, 64)))
    flow, solver = constant_flow(0.25, 0, (12, 16)), LucasKanade(first, second + brighter)
    steps, _ = solver.steps(flow, flow / constant_flow(8, 6, (12, 16)))
    in_pixels = 4 * steps[0, :, 1:-1, 1:-1].flatten(1).median(1).values
    assert in_pixels.tolist() == pytest.approx([0.2, -0.15] * 2, abs=0.03)


def test_steps_are_zero_without_texture():
    flat, flow = torch.ones(1, 1, 8, 8), torch.rand(1, 2, 2, 2)
    steps, quality = LucasKanade(flat, 2 * flat).steps(flow, flow)
    assert steps.abs().max() < 1e-6 and quality.isfinite().all()
