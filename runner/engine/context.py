"""`Context`: the objects of one stage, which the trainer and the evaluator work with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from runner.callbacks.chosen import ChosenCallbacks
from runner.checkpoint.run_dir import RunDir
from runner.components.signature import REQUIRED
from runner.config.config import Config
from runner.data.loader import Loader
from runner.engine.auxiliary import AuxiliaryModels
from runner.engine.best import Criteria
from runner.engine.plan import Plan
from runner.engine.state import TrainerState
from runner.hooks import StrategyHooks, hooks_of
from runner.model.parallel import ParallelModel
from runner.optim.optimizer import Optimizers
from runner.runtime.devices import Devices
from runner.samples import Batch, Phase
from runner.strategy import Strategy
from runner.task import Task


@dataclass(frozen=True)
class Context:
    """The objects of a stage. A stage that trains has a `TrainingContext`.

    Args:
        state: The run's counters and scores, which all its stages share.
        loaders: The data loaders, by names such as "training" and "validation2".
        callbacks: The callbacks that the user chose for this stage, by slot.
        chosen_callbacks: Those of all stages.
        strategy: The custom training step, if there is one.
        saved_predictions: Under `--predictions`, what replaces the model, by loader.
    """

    plan: Plan
    state: TrainerState
    config: Config
    task: Task
    devices: Devices
    run_dir: RunDir
    loaders: Mapping[str, Loader]
    model: ParallelModel
    auxiliary: AuxiliaryModels
    criteria: Criteria
    callbacks: Mapping[str, Any]
    chosen_callbacks: ChosenCallbacks
    strategy: Strategy | None
    saved_predictions: Mapping[str, Callable[[Batch], Any]]

    @property
    def phase(self) -> Phase:
        """What the stage mainly does. Training may validate too, and validation may infer."""
        return next(iter(self.loaders.values())).phase

    @property
    def main_score(self) -> str | None:
        return self.state.best.main_score(self.criteria)

    def result(self) -> dict[str, Any]:
        """Return the contents of result.json."""
        direction = {"higher_is_better": self.criteria.higher_is_better}
        return self.state.scores(self.main_score) | direction

    def stage_info(self) -> dict[str, Any]:
        """Return the fields of `RunInfo` that change with each stage."""
        settings = self.config.settings.items()
        return {
            "stage": self.state.stage + 1,
            "model": self.model.model,
            "flags": {flag: each.value for flag, each in settings if each.value is not REQUIRED},
            "phases": tuple(map(str, self.loaders)),
            "epoch": self.state.latest_epoch,
            "step": self.state.step,
            "scores": self.result(),
        }

    def published_weights(self) -> dict[str, torch.Tensor]:
        """Collect the tensors to validate and save in place of the model's, such as an EMA."""
        weights: dict[str, torch.Tensor] = {}
        for callback in self.callbacks.values():
            if hasattr(callback, "published_weights"):
                weights |= callback.published_weights()
        if self.strategy:
            publish = hooks_of(self.strategy, StrategyHooks).publish
            weights |= publish(self.model.weights() | weights)
        return weights

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.close()
        if self.model.fp32_copy:
            self.model.fp32_copy.restore(self.model.module)


@dataclass(frozen=True)
class TrainingContext(Context):
    """The objects of a stage that trains. `model_files` are the files that define the model."""

    optimizers: Optimizers
    model_files: Mapping[str, str]

    @property
    def train_loader(self) -> Loader:
        return self.loaders[Phase.TRAINING]

    def set_train_mode(self) -> None:
        self.model.train()
        self.auxiliary.set_training(True)

    def free_memory(self) -> None:
        """Free the device for the next stage. The context cannot be used afterwards."""
        for each in self.optimizers.by_slot.values():
            each.optimizer.state.clear()
        self.auxiliary.loaded.clear()
        self.auxiliary.teachers.clear()
        for parameter in [
            *self.model.module.parameters(),
            *self.model.trained_parameters().values(),
        ]:
            parameter.grad = None
            if not self.config.objects:  # The next stage uses those again.
                parameter.data = parameter.new_empty(0)
