"""Run a model on frames of any size: resized, with on-demand correlation, or in tiles."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from runner import Rule, between
from runner_flow.inference.memory import Plan, make_plan
from runner_flow.inference.resizing import resize_flow, resize_frames, scale_size
from runner_flow.inference.tiling import Size, estimate_in_tiles
from runner_flow.predictions import Predictions, run_padded

Scale = Annotated[float, between(0.01, 4)]
Budget = Annotated[float, Rule("above 0", lambda gigabytes: gigabytes > 0)] | Literal["auto"]


@dataclass
class InferencePipeline:
    """Runs a model outside training: resizes the frames, and keeps within a memory budget.

    Args:
        scale: The factor by which frames are resized for the model.
        budget: The memory budget in GB; None means no limit.
    """

    scale: float = 1.0
    budget: float | Literal["auto"] | None = None
    _plans: dict[tuple[int, ...], Plan] = field(default_factory=dict)

    def plan(self, model: nn.Module, batch_size: int, size: Size, device: torch.device) -> Plan:
        """Return how to run a batch of this shape within the budget. Plans are cached by shape."""
        if self.budget is None:
            return Plan()
        if (batch_size, *size) not in self._plans:
            model_size = scale_size(size, self.scale)
            self._plans[batch_size, *size] = make_plan(
                model, batch_size, model_size, size, self.budget, device
            )
        return self._plans[batch_size, *size]

    def run(
        self, model: nn.Module, frames: Tensor, start: Tensor | None = None
    ) -> tuple[Tensor, Predictions | None]:
        """Run the model on B×3×2×H×W frames, and return (B×2×H×W flow, all predictions).

        The predictions are None if the model returns one tensor, or if frames are resized or tiled.
        """
        size = (frames.shape[-2], frames.shape[-1])
        plan = self.plan(model, frames.shape[0], size, frames.device)
        if self.scale == 1:
            return self._run_plan(plan, model, frames, start)
        model_size = scale_size(size, self.scale)
        start = None if start is None else resize_flow(start, model_size)
        flow, _ = self._run_plan(plan, model, resize_frames(frames, model_size), start)
        return resize_flow(flow, size), None

    def _run_plan(
        self, plan: Plan, model: nn.Module, frames: Tensor, start: Tensor | None
    ) -> tuple[Tensor, Predictions | None]:
        keywords = {"on_demand": True} if plan.on_demand else {}
        if plan.tile is None:
            return run_padded(model, frames, start, **keywords)

        def estimate(pair: Tensor, pair_start: Tensor | None) -> Tensor:
            return run_padded(model, pair, pair_start, **keywords)[0].float()

        return estimate_in_tiles(estimate, frames, start, plan.tile), None
