"""Calling a flow model the way it was written: its arguments, its input range and its outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from inspect import Parameter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import NamedOutputs, UserError, hooks_of, signature_of, split_outputs
from runner_flow.earlier_frames import earlier_frames_of, with_earlier_frames
from runner_flow.hooks import FlowModelHooks
from runner_flow.padding import Padding
from runner_flow.predictions import (
    Predictions,
    check_output,
    final_flow,
    guess_unit,
    is_not_finest_first,
    is_pyramid,
)

_FLOW_NAMES = ("flow", "flows")
_SECOND_FRAME_NAMES = ("image2", "img2", "im2", "frame2")
_TRUTH_NAMES = ("target", "valid")


@dataclass(frozen=True)
class ModelCall:
    """How to call a flow model.

    Args:
        input_range: The values that black and white have for the model. It overrides the model's
            `expected_input_range`.
        output_key: The name of the flow among the model's outputs.
    """

    input_range: tuple[float, float] | None = None
    output_key: str | None = None
    #: The other outputs that the model has returned at a lower resolution than its input.
    _coarse_outputs: set[str] = field(default_factory=set, init=False, compare=False, repr=False)

    def run(
        self, model: nn.Module, frames: Tensor, start: Tensor | None = None, **keywords: Any
    ) -> NamedOutputs:
        """Pad the frames, run the model and check its output.

        The main output is the final flow at the frames' own size, and all predictions if there are
        several. The other outputs that are maps come at the frames' size too.
        """
        padding = Padding.for_model(model, *frames.shape[-2:])
        frames = with_earlier_frames(frames, earlier_frames_of(model))
        padded = padding.repeat_edges(self._in_range(model, frames))
        if start is not None:
            keywords["start"] = padding.repeat_edges(start)
        if "with_expected_error" in _forward_parameters(model):
            keywords["with_expected_error"] = True
        keywords |= {n: padding.add_zeros(keywords[n]) for n in _TRUTH_NAMES if n in keywords}
        raw = model(*frame_arguments(model, padded), **keywords)
        output, others = self._split(raw)
        for name, value in others.items():
            if _has_rows(value, padded) and not is_map(value, padded):
                self._coarse_outputs.add(name)
        others = {name: _unpad(value, padded, padding) for name, value in others.items()}
        if type(output) in (list, tuple) and (
            output is not raw or _takes_two_frames(model.forward)
        ):
            output = _final_first(output)
        check_output(output, padded, type(model).__name__)
        if isinstance(output, Tensor):
            return NamedOutputs((padding.remove(output), None), others)
        units = output.units if isinstance(output, Predictions) else guess_unit(output)
        predictions = Predictions((each.float() for each in output), units, padding)
        predictions.is_plain = not isinstance(output, Predictions)
        predictions.were_reversed = getattr(output, "were_reversed", False)
        return NamedOutputs((final_flow(predictions, like=frames), predictions), others)

    def other_flow(self, outputs: Mapping[str, Any], name: str, like: Any) -> Any:
        """Return the other output `name` if it is a flow like `like`, or else None.

        One that the model gave at a lower resolution does not count, since its unit is unknown.
        """
        value = None if name in self._coarse_outputs else outputs.get(name)
        return value if getattr(value, "shape", None) == like.shape else None

    def _in_range(self, model: nn.Module, frames: Tensor) -> Tensor:
        wanted = self.input_range or hooks_of(model, FlowModelHooks).expected_input_range
        if wanted is None:
            return frames
        if not (isinstance(wanted, tuple | list) and len(wanted) == 2):
            name = type(model).__name__
            raise UserError(f"--model {name}: its expected_input_range must be like (-1, 1)")
        return frames * ((wanted[1] - wanted[0]) / 255) + wanted[0]

    def _split(self, output: Any) -> NamedOutputs:
        # A namedtuple may also hold flownet2-pytorch's pyramid, which is read by position.
        if isinstance(output, tuple) and not self.output_key:
            is_named = any(name in _FLOW_NAMES for name in getattr(output, "_fields", ()))
            are_tensors = len(output) > 1 and all(isinstance(each, Tensor) for each in output)
            if not is_named or (are_tensors and is_pyramid(output)):
                return NamedOutputs(output, {})
        return split_outputs(output, _FLOW_NAMES, self.output_key)


def frame_arguments(model: nn.Module, frames: Tensor) -> tuple[Tensor, ...]:
    """Return B×3×T×H×W frames as the model's arguments: as they are, or as separate images."""
    if _takes_two_frames(model.forward):
        return tuple(frame.contiguous() for frame in frames.unbind(2))
    return (frames,)


