import pytest
import torch
import torch.nn.functional as F

from runner_flow.ops import correlate, length, warp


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
def test_correlation_and_its_gradients(size, radius, stride):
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


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("size", "radius", "stride"),
    [((1, 1), 10, 2), ((7, 9), 10, 2), ((37, 71), 10, 2), ((9, 33), 6, 1), ((25, 4), 6, 3)],
)
@torch.no_grad()
def test_correlation_in_blocks(monkeypatch, size, radius, stride, layout):
    torch.manual_seed(0)
    pair = [torch.randn(2, 128, *size).contiguous(memory_format=layout) for _ in range(2)]
    monkeypatch.delattr("runner_flow.ops.correlation._band")  # the way for training
    ours = correlate(*pair, radius, stride)
    torch.testing.assert_close(ours, correlate_by_definition(*pair, radius, stride))
