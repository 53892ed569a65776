"""Run a model on frames of any size: resized, with on-demand correlation, or in tiles."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from runner import Rule, between
from runner_flow.inference.memory import Plan, make_plan
from runner_flow.inference.resizing import resized_flow, resized_frames, scaled
from runner_flow.inference.tiling import Size, in_tiles
from runner_flow.predictions import Predictions, run_padded

Scale = Annotated[float, between(0.01, 4)]
Budget = Annotated[float, Rule("above 0", lambda gigabytes: gigabytes > 0)] | Literal["auto"]


@dataclass
class InferencePipeline:
    """How a model is run outside training. `budget` is in GB; None is no limit."""

    scale: float = 1.0
    budget: float | Literal["auto"] | None = None
    _plans: dict[tuple[int, ...], Plan] = field(default_factory=dict)

    def plan(self, model: nn.Module, pairs: int, size: Size, device: torch.device) -> Plan:
        if self.budget is None:
            return Plan()
        if (pairs, *size) not in self._plans:
            run_at = scaled(size, self.scale)
            self._plans[pairs, *size] = make_plan(model, pairs, run_at, size, self.budget, device)
        return self._plans[pairs, *size]

    def run(
        self, model: nn.Module, frames: Tensor, start: Tensor | None = None
    ) -> tuple[Tensor, Predictions | None]:
        size = (frames.shape[-2], frames.shape[-1])
        plan = self.plan(model, frames.shape[0], size, frames.device)
        if self.scale == 1:
            return self._by_plan(plan, model, frames, start)
        run_at = scaled(size, self.scale)
        start = None if start is None else resized_flow(start, run_at)
        flow, _ = self._by_plan(plan, model, resized_frames(frames, run_at), start)
        return resized_flow(flow, size), None

    def _by_plan(
        self, plan: Plan, model: nn.Module, frames: Tensor, start: Tensor | None
    ) -> tuple[Tensor, Predictions | None]:
        keywords = {"on_demand": True} if plan.on_demand else {}
        if plan.tile is None:
            return run_padded(model, frames, start, **keywords)

        def estimate(pair: Tensor, guess: Tensor | None) -> Tensor:
            return run_padded(model, pair, guess, **keywords)[0].float()

        return in_tiles(estimate, frames, start, plan.tile), None
