"""Estimate a model's memory use, and plan how to stay within `--memory_budget`."""

import copy
import math
import weakref
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner import UserError, hooks_of, notice, signature_of
from runner_flow.earlier_frames import earlier_frames_of
from runner_flow.hooks import FlowModelHooks
from runner_flow.inference.tiling import Size, choose_tile_size, count_tiles
from runner_flow.model_call import frame_arguments
from runner_flow.padding import Padding

_GB = 1e9
_AUTO_CPU_BUDGET, _AUTO_GPU_FRACTION = 4 * _GB, 0.8
#: Memory outside the model: Python and its libraries, and the copies of each frame and its flow.
_BASE_BYTES, _IO_BYTES_PER_PIXEL = 0.4 * _GB, 40
#: A margin for unmeasured memory: kernels have their own buffers, and the allocator leaves gaps.
_SAFETY_FACTOR = 1.6
_PROBE_SIZES = ((128, 192), (256, 384), (512, 768))
_MIN_TILE_PIXELS = 256 * 256


@dataclass(frozen=True)
class Plan:
    """How to run a model: whether it computes correlation on demand, and on which tile size."""

    on_demand: bool = False
    #: None means whole frames.
    tile: Size | None = None


def make_plan(
    model: nn.Module,
    batch_size: int,
    size: Size,
    unscaled: Size,
    budget: float | Literal["auto"],
    device: torch.device,
) -> Plan:
    """Choose the simplest way to run a batch within `budget` GB, and announce any fallback.

    It tries whole frames, then on-demand correlation, then tiles. `size` is what the model sees,
    and `unscaled` is the size before `--inference_scale`.
    """
    name, pixels = type(model).__name__, math.prod(size)
    limit = _limit(budget, device)
    fixed = _bytes_outside_model(model, batch_size, unscaled)
    per_pixel = _SAFETY_FACTOR * _bytes_per_pixel(model, device)
    volume_bytes = hooks_of(model, FlowModelHooks).all_pairs_bytes
    if fixed + batch_size * (per_pixel * pixels + volume_bytes(*size)) <= limit:
        return Plan()

    prefix = f"To keep {size[0]}×{size[1]} frames within {limit / _GB:.3g} GB, {name}"
    on_demand = "on_demand" in signature_of(model.forward).parameters
    if on_demand and fixed + batch_size * per_pixel * pixels <= limit:
        notice(f"{prefix} computes correlation on demand, which gives the same flow")
        return Plan(on_demand=True)

    def needed(area: float) -> float:
        side = math.isqrt(int(area))
        return fixed + per_pixel * area + (0 if on_demand else volume_bytes(side, side))

    smallest = min(pixels, _MIN_TILE_PIXELS)
    if needed(smallest) > limit:
        raise UserError(
            f"--memory_budget: {name} needs at least {math.ceil(10 * needed(smallest) / _GB) / 10} "
            f"GB for frames of {unscaled[0]}×{unscaled[1]}, and has {limit / _GB:.3g}"
        )
    tile = choose_tile_size(size, bisect_right(range(pixels + 1), limit, key=needed) - 1)
    message = f"{prefix} runs on {count_tiles(size, tile)} overlapping tiles of {tile[0]}×{tile[1]}"
    if on_demand:
        message += ", with correlation on demand"
    notice(message)
    return Plan(on_demand, tile)


def max_batch_size(
    model: nn.Module,
    size: Size,
    unscaled: Size,
    budget: float | Literal["auto"],
    device: torch.device,
) -> int:
    """Return the largest batch that needs no fallback, or else 1. See `make_plan`."""
    base = _bytes_outside_model(model, 0, unscaled)
    per_pair = _bytes_outside_model(model, 1, unscaled) - base
    per_pair += _SAFETY_FACTOR * _bytes_per_pixel(model, device) * math.prod(size)
    per_pair += hooks_of(model, FlowModelHooks).all_pairs_bytes(*size)
    return max(int((_limit(budget, device) - base) / per_pair), 1)


def _bytes_outside_model(model: nn.Module, batch_size: int, size: Size) -> float:
    """Estimate the memory for all but the model's activations."""
    weights = sum(parameter.nbytes for parameter in model.parameters())
    frame_pixels = batch_size * (2 + earlier_frames_of(model)) * math.prod(size)
    # Weights count twice: their file stays mapped while they are copied.
    return _BASE_BYTES + 2 * weights + _IO_BYTES_PER_PIXEL * frame_pixels


def _limit(budget: float | Literal["auto"], device: torch.device) -> float:
    if budget != "auto":
        return budget * _GB
    if device.type != "cuda":
        return _AUTO_CPU_BUDGET
    # Use total memory, because free memory varies and a resumed job must choose the same tiles.
    return _AUTO_GPU_FRACTION * torch.cuda.get_device_properties(device).total_memory


def _bytes_per_pixel(model: nn.Module, device: torch.device) -> float:
    """Measure a model's peak memory in bytes per input pixel, by running it on small frames."""
    for size in _PROBE_SIZES[:-1]:
        with suppress(RuntimeError, ValueError):  # It may have a smallest size that it omits.
            return _measure(model, size, device)
    return _measure(model, _PROBE_SIZES[-1], device)


def _measure(model: nn.Module, size: Size, device: torch.device) -> float:
    # Look at the modules too, since DataParallel's replicas list no parameters.
    weights = [getattr(module, "weight", None) for module in model.modules()]
    is_half = any(
        getattr(each, "dtype", None) == torch.float16 for each in (*weights, *model.parameters())
    )
    dtype = torch.float16 if is_half else torch.float32
    if is_half and device.type == "cpu":  # a CPU runs it in fp32
        model, dtype = copy.deepcopy(model).float(), torch.float32
    frames = torch.zeros(1, 3, 2 + earlier_frames_of(model), *size, dtype=dtype, device=device)
    frames = Padding.for_model(model, *size).repeat_edges(frames)
    with torch.no_grad(), _PeakMemoryTracker([*model.parameters(), *model.buffers()]) as tracker:
        model.forward(*frame_arguments(model, frames))  # Avoid __call__, which may be compiled.
    return max(tracker.peak, frames.nbytes) / math.prod(frames.shape[-2:])


class _PeakMemoryTracker(TorchFunctionMode):
    """Records the peak number of bytes held by the tensors that are created inside the context."""

    def __init__(self, existing: list[Tensor]) -> None:
        super().__init__()
        self.peak = 0
        self._alive = {id(tensor.untyped_storage()): 0 for tensor in existing}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.layout == torch.strided:
            storage = result.untyped_storage()
            if id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage))
                self.peak = max(self.peak, sum(self._alive.values()))
        return result
