import torch
import torch.nn.functional as F
from torch import Tensor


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
    bands = []
    for top in range(0, window * stride, stride):
        # Every column against every column of the shifted row: far more products than are
        # needed, yet as one matrix product much faster than a multiplication for each shift.
        products = rows @ padded[top : top + height].transpose(-1, -2)
        # Column x needs entries x to x + window - 1, a band along the diagonal.
        band = products.flatten(-2).unfold(-1, window, products.shape[-1] + 1)
        bands.append(band.contiguous())  # which frees the rest of the products
    stacked = torch.stack(bands)  # dy, y, batch, phase, column, dx
    volume = stacked.permute(2, 0, 5, 1, 4, 3).reshape(batch, window**2, height, -1)
    return volume[..., :width].to(first.dtype)


def _rows_by_phase(features: Tensor, stride: int) -> Tensor:
    """H×B×stride×columns×C. Columns only ever meet those a multiple of `stride` away."""
    features = F.pad(features, (0, -features.shape[-1] % stride))
    return features.unflatten(-1, (-1, stride)).permute(2, 0, 4, 3, 1).contiguous()
