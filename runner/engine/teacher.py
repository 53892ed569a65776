"""A strategy's frozen models: finding them from their flags, and running one as a teacher."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.callbacks.logger import log_prefix
from runner.checkpoint.io import Checkpoint
from runner.components.lookup import is_same_choice
from runner.components.text import to_plain, to_text
from runner.config.config import COMMAND_LINE, Config, Layer
from runner.config.options import PLUGIN_FLAGS
from runner.config.strategy_slots import teacher_task_flags, weight_flags
from runner.engine.load import ModelLoader
from runner.errors import MissingFlag, UserError
from runner.hooks import StrategyHooks, hooks_of
from runner.model.loading import differing_facts
from runner.model.parallel import ParallelModel
from runner.samples import Batch, tensors_in
from runner.task import Task


@dataclass
class LoadedTeacher:
    """Implements `runner.Teacher`. `student_task` is the run's own task."""

    slot: str
    model: nn.Module
    wrapped: ParallelModel
    student_task: Task
    fingerprint: str

    def inputs(self, batch: Batch) -> Any:
        return batch.extras.get("teacher_inputs", batch.inputs)

    def outputs(self, inputs: Any) -> dict[str, torch.Tensor]:
        size = next((len(each) for each in tensors_in(inputs) if each.ndim), 1)
        batch = Batch(inputs, None, {}, [*range(size)])
        with torch.no_grad(), log_prefix(f"{self.slot}/"):
            return dict(self.wrapped.run(batch, as_teacher=True).prediction)

    def target(
        self, outputs: Mapping[str, torch.Tensor], batch: Batch
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        return self.student_task.teacher_target(outputs, batch)


def find_model(config: Config, slot: str, task_options: Mapping[str, Any]) -> ModelLoader:
    """Find a slot's model, reading `--teacher_weights` as `--weights`, and so on."""
    flags, of_task = dict(task_options), teacher_task_flags(config.slots[slot], config.task_class)
    factory = config.factories[slot]
    of_class = config.slots[slot].open_parameters(factory, config.task_class) if factory else {}
    for flag, setting in config.slot_settings(slot).items():
        # A default is left out, or it would override the checkpoint's value.
        is_of_task = flag in of_task and setting.parameter.name not in of_class
        if setting.changed and (is_of_task or flag in weight_flags(config.slots[slot])):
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
    refuse_if_in_run_dir(checkpoint, config)
    return loader


def refuse_if_in_run_dir(checkpoint: Checkpoint, config: Config) -> None:
    """Refuse a checkpoint in --save: the run would move it, and a resume must read it again."""
    is_inside = checkpoint.path.resolve().parent == config.options.save.resolve()
    if is_inside and checkpoint.path.name.endswith(".pth.tar"):
        raise UserError(f"{checkpoint}: this run would move it aside; name another --save")


@contextmanager
def errors_of_model(config: Config, slot: str) -> Iterator[None]:
    """Mark the errors from loading a slot's model as ones that name their flag already."""
    try:
        yield
    except UserError as error:
        if isinstance(error, MissingFlag) and not config[slot]:
            # A class's flags exist only once the slot names it.
            error = UserError(f"{error}; give both flags")
        error.slot = slot
        raise error from None


def teacher_facts(config: Config) -> dict[str, Any]:
    """Return the dataset metadata of the model that the strategy's `facts_from` names, if any."""
    slot = hooks_of(config.factories["strategy"], StrategyHooks).facts_from
    if not (slot and config.options.trains and config.task_class.facts):
        return {}
    with errors_of_model(config, slot):
        return find_model(config, slot, {}).facts()


def check_same_facts(config: Config, slot: str, theirs: Mapping[str, Any]) -> None:
    """Raise `UserError` if a slot's model was made for other classes than the run's."""
    for name in differing_facts(config, theirs):
        raise UserError(
            f"the {slot}'s {name} is {to_text(theirs[name]):.100}, and this run's is "
            f"{to_text(config.facts[name]):.100}; first fine-tune the {slot} on this data"
        )


def fingerprint_of(loader: ModelLoader, weights_hash: str, precision: str) -> str:
    """Hash what a loaded model's outputs depend on, besides its inputs."""
    config = loader.config
    flags = {flag: to_plain(config[flag]) for flag in ("task", *loader.prediction_flags())}
    described = json.dumps([weights_hash, precision, flags], sort_keys=True, default=str)
    return hashlib.sha256(described.encode()).hexdigest()
