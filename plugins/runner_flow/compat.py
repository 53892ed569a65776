"""Support for datasets and losses that were written for flownet2-pytorch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from runner import signature_of, warn
from runner_flow.predictions import FLOWNET_UNIT, Predictions


def is_old_item(item: Any) -> bool:
    """Return whether a dataset's item has flownet2-pytorch's form, `[images], [flow]`."""
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    return is_pair and all(isinstance(part, list | tuple) and len(part) == 1 for part in item)


def unwrap_old_item(item: Any, phase: str) -> tuple[Tensor, Tensor | None]:
    """Convert flownet2-pytorch's `[images], [flow]` item to `(frames, flow or None)`.

    An all-zero flow is a placeholder for missing ground truth and becomes None, unless it is 2×H×W
    and `phase` is training or validation.
    """
    frames, flow = (torch.as_tensor(part[0]) for part in item)
    may_be_static = phase != "inference" and flow.shape == (2, *frames.shape[-2:])
    return frames, flow if may_be_static or flow.any() else None


def warn_if_flow_is_zero(dataset: Any, phase: str) -> None:
    """Warn if the dataset's flow seems to be an all-zero placeholder."""
    items = (dataset[index] for index in sorted({0, len(dataset) // 2, len(dataset) - 1}))
    flows = (unwrap_old_item(item, phase)[1] if is_old_item(item) else None for item in items)
    if all(flow is not None and not flow.any() for flow in flows):
        warn(
            f"the flow of {type(dataset).__name__} is zero in its first, middle and last sample. "
            f"If that stands for no ground truth, {phase} on it means nothing"
        )


def is_old_loss(loss: nn.Module) -> bool:
    """Return whether a loss is flownet2-pytorch's kind: it has `loss_labels` and takes `args`."""
    if not hasattr(loss, "loss_labels") or hasattr(loss, "reads_all_predictions"):
        return False
    loss_class: type = type(loss)
    return _takes_args(loss_class)


@cache
def _takes_args(loss_class: type) -> bool:
    return "args" in [*signature_of(loss_class).parameters][:1]


def call_old_loss(
    call: Callable[[Any, Tensor], dict[str, Tensor]],
    name: str,
    flow: Tensor,
    predictions: Predictions,
    target: Tensor,
) -> dict[str, Tensor]:
    """Call a flownet2-pytorch loss with what it expects: a plain tuple of flows in pixels ÷ 20.

    Such a loss does not declare whether it accepts a tuple. If the call fails because of the tuple,
    the loss is called again with only the final `flow`.
    """
    scales = zip(predictions, predictions.units, strict=True)
    flows = tuple(scale * (unit / FLOWNET_UNIT) for scale, unit in scales)
    if predictions.is_plain:  # the model was written for this loss
        flows = tuple(predictions)
    try:
        return call(flows, predictions.padding.repeat_edges(target))
    except (TypeError, AttributeError) as error:
        if "tuple" not in str(error):
            raise
        warn(f"{name} cannot read several predictions, so it gets the final flow at full size")
        return call(flow, target)
