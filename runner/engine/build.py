"""Building a stage's objects: loaders, model, loss, strategy and optimizers.

Bad input is found here, before anything in the run's folder is touched.
"""

from collections.abc import Mapping, Sequence

from torch import nn

from runner.callbacks.chosen import ChosenCallbacks
from runner.checkpoint.io import Checkpoint
from runner.checkpoint.model_files import read_model_files
from runner.checkpoint.run_dir import RunDir
from runner.config.config import Config
from runner.config.instantiate import build
from runner.console import console, notice, warn
from runner.data.concat import members_of
from runner.data.datasets import make_loader
from runner.data.loader import Loader
from runner.engine.auxiliary import AuxiliaryModels
from runner.engine.best import Criteria
from runner.engine.context import Context, TrainingContext
from runner.engine.metrics import score_directions
from runner.engine.plan import Plan
from runner.engine.state import TrainerState
from runner.engine.strategy_setup import set_up_strategy
from runner.errors import UserError, error_context, pluralize
from runner.hooks import StrategyHooks, hooks_of
from runner.model.loading import build_model
from runner.model.model_and_loss import ModelAndLoss
from runner.model.parallel import ParallelModel, wrap_model
from runner.optim.optimizer import Optimizers, ScheduledOptimizer
from runner.optim.scheduler import MAIN_OPTIMIZER, UNKNOWN_LENGTH
from runner.runtime.devices import Devices, choose_amp
from runner.runtime.seeding import seed_everything
from runner.samples import Phase
from runner.task import Task


def build_context(
    plan: Plan,
    state: TrainerState,
    devices: Devices,
    chosen_callbacks: ChosenCallbacks,
    checkpoint: Checkpoint | None,
    part_weights: Sequence[tuple[str, Checkpoint]] = (),
) -> Context:
    """Build the objects of the current stage, with the checkpoint's weights in the model."""
    config, task = plan.stages[state.stage].config, plan.tasks[state.stage]
    options, datasets = config.options, plan.datasets[state.stage]
    trains = Phase.TRAINING in datasets
    for warning in task.unused_options(tuple(datasets)):
        warn(warning)
    if Phase.INFERENCE in datasets and type(task).writer is Task.writer:
        warn(f"--task {config['task']} has no writer(), so it saves no predictions")
    loaders = {
        slot.data_name: make_loader(datasets[slot.data_name], slot, config, task, devices)
        for slot in config.slots_of_kind("dataset")
        if slot.data_name in datasets
    }

    saved = {}
    if options.predictions:
        with error_context(f"--predictions {options.predictions}"):
            saved = {n: task.saved_predictions(options.predictions, datasets[n]) for n in loaders}
        model = ParallelModel(ModelAndLoss(nn.Identity(), None, task), devices, trains=False)
    else:
        with console.section("Building the model"):
            seed_everything(int(options.seed))  # The initial weights must not depend on the data.
            module = build_model(config, devices, checkpoint, part_weights, trains)
            task.adapt_to_model(
                module, [m for d in datasets.values() for m in members_of(d).values()]
            )
            model = wrap_model(module, config, task, devices, trains)
            if trains and not (config["loss"] or config["strategy"]):
                model.check_own_loss(loaders[Phase.TRAINING].example().to(devices.main))
            _show_batch_size(config, devices, loaders)
    if devices.world.rank:  # Each process needs its own dropout masks.
        seed_everything(int(options.seed) + devices.world.rank)

    validation = [loader for loader in loaders.values() if loader.phase is Phase.VALIDATION]
    directions = score_directions(config, devices, validation)
    callbacks = chosen_callbacks.of_stage(state.stage, config, devices)
    strategy = build(config, "strategy", devices) if trains and config["strategy"] else None
    context = Context(
        plan=plan,
        state=state,
        config=config,
        task=task,
        devices=devices,
        run_dir=RunDir(options.save, config["model"] or "", _role(config, list(datasets))),
        loaders=loaders,
        model=model,
        auxiliary=AuxiliaryModels(model),
        criteria=Criteria(directions, hooks_of(strategy, StrategyHooks)),
        callbacks=callbacks,
        chosen_callbacks=chosen_callbacks,
        strategy=strategy,
        saved_predictions=saved,
    )
    if not trains:
        return context
    set_up_strategy(context)
    files, optimizers = read_model_files(config), _build_optimizers(context)
    return TrainingContext(**vars(context), model_files=files, optimizers=optimizers)


def _show_batch_size(config: Config, devices: Devices, loaders: Mapping[str, Loader]) -> None:
    line = f"Effective batch size {next(iter(loaders.values())).sampler.per_step} on {devices}"
    if config.options.fp16:
        line += ", in fp16"
    if amp := choose_amp(config.options.amp, devices.main):
        line += f", autocast to {amp}"
    notice(line)


def _build_optimizers(context: Context) -> Optimizers:
    """Build the model's optimizer, and each of the strategy's that has something to train."""
    config, model, by_slot = context.config, context.model.model, {}
    length = context.plan.schedule_length(context.state)
    validates = any(loader.phase is Phase.VALIDATION for loader in context.loaders.values())
    follows_progress = context.strategy or hasattr(context.model.module.loss, "training_progressed")
    if length.steps is None and follows_progress:
        warn(f"the strategy or the loss cannot follow the run's progress: {UNKNOWN_LENGTH}")
    with console.section("Building the optimizer"):
        for slot in (slot.name for slot in config.slots_of_kind("optimizer")):
            parameters = context.auxiliary.parameters(slot)
            if slot == MAIN_OPTIMIZER:
                parameters = context.model.trained_parameters() | parameters
            elif not parameters:
                continue
            higher = context.criteria.stage_higher_is_better
            by_slot[slot] = ScheduledOptimizer(config, slot, model, parameters, length, higher)
            scheduler = by_slot[slot].scheduler
            if not validates and (config.options.early_stop or scheduler.unit == "metric"):
                flag = "early_stop" if config.options.early_stop else scheduler.slot
                raise UserError(f"--{flag} {config[flag]} needs validation, and this run has none")
            line = config[slot] if slot == MAIN_OPTIMIZER else f"{slot}: {config[slot]}"
            if scheduler.slot and config[scheduler.slot]:
                line += f", {config[scheduler.slot]} by {scheduler.unit}"
            notice(
                f"{line}; {pluralize(length.steps, 'step')}" if length.steps is not None else line
            )
        return Optimizers(config, by_slot, context.devices)


def _role(config: Config, data_names: list[str]) -> str:
    if config.options.profile:
        return "profile"
    if Phase.TRAINING in data_names:
        return "training"
    return "inference" if data_names == [Phase.INFERENCE] else "evaluation"
