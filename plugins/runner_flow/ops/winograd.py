"""Winograd's F(4×4, 3×3) convolution, which needs a quarter of the multiplications."""

import platform
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

#: The interpolation points. Infinity is the sixth.
_POINTS = (0, 1, -1, 2, -0.5)
#: Each 4×4 output tile is computed from a 6×6 input patch.
_TILE, _PATCH = 4, 6
_TILES_PER_CHUNK = 256
#: Below these limits the transforms, which are memory-bound, cost more than they save.
_MIN_TILES, _MIN_CHANNELS = 100, 50


def is_faster(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether `conv3x3` beats `F.conv2d` for these shapes on this CPU."""
    out_channels, in_channels = weight.shape[:2]
    is_wide = out_channels * in_channels >= _MIN_CHANNELS * (out_channels + in_channels)
    is_large = inputs.shape[2] * inputs.shape[3] >= _MIN_TILES * _TILE**2
    return is_wide and is_large and _has_fast_matmul()


@cache
def _has_fast_matmul() -> bool:
    """Return whether this CPU's matrix products are fast enough for Winograd convolution.

    They must use MKL, with as wide vector instructions as convolutions. Convolutions use AVX-512 on
    any CPU that has it, but MKL only on Intel's. This is a fixed rule and not a benchmark, so that
    a resumed job gives the same numbers.
    """
    if not torch.backends.mkl.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return True
    cpuinfo = Path("/proc/cpuinfo")
    return "GenuineIntel" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())


def conv3x3(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.conv2d(inputs, weight, bias, padding=1)` in fp32 on a CPU, without gradients."""
    input_transform, kernel_transform, output_transform = _transforms()
    batch, in_channels, height, width = inputs.shape
    out_channels = len(weight)
    pad_bottom, pad_right = -height % _TILE, -width % _TILE
    rows, columns = (height + pad_bottom) // _TILE, (width + pad_right) // _TILE
    padding = (0, 0, 1, 1 + pad_right, 1, 1 + pad_bottom)
    padded = F.pad(inputs.permute(0, 2, 3, 1), padding).contiguous()
    patches = padded.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE).permute(0, 4, 5, 1, 2, 3)
    kernels = (kernel_transform @ weight.reshape(-1, 9).T).view(-1, out_channels, in_channels).mT
    result = inputs.new_empty(batch, rows, _TILE, columns, _TILE, out_channels)
    rows_per_chunk = max(_TILES_PER_CHUNK // columns, 1)
    for sample in range(batch):
        for top in range(0, rows, rows_per_chunk):
            chunk = slice(top, top + rows_per_chunk)
            values = input_transform @ patches[sample, :, :, chunk].reshape(_PATCH**2, -1)
            products = values.view(_PATCH**2, -1, in_channels) @ kernels
            tiles = output_transform @ products.flatten(1)
            tiles = tiles.view(_TILE, _TILE, -1, columns, out_channels).permute(2, 0, 3, 1, 4)
            torch.add(tiles, 0 if bias is None else bias, out=result[sample, chunk])
    result = result.view(batch, rows * _TILE, columns * _TILE, out_channels)
    return result[:, :height, :width].permute(0, 3, 1, 2)


@cache
def _transforms() -> list[Tensor]:
    """Return the 2-D transform matrices for the input, the kernel and the output."""

    def vandermonde(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    # Cross-correlation is the transpose of polynomial multiplication, hence the transposes.
    in_1d = np.linalg.inv(vandermonde(_PATCH)).T, vandermonde(3), vandermonde(_TILE).T
    return [torch.from_numpy(np.kron(matrix, matrix)).float().contiguous() for matrix in in_1d]
