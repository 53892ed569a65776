"""A strategy's `set_up`: what it may build, load and have trained."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.checkpoint.io import Checkpoint, read_checkpoint
from runner.checkpoint.run_dir import checkpoint_at
from runner.components.lookup import is_same_choice
from runner.components.signature import optional_method
from runner.components.text import to_text
from runner.config.config import COMMAND_LINE, Config, Layer
from runner.config.instantiate import blamed, build, build_task, speaking_of
from runner.config.options import PLUGIN_FLAGS
from runner.config.strategy_slots import weight_flags
from runner.console import console, notice
from runner.engine.auxiliary import AuxiliaryModels
from runner.engine.context import Context
from runner.engine.resume import ResumePoint, find_resume_point
from runner.errors import UserError
from runner.model.loading import build_model, weights_sha256
from runner.model.model_and_loss import ModelAndLoss
from runner.model.parallel import ParallelModel
from runner.runtime.distributed import World
from runner.runtime.seeding import preserve_rng_state
from runner.samples import Batch
from runner.strategy import Outputs


def set_up(strategy: Any, context: Context) -> None:
    """It fills `context.auxiliary`."""
    if not optional_method(strategy, "set_up", 1):
        return
    context.parallel_model.module.eval()
    try:
        with preserve_rng_state():  # so that the model's dropout is as without a strategy
            strategy.set_up(_Setup(context))
    except UserError as error:
        if str(error).startswith("--"):
            raise
        raise blamed(error, context.config, "strategy") from None


class _Setup:
    def __init__(self, context: Context) -> None:
        self._context, self._config = context, context.config
        self._auxiliary: AuxiliaryModels = context.auxiliary
        self.model = self._auxiliary.model
        self.example = context.loaders["training"].example().to(context.devices.main)

    def run(
        self,
        batch: Batch,
        model: str = "model",
        layers: Sequence[str] = (),
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> Outputs:
        with torch.no_grad():
            return self._auxiliary.run(batch, model, layers, weights)

    def build(self, slot: str, **given: Any) -> Any:
        return build(self._config, slot, self._context.devices, **given)

    def load(self, slot: str) -> nn.Module:
        devices, names = self._context.devices, {"model": slot}
        names |= {name: f"{slot}_{name}" for name in ("weights", "pretrained")}
        with console.section(f"Loading the {slot}"), speaking_of(names):
            start = _origin_of(self._config, slot)
            try:
                model = build_model(start.config, devices, start.checkpoint, (), trains=False)
            except UserError as error:  # a class's flags exist only once the slot names it
                is_unnamed = " is required by " in str(error) and not self._config[slot]
                raise UserError(f"{error}{'; give both flags' * is_unnamed}") from None
            for flag in self._config.task_class.weight_options:
                if flag in self._config.settings and start.config[flag] != self._config[flag]:
                    notice(
                        f"Its --{flag} is {to_text(start.config[flag])}; it gets this run's inputs"
                    )
        self._auxiliary.digests[slot] = weights_sha256(model)
        precision = self._context.parallel_model.module.precision
        module = ModelAndLoss(model, None, build_task(start.config), precision)
        self._auxiliary.networks[slot] = ParallelModel(
            module.eval().requires_grad_(False), devices, trains=False
        )
        return model

    def train(self, name: str, module: nn.Module, optimizer: str = "optimizer") -> None:
        if optimizer not in [slot.name for slot in self._config.slots_of_kind("optimizer")]:
            raise UserError(f"{optimizer} is none of its slots for an optimizer")
        module.to(self._context.devices.main)
        self._context.parallel_model.broadcast([*module.parameters(), *module.buffers()])
        self._auxiliary.trained[name] = module, optimizer

    def read_weights(self, path: Any) -> dict[str, torch.Tensor]:
        found = checkpoint_at(Path(path), best=True)
        return _outside_the_folder(read_checkpoint(found, ""), self._config).weights


def _origin_of(config: Config, slot: str) -> ResumePoint:
    """As if an inference run had the slot's flags for its model's."""
    given = {
        flag.removeprefix(f"{slot}_")
        if flag in weight_flags(config.slots[slot])
        else "model" + flag.removeprefix(slot): setting.value
        for flag, setting in config.slot_settings(slot).items()
        # Stored, a default would win over the checkpoint's value when the run is resumed.
        if setting.changed or (flag == slot and setting.value)
    }
    if not (given.get("weights") or given.get("pretrained")):
        raise UserError("--weights is required, or else --pretrained")
    if not (given.get("weights") or given.get("model")):
        raise UserError("--pretrained needs a class; name one with --model")
    shared = {flag: config[flag] for flag in ("task", *PLUGIN_FLAGS)}
    start = find_resume_point(
        [Layer(COMMAND_LINE, {**given, **shared, "inference": True})], World()
    )
    assert start.checkpoint
    task = start.checkpoint.config.get("task", config["task"])
    if not is_same_choice("task", task, config["task"]):
        raise UserError(
            f"{start.checkpoint}: it is of --task {task}, and this run of {config['task']}"
        )
    _outside_the_folder(start.checkpoint, config)
    return start


def _outside_the_folder(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """A resumed run reads it again, so this run must not move or replace it."""
    is_beside = checkpoint.path.resolve().parent == config.options.save.resolve()
    if is_beside and checkpoint.path.name.endswith(".pth.tar"):
        raise UserError(
            f"{checkpoint}: this run would move it aside; name another folder with --save"
        )
    return checkpoint
