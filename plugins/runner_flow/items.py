"""A flow dataset's item, and reading it in any of its forms as frames, flow and mask."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner import UserError

_NOT_FLOW = "data that is not flow needs --task generic"


class CleanView(NamedTuple):
    """A pair's frames before augmentation.

    Args:
        frames: 3×T×H×W.
        transforms: 2×3×3. For frame 1 and frame 2, the affine map from the augmented frame's pixels
            to this one's.
    """

    frames: Tensor
    transforms: Tensor


class Item(tuple[Tensor, Tensor | None]):
    """A (frames, flow) tuple that also carries named extra tensors of the same height and width."""

    extras: Mapping[str, Tensor] = {}
    clean: CleanView | None = None


def read_item(item: Any, earlier_frames: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return an item's 3×T×H×W frames, and its flow and mask if it has them. Check their shapes."""
    frames, flow, valid = _unpack(item)
    allowed = [(3, 2 + count) for count in range(earlier_frames + 1)]
    if frames is None or frames.ndim != 4 or frames.shape[:2] not in allowed:
        shape = None if frames is None else tuple(frames.shape)
        advice = _NOT_FLOW
        if shape and len(shape) == 4 and shape[0] == 3 < shape[2] and shape[1] > 2:
            advice = "add frames before the pair only as far as use_earlier_frames(count) asks"
        raise UserError(
            f"a sample's frames must be 3×2×H×W (colour, then frame), not {shape}; {advice}"
        )
    size = (frames.shape[2], frames.shape[3])
    if flow is not None and (
        flow.shape != (2, *size) or (valid is not None and valid.shape != size)
    ):
        raise UserError(
            f"with frames of {size}, a sample's flow must be {(2, *size)} and its mask {size}"
        )
    return frames, flow, valid


def _unpack(item: Any) -> list[Tensor | None]:
    """Return an item's frames, flow and mask, of which the last two may be None."""
    if isinstance(item, Mapping) and ("frames" in item or "image2" in item):
        frames = [item["frames"]] if "frames" in item else [item.get("image1"), item["image2"]]
        item = [*frames, item.get("flow"), item.get("valid")]
    parts = [*item, None, None, None] if isinstance(item, tuple | list) else [item, None, None]
    first, second = _as_tensor(parts[0]), _as_tensor(parts[1])
    if first is not None and second is not None and first.ndim == 3 and first.shape == second.shape:
        return [torch.stack([first, second], 1), *map(_as_tensor, parts[2:4])]
    return [first, second, _as_tensor(parts[2])]


def _as_tensor(part: Any) -> Tensor | None:
    if isinstance(part, np.ndarray):
        part = np.ascontiguousarray(part)  # torch does not accept negative strides
    try:
        return None if part is None else torch.as_tensor(part)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            "a sample must be frames, (frames, flow) or (frames, flow, valid), each one tensor or "
            f"array, but it has a {type(part).__name__}; {_NOT_FLOW}"
        ) from None
