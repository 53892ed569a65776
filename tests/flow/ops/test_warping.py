"""Backward warping and vector lengths."""

import pytest
import torch

from runner_flow.ops import length, warp


def test_warp_interpolates_and_clamps():
    image = torch.tensor([[0.0, 10, 20], [30, 40, 50]])[None, None]
    flow = torch.tensor([0.5, 1.0]).view(1, 2, 1, 1).expand(1, 2, 2, 3)
    torch.testing.assert_close(warp(image, flow)[0, 0], torch.tensor([[35.0, 45, 50]] * 2))


def test_warp_keeps_exact_coordinates_in_half_precision():
    stripes = (torch.arange(2000) % 2).half().view(1, 1, 1, -1)
    flow = torch.tensor([0.25, 0]).half().view(1, 2, 1, 1).expand(1, 2, 1, 2000)
    assert warp(stripes, flow)[0, 0, 0, 1500].item() == pytest.approx(0.25, abs=1e-3)


def test_warp_survives_nan_flow():
    image = torch.ones(1, 3, 32, 32, requires_grad=True)
    warp(image, torch.full((1, 2, 32, 32), torch.nan)).sum().backward()
    assert image.grad.isfinite().all()


def test_length_has_a_zero_gradient_at_zero():
    vectors = torch.tensor([[3.0, 4], [0, 0]]).view(2, 2, 1, 1).requires_grad_()
    lengths = length(vectors)
    lengths.sum().backward()
    assert lengths.flatten().tolist() == [5, 0]
    assert vectors.grad.flatten().tolist() == pytest.approx([0.6, 0.8, 0, 0])
