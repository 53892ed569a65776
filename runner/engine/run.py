"""One run from start to end: resolve the config, build the objects, and train or evaluate."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from setproctitle import setproctitle
from torch import nn

from runner.callbacks.base import Callback, RunInfo, combine
from runner.callbacks.chosen import ChosenCallbacks
from runner.callbacks.logger import Logger
from runner.callbacks.previews import Previews
from runner.callbacks.screen import show_arguments
from runner.checkpoint.io import Checkpoint
from runner.checkpoint.restore_config import as_command, importing_flags
from runner.checkpoint.run_dir import RunDir, locked
from runner.checkpoint.upload import Uploader, check_upload_not_ahead, upload_target
from runner.components.discovery import plugins
from runner.components.lookup import notice_if_shadowing
from runner.components.text import to_text
from runner.config.config import Config, Layer
from runner.config.objects import copies_of_modules
from runner.config.resolve import resolve_options, upload_in
from runner.console import console, notice, warn
from runner.data.history import history_entry, is_same_data, warn_of_changed_data
from runner.engine import checkpointer
from runner.engine.build import build_context
from runner.engine.context import Context, TrainingContext
from runner.engine.evaluator import Evaluator, output_folders, summarise
from runner.engine.plan import make_plan, run_is_over
from runner.engine.prepare_run_dir import discard_outdated_bests, prepare_run_dir, recorders
from runner.engine.profiler import profile
from runner.engine.resume import ResumePoint, find_resume_point
from runner.engine.state import TrainerState
from runner.engine.summary import show_outcome, show_score_table
from runner.engine.teacher import teacher_facts
from runner.engine.trainer import Trainer
from runner.errors import UserError, error_context, format_names, reporting_out_of_memory
from runner.model.loading import build_model
from runner.runtime.devices import Devices, choose_devices, set_determinism
from runner.runtime.distributed import World, process_group
from runner.runtime.seeding import preserve_rng_state
from runner.runtime.signals import StopRequest, deferred_signals
from runner.samples import Phase, map_tensors
from runner.storage.remote import Remote


@dataclass(frozen=True)
class Result:
    """The outcome of a finished run, which `runner.run` returns.

    Args:
        metrics: The scores of the last validation or inference pass.
        best: The scores of the best validation, by the main metric.
        samples: The number of samples that `metrics` covers.
        epoch: The last epoch that was trained.
        step: The number of training steps.
        folder: The folder with the run's logs.
        checkpoint: The latest checkpoint in the run's folder, if there is one.
        best_checkpoint: The best checkpoint, if there is one.
        outputs: The folders that inference wrote.
        model: The model with its latest weights, in eval mode. A model object that was given is
            this very one. It is None for the resume of a finished run that has nothing to do.
        history: The rows of metrics.jsonl, each with its `phase`, `epoch`, `step` and values.
    """

    metrics: Mapping[str, float]
    best: Mapping[str, float]
    samples: int
    epoch: int
    step: int
    folder: Path
    checkpoint: Path | None
    best_checkpoint: Path | None
    outputs: Sequence[Path]
    model: nn.Module | None = field(default=None, repr=False, compare=False)
    history: Sequence[Mapping[str, Any]] = field(default=(), repr=False, compare=False)


def run(
    layers: Sequence[Layer], extra_callbacks: Sequence[Callback] = (), sweep: str | None = None
) -> Result:
    """Do one run. The `layers` hold its flags, from the command line or from `runner.run`."""
    advice = "lower --batch_size (--accumulate makes up for it) or --inference_batch_size"
    with process_group() as world, reporting_out_of_memory(advice):
        # A function of its own, so that its objects are freed before the process group is.
        return _run(layers, world, extra_callbacks, sweep)


def _run(
    layers: Sequence[Layer], world: World, extra_callbacks: Sequence[Callback], sweep: str | None
) -> Result:
    with ExitStack() as cleanup:
        with suppress(UserError):  # It may be a flag of the task, which is not known yet.
            console.is_quiet = resolve_options(layers, only=["quiet"]).quiet
        start = find_resume_point(layers, world)
        console.is_quiet = start.config.options.quiet
        console.is_verbose = start.config.options.verbose
        _show_plugins(start.config)
        state, options = start.state, start.config.options
        url = upload_in(start.config.layers)
        remote = upload_target(url, options.save) if url and world.is_main_process else None
        if remote and (options.resume or not options.trains):
            check_upload_not_ahead(remote, options.save)
        if start.has_finished and (result := _complete_finished_run(start, world, remote)):
            return result

        setproctitle(str(options.save))
        if world.is_main_process:
            cleanup.enter_context(locked(options.save))
        for given in start.config.objects:
            cleanup.callback(given.unfreeze)
        chosen = ChosenCallbacks()
        loggers: list[Callback] = []
        cleanup.callback(lambda: combine(loggers).close())
        cleanup.callback(chosen.close)
        context = _first_stage(start, world, chosen)
        cleanup.callback(lambda: context.close())  # The lambda sees the last stage's context.
        info = _run_info(context, prepare_run_dir(context, start), sweep)
        loggers += [*recorders(context), *extra_callbacks]
        combine(loggers).run_started(info)
        if remote:  # last, so that the others have closed their files before its final upload
            loggers.append(Uploader(remote, context.run_dir))
        world.barrier()
        stages = context.plan.stages
        del start  # its checkpoint can be gigabytes

        if options.profile and isinstance(context, TrainingContext):
            set_determinism(options.deterministic)
            chosen.start_stage(info)
            combine(context.callbacks.values()).stage_started(info)
            profile(context)
        else:
            with deferred_signals() as stop:
                _run_stage(context, loggers, info, stop)
                while isinstance(context, TrainingContext) and not run_is_over(stages, state):
                    context = _next_stage(context)
                    vars(info).update(context.stage_info())
                    _run_stage(context, loggers, info, stop)
        for loader in context.loaders.values():
            loader.close()
        chosen.close()  # now, so that the outcome is printed after their messages
        return _finish(context)


def _complete_finished_run(start: ResumePoint, world: World, url: Remote | None) -> Result | None:
    """Repair a finished run's checkpoint links. If it has nothing to validate, return a result."""
    assert start.checkpoint
    run_dir = RunDir(start.config.options.save, start.config["model"], "training")
    if world.is_main_process:
        checkpointer.repair_aliases(run_dir, start.checkpoint, start.stages, start.state)
    if not start.is_idle:
        return None
    if url:
        with locked(run_dir.root):
            Uploader(url, run_dir).close()
    result = _result(start.state, next(iter(start.state.best.by_score), None), run_dir, [])
    if start.config.is_object("model"):  # It has to get the weights all the same.
        model = build_model(start.config, Devices(), start.checkpoint, (), trains=False)
        model.eval()
        return replace(result, model=model)
    return result


