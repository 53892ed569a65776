"""One run from start to end: read the inputs, build, make room in the folder, go."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from setproctitle import setproctitle

from runner.callbacks.base import Callback, broadcast_to
from runner.callbacks.screen import format_scores, show_arguments
from runner.checkpoint.download import refuse_if_further
from runner.checkpoint.io import Checkpoint, as_checkpoint
from runner.checkpoint.restore_config import as_command, importing_flags
from runner.checkpoint.run_dir import RunDir, locked
from runner.checkpoint.upload import Uploader, upload_target
from runner.components.discovery import plugins
from runner.components.text import to_text
from runner.config.config import Layer
from runner.config.resolve import upload_in
from runner.config.stages import Stage
from runner.console import console, notice, warn
from runner.engine.build import build_context
from runner.engine.checkpointer import (
    changed_flags,
    note_data,
    repair_aliases,
    restore_state,
    snapshot,
    warn_of_changed_data,
)
from runner.engine.context import Context
from runner.engine.evaluator import Evaluator, output_folders
from runner.engine.plan import make_plan
from runner.engine.prepare_run_dir import forget_other_bests, prepare_run_dir
from runner.engine.profiler import profile
from runner.engine.resume import ResumePoint, find_resume_point
from runner.engine.state import TrainerState, run_is_over
from runner.engine.trainer import Trainer
from runner.errors import UserError, format_names, reporting_out_of_memory
from runner.runtime.devices import choose_devices, set_determinism
from runner.runtime.distributed import World, process_group
from runner.runtime.seeding import get_rng_state, set_rng_state
from runner.runtime.signals import StopRequest, deferred_signals
from runner.samples import map_tensors


@dataclass(frozen=True)
class Result:
    """A finished run.

    Args:
        metrics: The scores of the last validation or inference pass.
        best: Those of the best validation, by the main metric.
        samples: How many samples `metrics` is over.
        epoch: The last epoch that was trained.
        step: The training steps taken in all.
        folder: Where the run's records are.
        checkpoint: The latest checkpoint in the run's folder, if there is one.
        best_checkpoint: Likewise the best.
        outputs: The folders that inference wrote.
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


def run(layers: Sequence[Layer], watchers: Sequence[Callback] = ()) -> Result:
    """`watchers` get the events that the records get, and are no part of the run's config."""
    advice = "lower --batch_size (--accumulate makes up for it) or --inference_batch_size"
    with process_group() as world, reporting_out_of_memory(advice):
        return _run(layers, world, watchers)


def _run(layers: Sequence[Layer], world: World, watchers: Sequence[Callback]) -> Result:
    with ExitStack() as cleanup:
        start = find_resume_point(layers, world)
        _say_plugins()
        state, options = start.state, start.config.options
        url = upload_in(start.config.layers)
        remote = upload_target(url, options.save) if url and world.is_main_process else None
        if remote and (options.resume or not options.trains):
            refuse_if_further(remote, options.save)
        if start.has_finished and start.checkpoint and world.is_main_process:
            folder = RunDir(options.save, start.config["model"], "training")
            repair_aliases(folder, start.checkpoint, start.stages, state)
        if start.is_idle:
            folder = RunDir(options.save, start.config["model"], "training")
            if remote:
                cleanup.enter_context(locked(options.save))
                Uploader(remote, folder).close()
            return result_of(state, next(iter(state.bests), None), folder, [])
        setproctitle(str(options.save))
        if world.is_main_process:
            cleanup.enter_context(locked(options.save))
        context = _set_up(start, world)
        cleanup.callback(lambda: context.close())  # whichever stage's they are by then
        recorders = [*prepare_run_dir(context, start), *watchers]
        recorders += (
            [Uploader(remote, context.folder)] if remote else []
        )  # last, to find all closed
        cleanup.callback(broadcast_to(recorders).close)
        del start  # its checkpoint can be gigabytes

        if options.profile:
            set_determinism(options.deterministic)
            profile(context)
        else:
            with deferred_signals() as stop:
                _run_stage(context, state, recorders, stop)
                while context.updater and not run_is_over(context.plan.stages, state):
                    context = _next_stage(context, state)
                    _run_stage(context, state, recorders, stop)
        return _conclude(context, state)


def _set_up(start: ResumePoint, world: World) -> Context:
    config, state, checkpoint = start.config, start.state, start.checkpoint
    devices = choose_devices(config.options, world)
    plan = make_plan(start.stages, state.stage, devices, checkpoint, _resume_command(start, world))
    show_arguments(plan.stages[state.stage].config, tuple(plan.datasets[state.stage]))
    context = build_context(plan, state, devices, checkpoint, start.part_weights)
    _warn_of_dropped_settings(start.stages)
    if context.updater:
        _rehearse_later_stages(context, state)
        if checkpoint and checkpoint.is_resumed:
            restore_state(context, checkpoint, state)
            _report_changes(context, checkpoint, state)
            warn_of_changed_data(context, checkpoint, state)
            was = checkpoint.training.get("samples_per_step")
            if was != (now := context.loaders["training"].sampler.per_step):
                warn(f"the effective batch size was {was} and is now {now}")
            rate = context.updater.rates()["lr"]
            notice(f"Going on from step {state.step}, at learning rate {rate:.3g}")
    return context


