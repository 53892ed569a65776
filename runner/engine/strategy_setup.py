"""Calling a strategy's `set_up`, in which it builds, loads and registers its auxiliary models."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.checkpoint.io import Checkpoint, read_checkpoint
from runner.checkpoint.run_dir import resolve_checkpoint
from runner.components.lookup import is_same_choice
from runner.components.text import to_text
from runner.config.config import COMMAND_LINE, Layer
from runner.config.instantiate import build, build_task, errors_of_slot
from runner.config.options import PLUGIN_FLAGS
from runner.config.strategy_slots import weight_flags
from runner.console import console, notice
from runner.engine.context import Context
from runner.engine.load import ModelLoader
from runner.errors import MissingFlag, UserError
from runner.model.loading import weights_sha256
from runner.model.model_and_loss import ModelAndLoss
from runner.model.parallel import ParallelModel
from runner.runtime.seeding import preserve_rng_state
from runner.samples import Phase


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
        self.example = context.loaders[Phase.TRAINING].example().to(context.devices.main)

    def build(self, slot: str, **given: Any) -> Any:
        try:
            return build(self._config, slot, self._context.devices, **given)
        except UserError as error:
            error.slot = slot  # its message names the flag already
            raise

    def load(self, slot: str) -> nn.Module:
        config, devices = self._config, self._context.devices
        with console.section(f"Loading the {slot}"):
            try:
                loader = self._model_loader(slot)
                model = loader.load(devices).requires_grad_(False)
            except UserError as error:
                if isinstance(error, MissingFlag) and not config[slot]:
                    # A class's flags exist only once the slot names it.
                    error = UserError(f"{error}; give both flags")
                error.slot = slot  # its message names the flag already
                raise error from None
            for flag in config.task_class.weight_options:
                if flag in config.settings and loader.config[flag] != config[flag]:
                    value = to_text(loader.config[flag])
                    notice(f"Its --{flag} is {value}; it gets this run's inputs")
        self._auxiliary.hashes[slot] = weights_sha256(model)
        precision = self._context.model.module.precision
        module = ModelAndLoss(model, None, build_task(loader.config), precision).eval()
        self._auxiliary.loaded[slot] = ParallelModel(module, devices, trains=False)
        return model

    def train(self, name: str, module: nn.Module, optimizer: str = "optimizer") -> None:
        if optimizer not in [slot.name for slot in self._config.slots_of_kind("optimizer")]:
            raise UserError(f"{optimizer} is none of its slots for an optimizer")
        module.to(self._context.devices.main)
        self._context.model.broadcast([*module.parameters(), *module.buffers()])
        self._auxiliary.trained[name] = module, optimizer

    def read_weights(self, path: Any) -> dict[str, torch.Tensor]:
        checkpoint = read_checkpoint(resolve_checkpoint(Path(path), best=True), "")
        self._refuse_if_in_run_dir(checkpoint)
        return checkpoint.weights

    def _model_loader(self, slot: str) -> ModelLoader:
        """Find a slot's model, reading `--teacher_weights` as `--weights`, and so on."""
        config, flags = self._config, {}
        for flag, setting in config.slot_settings(slot).items():
            # A default is left out, or it would override the checkpoint's value.
            if setting.changed and flag in weight_flags(config.slots[slot]):
                flags[setting.parameter.name] = setting.value
            elif setting.changed or (flag == slot and setting.value):
                value = config.stored_value(flag) if flag in config.nested else setting.value
                flags["model" + flag.removeprefix(slot)] = value
        if not (flags.get("weights") or flags.get("pretrained")):
            raise UserError(f"--{slot}_weights is required, or else --{slot}_pretrained")
        if not (flags.get("weights") or flags.get("model")):
            raise UserError(f"--{slot}_pretrained needs a class; name one with --{slot}")
        flags |= {flag: config[flag] for flag in ("task", *PLUGIN_FLAGS)}
        loader = ModelLoader([Layer(COMMAND_LINE, flags, model_slot=slot)])
        checkpoint, task = loader.checkpoint, config["task"]
        assert checkpoint
        if not is_same_choice("task", its_task := checkpoint.config.get("task", task), task):
            raise UserError(f"{checkpoint}: it is of --task {its_task}, and this run of {task}")
        self._refuse_if_in_run_dir(checkpoint)
        return loader

    def _refuse_if_in_run_dir(self, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint in --save: the run would move it, and a resume must read it again."""
        is_inside = checkpoint.path.resolve().parent == self._config.options.save.resolve()
        if is_inside and checkpoint.path.name.endswith(".pth.tar"):
            raise UserError(f"{checkpoint}: this run would move it aside; name another --save")
