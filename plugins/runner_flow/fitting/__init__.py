"""Fitting frames of any size to a model and to the memory: by scaling, on demand or in tiles."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from torch import Tensor, nn

from runner import Rule, between
from runner_flow.fitting.memory import Plan, make_plan
from runner_flow.fitting.resizing import resized_flow, resized_frames, scaled
from runner_flow.fitting.tiling import in_tiles
from runner_flow.predictions import Predictions, run_padded

Scale = Annotated[float, between(0.01, 4)]
Budget = Annotated[float, Rule("above 0", lambda gigabytes: gigabytes > 0)] | Literal["auto"]


@dataclass
class Fitting:
    """How a model is run outside training. `budget` is in GB; None is no limit."""

    scale: float = 1.0
    budget: float | Literal["auto"] | None = None
    _plans: dict[tuple[int, ...], Plan] = field(default_factory=dict)

    def run(
        self, model: nn.Module, frames: Tensor, start: Tensor | None = None
    ) -> tuple[Tensor, Predictions | None]:
        if self.scale == 1:
            return self._within_budget(model, frames, start, frames)
        size = scaled(frames.shape[-2:], self.scale)
        start = None if start is None else resized_flow(start, size)
        flow, _ = self._within_budget(model, resized_frames(frames, size), start, frames)
        return resized_flow(flow, frames.shape[-2:]), None

    def _within_budget(
        self, model: nn.Module, frames: Tensor, start: Tensor | None, unscaled: Tensor
    ) -> tuple[Tensor, Predictions | None]:
        if self.budget is None:
            return run_padded(model, frames, start)
        if unscaled.shape not in self._plans:
            self._plans[unscaled.shape] = make_plan(model, frames, unscaled, self.budget)
        plan = self._plans[unscaled.shape]
        keywords = {"on_demand": True} if plan.on_demand else {}
        if plan.tile is None:
            return run_padded(model, frames, start, **keywords)

        def estimate(pair: Tensor, guess: Tensor | None) -> Tensor:
            return run_padded(model, pair, guess, **keywords)[0].float()

        return in_tiles(estimate, frames, start, plan.tile), None