def _warn_of_dropped_settings(stages: Sequence[Stage]) -> None:
    for stage in stages:
        for (slot, source), flags in stage.config.dropped.items():
            warn(
                f"--{slot} {to_text(stage.config[slot])} replaces the {slot} of {source}, so these "
                f"settings there are left out: {format_names(flags)}"
            )


def _resume_command(start: ResumePoint, world: World) -> str:
    config = start.config
    flags = {"resume": [str(config.options.save)], **importing_flags(config.stored(()))}
    flags |= {"no_local_plugins": []} if config.options.no_local_plugins else {}
    flags |= {"upload": [url]} if (url := upload_in(config.layers)) else {}
    if world.size == 1:
        return as_command(flags)
    machines = f"--nnodes {world.size // world.local_size} ... " * (world.size > world.local_size)
    return f"torchrun {machines}--nproc_per_node {world.local_size} -m {as_command(flags)}"


def _rehearse_later_stages(context: Context, state: TrainerState) -> None:
    """Build each and drop it, so that a slip in the last shows before the first."""
    plan, place = context.plan, copy.copy(state)
    alone, randomness = replace(context.devices, world=World()), get_rng_state(context.devices)
    for index in range(state.stage + 1, len(plan.stages)):
        place.begin_stage(plan.stages[index])
        so_far = Checkpoint(
            "",
            Path("the weights so far"),
            context.parallel_model.weights(),
            facts=dict(context.config.facts),
        )
        try:
            with console.muted():
                build_context(plan, place, alone, so_far).close()
        except UserError as error:
            raise UserError(f"stage {index + 1}: {error}") from None
    set_rng_state(randomness, context.devices)


def _next_stage(context: Context, state: TrainerState) -> Context:
    """A new stage is a resume, from a checkpoint that never leaves memory."""
    plan, devices = context.plan, context.devices
    contents = snapshot(context, state, devices.world.gather(get_rng_state(devices)))
    checkpoint = as_checkpoint(
        map_tensors(torch.Tensor.cpu, contents), context.folder.latest, "resume"
    )
    del contents
    context.close()
    context.free_memory()
    state.begin_stage(plan.stages[state.stage + 1])
    with console.section(f"Stage {state.stage + 1} of {len(plan.stages)}"):
        with console.muted(but_warnings=True):
            context = build_context(plan, state, devices, checkpoint)
        restore_state(context, checkpoint, state, new_stage=True)
        _report_changes(context, checkpoint, state)
        forget_other_bests(context, state, checkpoint)
    return context


def _report_changes(context: Context, checkpoint: Checkpoint, state: TrainerState) -> None:
    for flag in changed_flags(context, checkpoint, state):
        was, now = checkpoint.config.get(flag), context.plan.stored[state.stage][flag]
        notice(f"--{flag} was {to_text(was) or 'empty'} and is now {to_text(now) or 'empty'}")


def _run_stage(
    context: Context, state: TrainerState, recorders: list[Callback], stop: StopRequest
) -> None:
    callbacks = broadcast_to([*recorders, *context.callbacks.values()])
    set_determinism(context.config.options.deterministic)
    if context.updater:
        note_data(context, state)
        Trainer(context, state, callbacks, stop).train()
    else:
        Evaluator(context, callbacks, stop).validate(state)


def _say_plugins() -> None:
    if own := [str(plugin) for plugin in plugins() if not (plugin.is_installed or plugin.fault)]:
        notice(f"Imported plugins: {', '.join(own)}")


def _conclude(context: Context, state: TrainerState) -> Result:
    main = context.main_score(state)
    best = state.bests.get(main or "")
    stages = len(context.plan.stages)
    if context.updater and state.stage + 1 < stages and not context.config.options.profile:
        notice(
            f"The run has ended in stage {state.stage + 1} of {stages}; "
            "--stage_steps rehearses them all"
        )
    if context.updater and best:
        notice(f"Best at epoch {best['epoch']}: {format_scores(best['metrics'])}")
    if context.updater and best and best["step"] == 0 and context.folder.latest.exists():
        warn(
            f"no validation beat the starting weights, so {context.folder.best()} holds those; the "
            f"trained ones are in {context.folder.latest}"
        )
    outputs = [] if context.updater else output_folders(context, state.latest_epoch)
    reports = [
        f for f in map(context.folder.report, context.loaders) if f.exists() and not context.updater
    ]
    places = [*(outputs or [context.folder.records]), *reports]
    if context.config.options.inference and not outputs:
        notice(f"No predictions were written; the log is in {context.folder.records}")
    else:
        notice(f"Results are in {' and '.join(map(str, places))}")
    context.devices.world.barrier()  # so that each process finds the same files
    return result_of(state, main, context.folder, outputs)


def result_of(
    state: TrainerState, main_score: str | None, folder: RunDir, outputs: Sequence[Path]
) -> Result:
    scores = state.result(main_score)
    return Result(
        metrics=scores["metrics"],
        best=scores["best"]["metrics"] if scores["best"] else {},
        samples=scores["samples"],
        epoch=state.latest_epoch,
        step=state.step,
        folder=folder.records,
        checkpoint=folder.latest if folder.latest.exists() else None,
        best_checkpoint=folder.best() if folder.best().exists() else None,
        outputs=outputs,
    )
