import torch
import torch.nn.functional as F
from torch import Tensor

#: Columns in one matrix product, whose memory grows with their square.
_STRIP = 128


def correlate(first: Tensor, second: Tensor, radius: int, stride: int = 1) -> Tensor:
    """The mean over channels of first(y, x) · second(y + dy, x + dx), zero outside the image.

    Args:
        first: B×C×H×W features.
        second: Features of the same shape.
        radius: dy and dx each take 2·radius + 1 values, centred on 0.
        stride: The distance between neighbouring values.

    Returns:
        B×(2·radius + 1)²×H×W, with dy as the slower index.
    """
    batch, channels, height, width = first.shape
    window = 2 * radius + 1
    rows = _rows_by_phase(first.float() / channels, stride)
    padded = F.pad(
        _rows_by_phase(second.float(), stride),
        (0, 0, radius, radius, 0, 0, 0, 0, radius * stride, radius * stride),
    )
    shifted = [padded[top : top + height] for top in range(0, window * stride, stride)]
    stacked = torch.stack([_band(rows, others, window) for others in shifted])
    # From dy, y, batch, phase, column, dx.
    volume = stacked.permute(2, 0, 5, 1, 4, 3).reshape(batch, window**2, height, -1)
    return volume[..., :width].to(first.dtype)


def _band(rows: Tensor, others: Tensor, window: int) -> Tensor:
    """The products of column x with the other row's columns x to x + window - 1."""
    strips = []
    for left in range(0, rows.shape[-2], _STRIP):
        # Every column against every column: far more products than are needed, yet as one
        # matrix product much faster than a multiplication for each shift.
        partners = others[..., left : left + _STRIP + window - 1, :]
        products = rows[..., left : left + _STRIP, :] @ partners.transpose(-1, -2)
        diagonal = products.flatten(-2).unfold(-1, window, products.shape[-1] + 1)
        strips.append(diagonal.contiguous())  # which frees the rest of the products
    return torch.cat(strips, -2) if len(strips) > 1 else strips[0]


def _rows_by_phase(features: Tensor, stride: int) -> Tensor:
    """H×B×stride×columns×C. Columns only ever meet those a multiple of `stride` away."""
    features = F.pad(features, (0, -features.shape[-1] % stride))
    return features.unflatten(-1, (-1, stride)).permute(2, 0, 4, 3, 1).contiguous()
