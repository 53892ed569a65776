"""3×3 convolution by Winograd's F(4×4, 3×3), which takes a quarter of the multiplications."""

import platform
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

#: Polynomials are multiplied by their values at these, and at infinity.
_POINTS = (0, 1, -1, 2, -0.5)
_TILE, _PATCH = 4, 6
_TILES_AT_ONCE = 256
#: Below these the transforms, which are bound by memory, cost more than is saved.
_FEWEST_TILES, _LEAST_WIDTH = 100, 50


def pays(inputs: Tensor, weight: Tensor) -> bool:
    outputs, channels = weight.shape[:2]
    is_wide = outputs * channels >= _LEAST_WIDTH * (outputs + channels)
    is_large = inputs.shape[2] * inputs.shape[3] >= _FEWEST_TILES * _TILE**2
    return is_wide and is_large and _products_keep_up()


@cache
def _products_keep_up() -> bool:
    """Convolutions use AVX-512 on any CPU that has it, and MKL's matrix products only on Intel's.

    It is not timed, since a job that goes on has to round as it did before.
    """
    if not torch.backends.mkl.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return True
    info = Path("/proc/cpuinfo")
    return "GenuineIntel" in (info.read_text() if info.exists() else platform.processor())


def winograd(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(inputs, weight, bias, padding=1)` in fp32 on a CPU, without gradients."""
    from_patches, from_kernels, to_tiles = _transforms()
    (batch, channels, height, width), outputs = inputs.shape, len(weight)
    rows, columns = -(-height // _TILE), -(-width // _TILE)
    margins = (0, 0, 1, 1 + -width % _TILE, 1, 1 + -height % _TILE)
    padded = F.pad(inputs.permute(0, 2, 3, 1), margins).contiguous()
    patches = padded.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE).permute(0, 4, 5, 1, 2, 3)
    kernels = (from_kernels @ weight.reshape(-1, 9).T).view(-1, outputs, channels).mT
    result = inputs.new_empty(batch, rows, _TILE, columns, _TILE, outputs)
    band = max(_TILES_AT_ONCE // columns, 1)
    for sample in range(batch):
        for top in range(0, rows, band):
            values = from_patches @ patches[sample, :, :, top : top + band].reshape(_PATCH**2, -1)
            products = values.view(_PATCH**2, -1, channels) @ kernels
            tiles = (to_tiles @ products.flatten(1)).view(_TILE, _TILE, -1, columns, outputs)
            place, tiles = result[sample, top : top + band], tiles.permute(2, 0, 3, 1, 4)
            torch.add(tiles, 0 if bias is None else bias, out=place)
    whole = result.view(batch, rows * _TILE, columns * _TILE, outputs)
    return whole[:, :height, :width].permute(0, 3, 1, 2)


@cache
def _transforms() -> list[Tensor]:
    """Correlation is the transpose of a product of polynomials, hence the transposes."""

    def values_of(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    along_a_line = np.linalg.inv(values_of(_PATCH)).T, values_of(3), values_of(_TILE).T
    return [torch.from_numpy(np.kron(each, each)).float().contiguous() for each in along_a_line]
