"""How much memory a model needs for a frame, and how to run it if that is too much."""

import math
import weakref
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner import UserError, notice
from runner_flow.fitting.tiling import Size, count_tiles, even_tile
from runner_flow.padding import Padding

_GB = 1e9
_USUAL_BUDGET, _USUAL_SHARE_OF_A_GPU = 4 * _GB, 0.8
#: Python and its libraries, and the copies of frames and flow that surround the model.
_BYTES_AT_REST, _BYTES_PER_PIXEL_AROUND = 0.4 * _GB, 80
#: Kernels have buffers of their own, and the allocator leaves gaps.
_UNSEEN = 1.6
_PROBE = (128, 192)
_SMALLEST_TILE = 256 * 256


@dataclass(frozen=True)
class Plan:
    on_demand: bool = False
    #: None for whole frames.
    tile: Size | None = None


def make_plan(
    model: nn.Module, frames: Tensor, unscaled: Tensor, budget: float | Literal["auto"]
) -> Plan:
    """The plainest way to run `frames` in `budget` GB. It is announced, unless it is as usual."""
    size, name = frames.shape[-2:], type(model).__name__
    pixels = math.prod(size)
    limit = _usual_budget(frames.device) if budget == "auto" else budget * _GB
    weights = sum(parameter.nbytes for parameter in model.parameters())
    # Weights count twice: their file stays mapped while they are copied.
    fixed = _BYTES_AT_REST + 2 * weights + _BYTES_PER_PIXEL_AROUND * unscaled[:, 0, 0].numel()
    per_pixel = _UNSEEN * _bytes_per_pixel(model, frames)
    all_pairs = getattr(model, "all_pairs_bytes", None)
    stored = all_pairs(*size) if all_pairs else 0
    if fixed + len(frames) * (per_pixel * pixels + stored) <= limit:
        return Plan()

    within = f"To keep {size[0]}×{size[1]} frames within {limit / _GB:.3g} GB, {name}"
    if fixed + len(frames) * per_pixel * pixels <= limit:
        notice(f"{within} computes correlation on demand, which gives the same flow")
        return Plan(on_demand=True)
    least = fixed + per_pixel * min(pixels, _SMALLEST_TILE)
    if limit < least:
        raise UserError(
            f"--memory_budget: {name} needs at least {math.ceil(10 * least / _GB) / 10} GB for "
            f"frames of {unscaled.shape[-2]}×{unscaled.shape[-1]}, and has {limit / _GB:.3g}"
        )
    tile = even_tile(size, (limit - fixed) / per_pixel)
    notice(
        f"{within} runs on {count_tiles(size, tile)} overlapping tiles of {tile[0]}×{tile[1]}"
        + ", with correlation on demand" * bool(all_pairs)
    )
    return Plan(bool(all_pairs), tile)


def _usual_budget(device: torch.device) -> float:
    if device.type == "cuda":
        return _USUAL_SHARE_OF_A_GPU * torch.cuda.get_device_properties(device).total_memory
    return _USUAL_BUDGET


def _bytes_per_pixel(model: nn.Module, frames: Tensor) -> float:
    """Measured on a small corner, so that a model need not know it."""
    corner = frames[:1, ..., : _PROBE[0], : _PROBE[1]]
    corner = Padding.for_model(model, *corner.shape[-2:]).repeat_edges(corner).clone()
    with torch.no_grad(), _Tally([*model.parameters(), *model.buffers()]) as tally:
        model.forward(corner)  # not through __call__, which may be compiled
    return max(tally.peak, corner.nbytes) / math.prod(corner.shape[-2:])


class _Tally(TorchFunctionMode):
    """The most bytes that new tensors have held at one time."""

    def __init__(self, present: list[Tensor]) -> None:
        super().__init__()
        self.peak = 0
        self._alive = {id(tensor.untyped_storage()): 0 for tensor in present}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.layout == torch.strided:
            storage = result.untyped_storage()
            if id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage))
                self.peak = max(self.peak, sum(self._alive.values()))
        return result
