"""Building one stage's objects. Bad input is found here, before the folder has been touched."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.callbacks.base import Callback
from runner.checkpoint.io import Checkpoint
from runner.checkpoint.model_files import defining_files
from runner.checkpoint.run_dir import RunDir
from runner.components.kinds import EVENTS
from runner.config.config import Config
from runner.config.instantiate import build, speaking_of
from runner.config.strategy_slots import as_main_optimizer
from runner.console import console, notice, warn
from runner.data.loader import Loader
from runner.engine.auxiliary import AuxiliaryModels
from runner.engine.context import Context
from runner.engine.metrics import build_metrics
from runner.engine.plan import Plan
from runner.engine.state import TrainerState
from runner.engine.strategy_setup import set_up
from runner.errors import UserError
from runner.model.loading import build_model, freeze
from runner.model.model_and_loss import ModelAndLoss, Precision, needs_target
from runner.model.parallel import ParallelModel
from runner.optim.optimizer import ScheduledOptimizer, build_optimizer
from runner.optim.scheduler import Schedule
from runner.optim.updater import Updater
from runner.runtime.devices import Devices
from runner.runtime.seeding import seed_everything
from runner.samples import Batch
from runner.task import Task


def build_context(
    plan: Plan,
    state: TrainerState,
    devices: Devices,
    checkpoint: Checkpoint | None,
    part_weights: Sequence[tuple[str, Checkpoint]] = (),
) -> Context:
    config, task = plan.stages[state.stage].config, plan.tasks[state.stage]
    options, datasets = config.options, plan.datasets[state.stage]
    trains = "training" in datasets
    for warning in task.unused_options(tuple(datasets)):
        warn(warning)
    if "inference" in datasets and type(task).writer is Task.writer:
        warn(f"--task {config['task']} has no writer(), so it saves no predictions")
    loaders = {
        slot.data_name: Loader(datasets[slot.data_name], slot, config, task, devices)
        for slot in config.slots_of_kind("dataset")
        if slot.data_name in datasets
    }

    saved = {}
    if options.predictions:
        saved = {
            name: _saved(options.predictions, task, loader) for name, loader in loaders.items()
        }
        parallel_model = ParallelModel(
            ModelAndLoss(nn.Identity(), None, task), devices, trains=False
        )
    else:
        with console.section("Building the model"):
            seed_everything(int(options.seed))  # so that first weights do not depend on the data
            model = build_model(config, devices, checkpoint, part_weights, trains)
            parallel_model = on_devices(model, config, task, devices, trains)
            batch_size = next(iter(loaders.values())).sampler.per_step
            precision = ", in fp16" * options.fp16
            precision += f", autocast to {options.amp}" * bool(options.amp)
            notice(f"Effective batch size {batch_size} on {devices}{precision}")
    if devices.world.rank:  # or every process would drop out the same units
        seed_everything(int(options.seed) + devices.world.rank)

    scored = [loader for name, loader in loaders.items() if name.startswith("validation")]
    directions = score_directions(config, devices, scored)
    chosen = [slot.name for slot in config.slots_of_kind("callback") if config[slot.name]]
    callbacks = {slot: _build_callback(config, slot, devices) for slot in chosen}
    folder = RunDir(options.save, config["model"] or "", _role(config, list(datasets)))
    auxiliary = AuxiliaryModels({"model": parallel_model})
    context = Context(
        plan,
        config,
        task,
        devices,
        folder,
        loaders,
        parallel_model,
        auxiliary,
        directions,
        callbacks,
    )
    if not trains:
        return replace(context, saved_predictions=saved)
    strategy = build(config, "strategy", devices) if config["strategy"] else None
    set_up(strategy, context)
    context = replace(context, strategy=strategy, files=defining_files(config))
    return replace(context, updater=_build_updater(context, state))


def score_directions(config: Config, devices: Devices, scored: Sequence[Loader]) -> dict[str, bool]:
    """For each metric that has a best checkpoint, whether higher is better."""
    directions = {
        name: metric.higher_is_better
        for name, metric in build_metrics(config, devices).items()
        if metric.higher_is_better is not None
    }
    if scored and not needs_target(config.factories["loss"]) and scored[0].example().target is None:
        return {}  # no metric can score it, so the loss picks the best checkpoint
    if config.options.trains and config.metrics and not directions:
        notice("No metric has `higher_is_better`, so the loss picks the best checkpoint")
    return directions


def on_devices(
    model: nn.Module, config: Config, task: Task, devices: Devices, trains: bool
) -> ParallelModel:
    options = config.options
    loss = None if options.inference else build(config, "loss", devices)
    module = ModelAndLoss(model, loss, task, _precision(config, devices))
    parallel_model = ParallelModel(
        module, devices, trains, freeze(model, options) if trains else []
    )
    if options.compile and trains and callable(getattr(config.factories["strategy"], "set_up", 0)):
        warn(f"--compile is left out, since --strategy {config['strategy']} reaches into the model")
    elif options.compile:
        _compile(model, devices)
    return parallel_model


def _saved(folder: Path, task: Task, loader: Loader) -> Callable[[Batch], Any]:
    try:
        return task.saved_predictions(folder, loader.dataset)
    except UserError as error:
        raise UserError(f"--predictions {folder}: {error}") from None


def _build_updater(context: Context, state: TrainerState) -> Updater:
    config, optimizers = context.config, {}
    with console.section("Building the optimizer"):
        for slot in (slot.name for slot in config.slots_of_kind("optimizer")):
            parameters = context.auxiliary.parameters(slot)
            if slot == "optimizer":
                parameters = context.parallel_model.trained_parameters() | parameters
                optimizers[slot] = _optimizing(context, state, config, {slot: slot}, parameters)
            elif parameters:
                view, slots = as_main_optimizer(config, slot)
                with speaking_of(slots):
                    optimizers[slot] = _optimizing(context, state, view, slots, parameters)
        return Updater(config, context.parallel_model, optimizers, context.devices)


def _optimizing(
    context: Context,
    state: TrainerState,
    config: Config,
    slots: Mapping[str, str],
    parameters: Mapping[str, nn.Parameter],
) -> ScheduledOptimizer:
    optimizer = build_optimizer(config, context.parallel_model.module.model, parameters)
    epochs, steps = context.plan.schedule_length(state)
    per_epoch = context.loaders["training"].sampler.steps()
    schedule = Schedule(config, optimizer, epochs, steps, per_epoch, context.steers_upwards)
    follows_score = config.options.early_stop or schedule.unit == "metric"
    if follows_score and not any(name.startswith("validation") for name in context.loaders):
        flag = "early_stop" if config.options.early_stop else "scheduler"
        raise UserError(f"--{flag} {config[flag]} needs validation, and this run has none")
    scheduled = f", {config['scheduler']} by {schedule.unit}" if config["scheduler"] else ""
    whose = f"{slots['optimizer']}: " * (slots["optimizer"] != "optimizer")
    notice(f"{whose}{config['optimizer']}{scheduled}; {steps:,} step{'s' * (steps != 1)}")
    return ScheduledOptimizer(config, slots, parameters, optimizer, schedule)


def _build_callback(config: Config, slot: str, devices: Devices) -> Any:
    callback, events = build(config, slot, devices), (*EVENTS, "close")
    if all(inspect.getattr_static(callback, e, None) in (None, vars(Callback)[e]) for e in events):
        warn(f"--{slot} {config[slot]} is never called; the events are {', '.join(events)}")
    return callback


def _role(config: Config, data_names: list[str]) -> str:
    if config.options.profile:
        return "profile"
    if "training" in data_names:
        return "training"
    return "inference" if data_names == ["inference"] else "evaluation"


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
        cause = " ".join(str(error).partition("\n\n")[0].split())
        raise UserError(f"--compile: it does not work here: {cause:.300}") from None
    model.compile()  # in place, so that the weights keep their names
