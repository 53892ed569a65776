from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from runner.callbacks.base import broadcast_to
from runner.checkpoint.run_dir import RunDir
from runner.components.signature import optional_method
from runner.config.config import Config
from runner.data.loader import Loader
from runner.engine.auxiliary import AuxiliaryModels
from runner.engine.plan import Plan
from runner.engine.state import TrainerState
from runner.model.parallel import ParallelModel
from runner.optim.updater import Updater
from runner.runtime.devices import Devices
from runner.samples import Batch
from runner.strategy import Strategy
from runner.task import Task


@dataclass(frozen=True)
class Context:
    """A stage's objects.

    Args:
        feeds: By names such as "training" and "validation2".
        directions: For each metric that has a best checkpoint, whether higher is better.
        callbacks: Those that the user chose, by slot.
        updater: None unless the run trains.
        strategy: None for the supervised step.
        files: By flag, those that the model was built from.
        saved_predictions: By feed, what stands for the network under `--predictions`.
    """

    plan: Plan
    config: Config
    task: Task
    devices: Devices
    folder: RunDir
    loaders: Mapping[str, Loader]
    parallel_model: ParallelModel
    auxiliary: AuxiliaryModels
    directions: Mapping[str, bool]
    callbacks: Mapping[str, Any]
    updater: Updater | None = None
    strategy: Strategy | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    saved_predictions: Mapping[str, Callable[[Batch], Any]] = field(default_factory=dict)

    @property
    def higher_is_better(self) -> bool:
        return next(iter(self.directions.values()), False)

    @property
    def stage_score(self) -> str | None:
        """The strategy's own score, if that is what steers this stage."""
        score = getattr(self.strategy, "stage_score", None)
        return score if isinstance(score, str) else None

    @property
    def steers_upwards(self) -> bool:
        """Whether higher is better for the score that steers this stage."""
        return self.higher_is_better and not self.stage_score

    def best_among(self) -> Any:
        """Scores compete only while this stays the same, as a pruned model's sparsity does."""
        return (optional_method(self.strategy, "best_among", 0) or (lambda: None))()

    def main_score(self, state: TrainerState) -> str | None:
        """The first metric's name, or else the loss's label once that is known."""
        return next(iter(self.directions or state.bests), None)

    def result(self, state: TrainerState) -> dict[str, Any]:
        """What result.json holds."""
        direction = {"higher_is_better": self.higher_is_better}
        return state.result(self.main_score(state)) | direction

    def stateful(self) -> dict[str, Any]:
        """The callbacks and the strategy that have something to resume, by slot."""
        chosen = {**self.callbacks, "strategy": self.strategy}
        return {slot: each for slot, each in chosen.items() if hasattr(each, "state_dict")}

    def published_weights(self) -> dict[str, torch.Tensor]:
        weights: dict[str, torch.Tensor] = {}
        for callback in self.callbacks.values():
            weights |= getattr(callback, "published_weights", dict)()
        if publish := optional_method(self.strategy, "publish", 1):
            weights |= publish(self.parallel_model.weights() | weights)
        return weights

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.close()
        broadcast_to(self.callbacks.values()).close()

    def free_memory(self) -> None:
        """Make room on the device for the next stage. These parts are of no use afterwards."""
        assert self.updater
        for each in self.updater.optimizers.values():
            each.optimizer.state.clear()
        self.auxiliary.networks.clear()
        for parameter in [
            *self.parallel_model.module.parameters(),
            *self.parallel_model.trained_parameters().values(),
        ]:
            parameter.grad = None
            parameter.data = parameter.new_empty(0)
