"""How much memory a model needs for a frame, and how to run it if that is too much."""

import copy
import math
import weakref
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner import UserError, notice, signature_of
from runner_flow.inference.tiling import Size, count_tiles, even_tile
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
    model: nn.Module,
    pairs: int,
    size: Size,
    unscaled: Size,
    budget: float | Literal["auto"],
    device: torch.device,
) -> Plan:
    """The plainest way to run a batch in `budget` GB. It is announced, unless it is as usual."""
    name, pixels = type(model).__name__, math.prod(size)
    limit = _usual_budget(device) if budget == "auto" else budget * _GB
    weights = sum(parameter.nbytes for parameter in model.parameters())
    # Weights count twice: their file stays mapped while they are copied.
    fixed = _BYTES_AT_REST + 2 * weights + _BYTES_PER_PIXEL_AROUND * pairs * math.prod(unscaled)
    per_pixel = _UNSEEN * _bytes_per_pixel(model, device)
    stored = getattr(model, "all_pairs_bytes", lambda height, width: 0)
    if fixed + pairs * (per_pixel * pixels + stored(*size)) <= limit:
        return Plan()

    within = f"To keep {size[0]}×{size[1]} frames within {limit / _GB:.3g} GB, {name}"
    on_demand = "on_demand" in signature_of(model.forward).parameters
    if on_demand and fixed + pairs * per_pixel * pixels <= limit:
        notice(f"{within} computes correlation on demand, which gives the same flow")
        return Plan(on_demand=True)

    def needed(area: float) -> float:
        side = math.isqrt(int(area))
        return fixed + per_pixel * area + (0 if on_demand else stored(side, side))

    smallest = min(pixels, _SMALLEST_TILE)
    if needed(smallest) > limit:
        raise UserError(
            f"--memory_budget: {name} needs at least {math.ceil(10 * needed(smallest) / _GB) / 10} "
            f"GB for frames of {unscaled[0]}×{unscaled[1]}, and has {limit / _GB:.3g}"
        )
    tile = even_tile(size, bisect_right(range(pixels + 1), limit, key=needed) - 1)
    notice(
        f"{within} runs on {count_tiles(size, tile)} overlapping tiles of {tile[0]}×{tile[1]}"
        + ", with correlation on demand" * on_demand
    )
    return Plan(on_demand, tile)


def _usual_budget(device: torch.device) -> float:
    if device.type != "cuda":
        return _USUAL_BUDGET
    # Not of what is free, which varies: a job that goes on has to come to the same tiles.
    return _USUAL_SHARE_OF_A_GPU * torch.cuda.get_device_properties(device).total_memory


def _bytes_per_pixel(model: nn.Module, device: torch.device) -> float:
    """Measured on small frames, so that a model need not know it."""
    # By modules, since DataParallel's copies list no parameters.
    held = [getattr(module, "weight", None) for module in model.modules()]
    is_half = any(
        getattr(each, "dtype", None) == torch.float16 for each in (*held, *model.parameters())
    )
    dtype = torch.float16 if is_half else torch.float32
    if is_half and device.type == "cpu":  # where it is run in fp32
        model, dtype = copy.deepcopy(model).float(), torch.float32
    frames = torch.zeros(1, 3, 2, *_PROBE, dtype=dtype, device=device)
    frames = Padding.for_model(model, *_PROBE).repeat_edges(frames)
    with torch.no_grad(), _Tally([*model.parameters(), *model.buffers()]) as tally:
        model.forward(frames)  # not through __call__, which may be compiled
    return max(tally.peak, frames.nbytes) / math.prod(frames.shape[-2:])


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
