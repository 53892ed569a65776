"""Calling a strategy's `set_up`, in which it builds, loads and registers its auxiliary models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.checkpoint.io import read_checkpoint
from runner.checkpoint.run_dir import resolve_checkpoint
from runner.components.text import to_text
from runner.config.instantiate import build, build_task, errors_of_slot
from runner.console import console, notice
from runner.data.concat import members_of
from runner.engine.context import Context
from runner.engine.load import ModelLoader
from runner.engine.teacher import (
    LoadedTeacher,
    check_same_facts,
    errors_of_model,
    find_model,
    fingerprint_of,
    refuse_if_in_run_dir,
)
from runner.errors import UserError
from runner.model.loading import weights_sha256
from runner.model.model_and_loss import ModelAndLoss
from runner.model.parallel import ParallelModel
from runner.runtime.seeding import preserve_rng_state
from runner.samples import Batch, Phase
from runner.strategy import Teacher
from runner.task import Task


def set_up_strategy(context: Context) -> None:
    """Call the strategy's `set_up` hook, which fills `context.auxiliary`."""
    if hasattr(context.strategy, "set_up"):
        context.model.module.eval()
        # The RNG is preserved so that the model's dropout is the same as without a strategy.
        with errors_of_slot(context.config, "strategy"), preserve_rng_state():
            context.criteria.strategy.set_up(_Setup(context))


class _Setup:
    """The object that a strategy's `set_up` receives. `runner.Setup` documents its methods."""

    def __init__(self, context: Context) -> None:
        self._context, self._config, self._auxiliary = context, context.config, context.auxiliary
        self.model = context.model.model
        self.run = torch.no_grad()(context.auxiliary.run)
        self.example = self._read_example()

    def build(self, slot: str, **given: Any) -> Any:
        try:
            return build(self._config, slot, self._context.devices, **given)
        except UserError as error:
            error.slot = slot  # its message names the flag already
            raise

    def load(self, slot: str, own_size: bool = False) -> nn.Module:
        if own_size:
            return self._load_with_own_inputs(slot, {}, clean_view=False).model
        with console.section(f"Loading the {slot}"):
            loader, _ = self._load(slot, {})
            for flag, value in self._differing_flags(loader).items():
                notice(f"Its --{flag} is {value}; it gets this run's inputs")
        return self._auxiliary.loaded[slot].model

    def load_teacher(self, slot: str, clean_view: bool = False) -> Teacher:
        options = self._config.task_class.teacher_options
        # A subclass of the task may lack some of these flags.
        known = {flag: value for flag, value in options.items() if flag in self._config.settings}
        return self._load_with_own_inputs(slot, known, clean_view)

    def add_loss(self, slot: str) -> Any:
        loss = self.build(slot)
        if isinstance(loss, nn.Module):
            loss.to(self._context.devices.main)
        self._context.model.module.add_loss(slot, loss)
        return loss

    def train(self, name: str, module: nn.Module, optimizer: str = "optimizer") -> None:
        if optimizer not in [slot.name for slot in self._config.slots_of_kind("optimizer")]:
            raise UserError(f"{optimizer} is none of its slots for an optimizer")
        module.to(self._context.devices.main)
        self._context.model.broadcast([*module.parameters(), *module.buffers()])
        self._auxiliary.trained[name] = module, optimizer

    def read_weights(self, path: Any) -> dict[str, torch.Tensor]:
        checkpoint = read_checkpoint(resolve_checkpoint(Path(path), best=True), "")
        refuse_if_in_run_dir(checkpoint, self._config)
        return checkpoint.weights

    def _load_with_own_inputs(
        self, slot: str, task_options: Mapping[str, Any], clean_view: bool
    ) -> Teacher:
        context = self._context
        with console.section(f"Loading the {slot}"):
            loader, its_task = self._load(slot, task_options)
            for flag, value in self._differing_flags(loader).items():
                if flag in context.task.teacher_flags:
                    notice(f"Its own --{slot}_{flag} is {value}")
                else:
                    notice(f"Its --{flag} is {value}, but this run's setting applies")
        wrapped = self._auxiliary.loaded[slot]
        its_task.adapt_to_model(wrapped.model, [])
        datasets = [
            m for each in context.loaders.values() for m in members_of(each.dataset).values()
        ]
        context.task.adapt_to_teacher(its_task, datasets, clean_view)
        self.example = self._read_example()  # It now has the teacher's view too.
        fingerprint = fingerprint_of(loader, self._auxiliary.hashes[slot], wrapped.module.precision)
        teacher = LoadedTeacher(slot, wrapped.model, wrapped, context.task, fingerprint)
        self._auxiliary.teachers[slot] = teacher
        return teacher

    def _differing_flags(self, loader: ModelLoader) -> dict[str, str]:
        """Return the values of the task's flags in which a loaded model differs from the run."""
        config = self._config
        flags = [flag for flag in config.task_class.weight_options if flag in config.settings]
        return {f: to_text(loader.config[f]) for f in flags if loader.config[f] != config[f]}

    def _load(self, slot: str, task_options: Mapping[str, Any]) -> tuple[ModelLoader, Task]:
        """Add a slot's model to the auxiliary ones. Return what it came from, and its task."""
        config, devices = self._config, self._context.devices
        with errors_of_model(config, slot):
            loader = find_model(config, slot, task_options)
            model = loader.load(devices).requires_grad_(False)
        if slot == self._context.criteria.strategy.facts_from:
            check_same_facts(config, slot, loader.facts())
        self._auxiliary.hashes[slot] = weights_sha256(model)
        task, precision = build_task(loader.config), self._context.model.module.precision
        module = ModelAndLoss(model, None, task, precision).eval()
        self._auxiliary.loaded[slot] = ParallelModel(module, devices, trains=False)
        return loader, task

    def _read_example(self) -> Batch:
        return self._context.loaders[Phase.TRAINING].example().to(self._context.devices.main)
