"""Building one stage's objects. Bad input is found here, before the folder has been touched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.config.config import Config
from runner.console import console, notice, warn
from runner.engine.build import build, build_metrics
from runner.engine.checkpoints import Checkpoint
from runner.engine.devices import Devices
from runner.engine.feed import Feed
from runner.engine.folder import RunFolder
from runner.engine.model_and_loss import ModelAndLoss, Precision
from runner.engine.network import Network
from runner.engine.optimizers import build_optimizer
from runner.engine.plan import Plan
from runner.engine.progress import Progress
from runner.engine.randomness import seed_everything
from runner.engine.schedule import Schedule
from runner.engine.updater import Updater
from runner.engine.weights import freeze, initialise, load_part, load_weights
from runner.errors import UserError
from runner.task import Task


@dataclass(frozen=True)
class Parts:
    """A stage's objects.

    Args:
        feeds: By names such as "training" and "validation2".
        directions: For each metric that has a best checkpoint, whether higher is better.
        callbacks: Those that the user chose, by slot.
        updater: None unless the run trains.
    """

    plan: Plan
    config: Config
    task: Task
    devices: Devices
    folder: RunFolder
    feeds: Mapping[str, Feed]
    network: Network
    directions: Mapping[str, bool]
    callbacks: Mapping[str, Any]
    updater: Updater | None

    @property
    def higher_is_better(self) -> bool:
        return next(iter(self.directions.values()), False)

    def main_score(self, progress: Progress) -> str | None:
        """The first metric's name, or else the loss's label once that is known."""
        return next(iter(self.directions or progress.bests), None)

    def best_path(self, score: str, progress: Progress) -> Path:
        return self.folder.best(None if score == self.main_score(progress) else score)

    def published_weights(self) -> dict[str, torch.Tensor]:
        weights: dict[str, torch.Tensor] = {}
        for callback in self.callbacks.values():
            weights |= getattr(callback, "published_weights", dict)()
        return weights

    def close(self) -> None:
        for feed in self.feeds.values():
            feed.close()
        for callback in self.callbacks.values():
            if hasattr(callback, "close"):
                callback.close()


def assemble(
    plan: Plan,
    progress: Progress,
    devices: Devices,
    checkpoint: Checkpoint | None,
    part_weights: Sequence[tuple[str, Checkpoint]] = (),
) -> Parts:
    config, task = plan.stages[progress.stage].config, plan.tasks[progress.stage]
    options, datasets = config.options, plan.datasets[progress.stage]
    trains = "training" in datasets
    for warning in task.unused_options(tuple(datasets)):
        warn(warning)

    with console.section("Building the model"):
        seed_everything(int(options.seed))  # so that the first weights do not depend on the data
        model = _build_model(config, checkpoint, part_weights, trains)
        loss = None if options.inference else build(config, "loss")
        module = ModelAndLoss(model, loss, task, _precision(config, devices))
        network = Network(module, devices, trains, freeze(model, options) if trains else [])
        if options.compile:
            _compile(model, devices)
        feeds = {
            slot.data_name: Feed(datasets[slot.data_name], slot, config, task, devices)
            for slot in config.slots_of_kind("dataset")
            if slot.data_name in datasets
        }
        precision = (
            ", in fp16" if options.fp16 else f", autocast to {options.amp}" * bool(options.amp)
        )
        batch_size = next(iter(feeds.values())).batching.per_step
        notice(f"Effective batch size {batch_size} on {devices}{precision}")
    if devices.world.rank:  # or every process would drop out the same units
        seed_everything(int(options.seed) + devices.world.rank)

    directions = {
        name: metric.higher_is_better
        for name, metric in build_metrics(config).items()
        if metric.higher_is_better is not None
    }
    updater = None
    if trains:
        with console.section("Building the optimizer"):
            optimizer = build_optimizer(config, model, network.trained_parameters())
            epochs, steps = plan.schedule_length(progress)
            schedule = Schedule(
                config, optimizer, epochs, steps, next(iter(directions.values()), False)
            )
            updater = Updater(config, network, optimizer, schedule, devices)
            _check_steering(
                config, schedule, validates=any(n.startswith("validation") for n in datasets)
            )
            scheduled = f", {config['scheduler']} by {schedule.unit}" if config["scheduler"] else ""
            notice(f"{config['optimizer']}{scheduled}; {steps:,} steps")

    chosen = [slot.name for slot in config.slots_of_kind("callback") if config[slot.name]]
    callbacks = {slot: build(config, slot) for slot in chosen}
    role = (
        "training" if trains else "inference" if list(datasets) == ["inference"] else "evaluation"
    )
    folder = RunFolder(options.save, config["model"], "profile" if options.profile else role)
    return Parts(
        plan, config, task, devices, folder, feeds, network, directions, callbacks, updater
    )


def _build_model(
    config: Config,
    checkpoint: Checkpoint | None,
    part_weights: Sequence[tuple[str, Checkpoint]],
    trains: bool,
) -> nn.Module:
    model: nn.Module = build(config, "model")
    count = sum(parameter.numel() for parameter in model.parameters())
    notice(f"{config['model']}: {count:,} parameters")
    if checkpoint:
        _load_whole(model, config, checkpoint, trains)
    elif config.options.init:
        initialise(model, config.options.init)
    for part, source in part_weights:
        load_part(model, part, source)
    if count and not (trains or checkpoint or part_weights):
        warn(
            f"{config['model']} has RANDOM WEIGHTS, so its output means nothing. "
            "Load trained ones with --resume or --weights."
        )
    return model


def _load_whole(model: nn.Module, config: Config, checkpoint: Checkpoint, trains: bool) -> None:
    weights = checkpoint.weights
    if trains and checkpoint.is_resumed:  # training goes on from its own, not from an average
        weights = weights | checkpoint.training.get("unpublished", {})
    try:
        load_weights(model, weights)
    except UserError as error:
        recognised = config.task_class.recognise(weights)
        held = checkpoint.config.get("model") or (recognised and recognised.name)
        if held and held != config["model"]:
            raise UserError(
                f"{checkpoint}: it holds {held} weights, which do not fit --model "
                f"{config['model']}; leave out --model, or load a part with --part_weights"
            ) from None
        raise UserError(
            f"{checkpoint}: these weights do not fit {config['model']}; {error}"
        ) from None
    notice(f"Weights from {checkpoint.path} (epoch {checkpoint.epoch})")


def _precision(config: Config, devices: Devices) -> Precision:
    amp = config.options.amp
    if amp and devices.main.type == "cpu":
        warn(f"--amp {amp} is many times slower than fp32 on a CPU that has no {amp} units")
    return "half" if config.options.fp16 else amp or "fp32"


def _compile(model: nn.Module, devices: Devices) -> None:
    if len(devices.gpus) > 1:
        raise UserError("--compile: DataParallel cannot copy a compiled model; start with torchrun")
    try:  # a missing compiler would otherwise show only at the first step
        torch.compile(torch.neg)(torch.ones(2, device=devices.main))
    except RuntimeError as error:
        raise UserError(f"--compile: it does not work here: {str(error).splitlines()[0]}") from None
    model.compile()  # in place, so that the weights keep their names


def _check_steering(config: Config, schedule: Schedule, validates: bool) -> None:
    if config.options.early_stop and not validates:
        raise UserError("--early_stop needs validation, and this run has none")
    if schedule.unit == "metric" and not validates:
        raise UserError(
            f"--scheduler {config['scheduler']} needs validation, and this run has none"
        )