def _run_info(context: Context, is_resumed: bool, sweep: str | None) -> RunInfo:
    devices = context.devices
    return RunInfo(
        config=context.plan.stored_run(),
        folder=context.run_dir.records,
        rank=devices.world.rank,
        world_size=devices.world.size,
        devices=tuple(torch.device("cuda", gpu) for gpu in devices.gpus) or (devices.main,),
        is_resumed=is_resumed,
        validates_first=context.state.needs_validation,
        sweep=sweep,
        **context.stage_info(),
    )


def _run_stage(context: Context, loggers: list[Callback], info: RunInfo, stop: StopRequest) -> None:
    """Connect the callbacks and `runner.log`, and then train or evaluate one stage."""
    options, world = context.config.options, context.devices.world
    receivers = [*loggers, *context.callbacks.values()]
    if world.is_main_process:
        receivers.append(Previews(context.task, options.validation_frequency, combine(receivers)))
    logger = Logger(combine(receivers), info, world, options.log_image_frequency)
    set_determinism(options.deterministic)
    with logger.collecting():
        context.chosen_callbacks.start_stage(info)
        logger.stage_started(info)
        _train_or_evaluate(context, logger, stop)


def _train_or_evaluate(context: Context, logger: Logger, stop: StopRequest) -> None:
    config, state, callbacks = context.config, context.state, cast(Callback, logger)
    if isinstance(context, TrainingContext):
        stored = context.plan.stored[state.stage]
        entry = history_entry(context.train_loader.dataset, stored, config)
        if not (state.step and state.history and is_same_data(state.history[-1], entry, config)):
            state.history.append(entry)
        Trainer(context, logger, stop).train()
        return
    results = Evaluator(context, callbacks, stop).evaluate()
    state.last_validation = summarise(results, state)
    if validations := [each for each in results if each.phase is Phase.VALIDATION]:
        state.last_validation |= show_score_table(context, validations)
        losses = {each.prefix: each.loss for each in validations}
        state.best.update(state.last_validation, losses, context.criteria)
    callbacks.scored(context.result())


def _first_stage(start: ResumePoint, world: World, chosen: ChosenCallbacks) -> Context:
    """Build the stage that the run starts in, and restore its state if the run is resumed."""
    state, checkpoint = start.state, start.checkpoint
    devices = choose_devices(start.config.options, world)
    command = _resume_command(start.config, world)
    plan = make_plan(
        start.stages, state.stage, devices, checkpoint, command, teacher_facts(start.config)
    )
    show_arguments(plan.stages[state.stage].config, tuple(plan.datasets[state.stage]))
    # Without training there is no fp32 copy from which to restore a given model.
    would_round = start.config.options.fp16 and not start.config.options.trains
    with copies_of_modules() if would_round else nullcontext():
        context = build_context(plan, state, devices, chosen, checkpoint, start.part_weights)
    for stage in start.stages:
        for (slot, source), flags in stage.config.dropped.items():
            warn(
                f"--{slot} {to_text(stage.config[slot])} replaces the {slot} of {source}, so these "
                f"settings there are left out: {format_names(flags)}"
            )
    if isinstance(context, TrainingContext):
        _check_later_stages(context)
        if checkpoint and checkpoint.is_resumed:
            _resume(context, checkpoint)
    return context