def truth_arguments(model: nn.Module, target: Tensor, valid: Tensor | None) -> dict[str, Tensor]:
    """Return the keywords with which a model that computes its own loss takes the ground truth."""
    # A `target` without a default is the second frame, as in forward(source, target).
    parameters = _forward_parameters(model).values()
    optional = {each.name for each in parameters if each.default is not each.empty}
    given = zip(_TRUTH_NAMES, (target, valid), strict=True)
    return {name: value for name, value in given if name in optional and value is not None}


def is_map(value: Any, frames: Tensor) -> bool:
    """Tell whether an output has a value for each pixel of the frames: B×H×W or B×C×H×W."""
    return _has_rows(value, frames) and value.shape[-2:] == frames.shape[-2:]


def resize_map(value: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize a B×h×w or B×C×h×w output. One of labels or of truth values keeps its values."""
    channels = value if value.ndim == 4 else value[:, None]
    mode = "bilinear" if value.is_floating_point() else "nearest-exact"
    resized = F.interpolate(channels.float(), size, mode=mode).to(value.dtype)
    return resized if value.ndim == 4 else resized[:, 0]


def holds_flow(name: str, value: Any) -> bool:
    """Tell whether another output is a flow too, such as `backward_flow`, and so is in pixels."""
    return name.lower().split("_")[-1] == "flow" and value.ndim == 4 and value.shape[1] == 2


def _forward_parameters(model: nn.Module) -> Mapping[str, Parameter]:
    if isinstance(model, torch.jit.ScriptModule):  # It has no signature.
        return {}
    return signature_of(model.forward).parameters


def _has_rows(value: Any, frames: Tensor) -> bool:
    return isinstance(value, Tensor) and value.ndim in (3, 4) and value.shape[0] == frames.shape[0]


def _unpad(value: Any, padded: Tensor, padding: Padding) -> Any:
    """Bring a map of any resolution to the unpadded frames' size. Anything else stays as it is."""
    if type(value) in (list, tuple):
        return [_unpad(each, padded, padding) for each in value]
    if not _has_rows(value, padded):
        return value
    (height, width), (rows, columns) = padded.shape[-2:], value.shape[-2:]
    if height * columns != width * rows:
        return value
    return padding.remove(value if rows == height else resize_map(value, (height, width)))


def _final_first(flows: Sequence[Any]) -> Any:
    """Read flows as RAFT's code returns them: a list of iterations, or a coarse and a full flow."""
    if not all(isinstance(flow, Tensor) and flow.shape[1:2] == (2,) for flow in flows):
        return flows
    if isinstance(flows, tuple):
        return flows[1] if len(flows) == 2 and flows[0].shape[-1] < flows[1].shape[-1] else flows
    if len(flows) != 1 and not is_not_finest_first(flows):
        return flows
    predictions = Predictions(reversed(flows))
    predictions.were_reversed = True
    return predictions


def _takes_two_frames(forward: Callable[..., Any]) -> bool:
    function = getattr(forward, "__func__", None)
    return _has_second_frame(function, 2) if function else _has_second_frame.__wrapped__(forward, 1)


@cache
def _has_second_frame(forward: Callable[..., Any], position: int) -> bool:
    try:
        parameters: Mapping[str, Any] = signature_of(forward).parameters
    except ValueError:  # TorchScript's has no signature.
        return False
    second = next(iter(list(parameters.values())[position:]), None)
    if second is None or second.kind not in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD):
        return False
    is_required = second.default is second.empty and second.name not in ("start", "on_demand")
    return is_required or second.name in _SECOND_FRAME_NAMES
