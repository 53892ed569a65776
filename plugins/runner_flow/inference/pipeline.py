"""Run a model on frames of any size: resized, with on-demand correlation, or in tiles."""

import sys
from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from runner import NamedOutputs, OnnxModel, Rule, between, hooks_of
from runner_flow.confidence import EXPECTED_ERROR, expected_error_in, forward_backward_error
from runner_flow.hooks import FlowModelHooks
from runner_flow.inference.memory import Plan, make_plan, max_batch_size
from runner_flow.inference.resizing import resize_flow, resize_frames, scale_size
from runner_flow.inference.tiling import Size, estimate_in_tiles
from runner_flow.model_call import ModelCall, holds_flow, is_map, resize_map
from runner_flow.predictions import Predictions

Scale = Annotated[float, between(0.01, 4)]
Budget = Annotated[float, Rule("above 0", lambda gigabytes: gigabytes > 0)] | Literal["auto"]


@dataclass
class InferencePipeline:
    """Runs a model outside training: resizes the frames, and keeps within a memory budget.

    Args:
        scale: The factor by which frames are resized for the model.
        budget: The memory budget in GB; None means no limit.
        call: How the model is called.
    """

    scale: float = 1.0
    budget: float | Literal["auto"] | None = None
    call: ModelCall = field(default_factory=ModelCall)
    _plans: dict[tuple[int, ...], Plan] = field(default_factory=dict)
    _max_batch_sizes: dict[Size, int] = field(default_factory=dict)

    def plan(self, model: nn.Module, batch_size: int, size: Size, device: torch.device) -> Plan:
        """Return how to run a batch of this shape within the budget. Plans are cached by shape."""
        if self.budget is None or isinstance(model, OnnxModel):  # whose memory cannot be measured
            return Plan()
        if (batch_size, *size) not in self._plans:
            model_size = scale_size(size, self.scale)
            self._plans[batch_size, *size] = make_plan(
                model, batch_size, model_size, size, self.budget, device
            )
        return self._plans[batch_size, *size]

    def max_batch_size(self, model: nn.Module, size: Size, device: torch.device) -> int:
        """Return how many pairs fit into the budget without a fallback, or else 1."""
        if isinstance(model, OnnxModel):
            return sys.maxsize
        if size not in self._max_batch_sizes:
            model_size, budget = scale_size(size, self.scale), self.budget or "auto"
            self._max_batch_sizes[size] = max_batch_size(model, model_size, size, budget, device)
        return self._max_batch_sizes[size]

    def run(
        self, model: nn.Module, frames: Tensor, start: Tensor | None = None
    ) -> tuple[Tensor, Predictions | None]:
        """Run the model on B×3×T×H×W frames, and return (B×2×H×W flow, all predictions).

        The predictions are None if the model returns one tensor, or if frames are resized or tiled.
        """
        main: tuple[Tensor, Predictions | None] = self.run_with_others(model, frames, start).main
        return main

    def run_with_others(
        self, model: nn.Module, frames: Tensor, start: Tensor | None = None
    ) -> NamedOutputs:
        """Return what `run` does as the main output, with the model's other outputs."""
        size = (frames.shape[-2], frames.shape[-1])
        plan = self.plan(model, frames.shape[0], size, frames.device)
        if self.scale == 1:
            return self._run_plan(plan, model, frames, start)
        model_size = scale_size(size, self.scale)
        start = None if start is None else resize_flow(start, model_size)
        # Beyond a factor of 2, bilinear sampling would skip pixels.
        antialias = (
            hooks_of(model, FlowModelHooks).resize_with_antialias or not 0.5 <= self.scale <= 2
        )
        resized = resize_frames(frames, model_size, antialias)
        (flow, _), others = self._run_plan(plan, model, resized, start)

        def restore(name: str, value: Tensor) -> Tensor:
            if holds_flow(name, value):
                return resize_flow(value, size, antialias)
            restored = resize_map(value, size)
            return restored / self.scale if name == EXPECTED_ERROR else restored

        maps = {name: restore(name, v) for name, v in others.items() if is_map(v, resized)}
        return NamedOutputs((restore("flow", flow), None), {**others, **maps})

    def run_with_confidence(
        self, model: nn.Module, frames: Tensor, start: Tensor | None = None
    ) -> NamedOutputs:
        """Return what `run_with_others` does, with an `expected_error` among the other outputs.

        If the model gives none, it is derived from the backward flow.
        """
        (flow, predictions), others = self.run_with_others(model, frames, start)
        if expected_error_in(others, flow) is None:
            backward = self.call.other_flow(others, "backward_flow", flow)
            if backward is None:
                backward, _ = self.run(model, frames[:, :, [-1, -2]])
            others = {
                **others,
                EXPECTED_ERROR: forward_backward_error(flow.float(), backward.float()),
            }
        return NamedOutputs((flow, predictions), others)

    def _run_plan(
        self, plan: Plan, model: nn.Module, frames: Tensor, start: Tensor | None
    ) -> NamedOutputs:
        keywords = {"on_demand": True} if plan.on_demand else {}
        if plan.tile is None:
            return self.call.run(model, frames, start, **keywords)
        maps: dict[str, Tensor] = {}

        def estimate(pair: Tensor, pair_start: Tensor | None) -> Tensor:
            """Return a tile's flow, with its other maps as further channels."""
            (flow, _), others = self.call.run(model, pair, pair_start, **keywords)
            # Another flow is left out: each tile's would lack the shift between its two frames.
            maps.update(
                {n: v for n, v in others.items() if is_map(v, pair) and not holds_flow(n, v)}
            )
            return torch.cat([_as_channels(each) for each in (flow, *maps.values())], 1)

        blended = estimate_in_tiles(estimate, frames, start, plan.tile)
        flow, *parts = blended.split(
            [2, *(_as_channels(each).shape[1] for each in maps.values())], 1
        )
        others = {name: _like(part, maps[name]) for name, part in zip(maps, parts, strict=True)}
        return NamedOutputs((flow, None), others)


def _as_channels(value: Tensor) -> Tensor:
    return (value if value.ndim == 4 else value[:, None]).float()


def _like(blended: Tensor, original: Tensor) -> Tensor:
    """Undo `_as_channels`."""
    blended = blended if original.ndim == 4 else blended[:, 0]
    return blended if original.is_floating_point() else blended.round().to(original.dtype)