def _resume(context: TrainingContext, checkpoint: Checkpoint) -> None:
    checkpointer.restore_state(context, checkpoint)
    changed, loader = _show_changed_flags(context, checkpoint), context.train_loader
    entry = context.state.history[-1] if context.state.history else {}
    fingerprint = checkpoint.training.get("data_fingerprint")
    warn_of_changed_data(loader, context.config, changed, entry, fingerprint)
    was = checkpoint.training.get("samples_per_step")
    if was != loader.sampler.per_step:
        warn(f"the effective batch size was {was} and is now {loader.sampler.per_step}")
    rate = context.optimizers.learning_rates()["lr"]
    notice(f"Going on from step {context.state.step}, at learning rate {rate:.3g}")


def _next_stage(context: TrainingContext) -> TrainingContext:
    """Start the next stage, as a resume from a checkpoint that stays in memory."""
    plan, state, devices = context.plan, context.state, context.devices
    checkpoint = checkpointer.make_checkpoint(context, checkpointer.gather_process_states(context))
    checkpoint = Checkpoint(**map_tensors(torch.Tensor.cpu, vars(checkpoint)))
    context.close()
    context.free_memory()
    state.begin_stage(plan.stages[state.stage + 1])
    with console.section(f"Stage {state.stage + 1} of {len(plan.stages)}"):
        with console.muted(keep_warnings=True):
            new = build_context(plan, state, devices, context.chosen_callbacks, checkpoint)
        assert isinstance(new, TrainingContext)
        checkpointer.restore_state(new, checkpoint, new_stage=True)
        _show_changed_flags(new, checkpoint)
        discard_outdated_bests(new, checkpoint)
    return new


def _check_later_stages(context: Context) -> None:
    """Build each later stage and drop it, so that a mistake in the last shows before the first."""
    plan, state = context.plan, copy.copy(context.state)
    weights, facts = context.model.weights(), dict(context.config.facts)
    so_far = Checkpoint("", Path("the weights so far"), weights, facts=facts)
    with preserve_rng_state(context.devices), console.muted(), copies_of_modules():
        for index in range(state.stage + 1, len(plan.stages)):
            state.begin_stage(plan.stages[index])
            with error_context(f"stage {index + 1}"):
                alone = replace(context.devices, world=World())
                build_context(plan, state, alone, context.chosen_callbacks, so_far).close()


def _resume_command(config: Config, world: World) -> str:
    if config.objects:
        return "call runner.run again with the same objects, and resume=True"
    imports = importing_flags(config.stored(()), config.sources())
    flags = {"resume": [str(config.options.save)], **imports}
    if config.options.no_local_plugins:
        flags["no_local_plugins"] = []
    if url := upload_in(config.layers):
        flags["upload"] = [url]
    if world.size == 1:
        return as_command(flags)
    machines = world.size // world.local_size
    nodes = f"--nnodes {machines} ... " if machines > 1 else ""
    return f"torchrun {nodes}--nproc_per_node {world.local_size} -m {as_command(flags)}"


def _show_plugins(config: Config) -> None:
    """Name the user's plugins, and each chosen component of theirs that hides a built-in one."""
    if own := [str(each) for each in plugins() if not (each.is_installed or each.import_error)]:
        notice(f"Imported plugins: {', '.join(own)}")
    for key in config.sources():
        kind, _, name = key.partition("/")
        notice_if_shadowing(kind, name, config["task"])


def _show_changed_flags(context: Context, checkpoint: Checkpoint) -> list[str]:
    changed = checkpointer.changed_flags(context, checkpoint)
    for flag, was in changed.items():
        now = context.plan.stored[context.state.stage][flag]
        notice(f"--{flag} was {to_text(was) or 'empty'} and is now {to_text(now) or 'empty'}")
    return list(changed)


def _finish(context: Context) -> Result:
    state, run_dir = context.state, context.run_dir
    outputs = [] if context.phase is Phase.TRAINING else output_folders(context)
    show_outcome(context, outputs)
    context.devices.world.barrier()  # Each process must find the same files.
    model = context.model.model
    model.eval()
    return replace(_result(state, context.main_score, run_dir, outputs), model=model)


def _result(state: TrainerState, main: str | None, run_dir: RunDir, outputs: list[Path]) -> Result:
    scores = state.scores(main)
    return Result(
        metrics=scores["metrics"],
        best=scores["best"]["metrics"] if scores["best"] else {},
        samples=scores["samples"],
        epoch=state.latest_epoch,
        step=state.step,
        folder=run_dir.records,
        checkpoint=run_dir.latest if run_dir.latest.exists() else None,
        best_checkpoint=run_dir.best() if run_dir.best().exists() else None,
        outputs=outputs,
    )
