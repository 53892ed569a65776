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
from runner.checkpoint.run_dir import RunFolder, locked
from runner.checkpoint.upload import Mirror, upload_target
from runner.components.discovery import plugins
from runner.components.text import to_text
from runner.config.config import Layer
from runner.config.resolve import upload_in
from runner.config.stages import Stage
from runner.console import console, notice, warn
from runner.engine.build import assemble
from runner.engine.checkpointer import (
    changed_flags,
    note_data,
    repair_aliases,
    restore_state,
    snapshot,
    warn_of_changed_data,
)
from runner.engine.context import Parts
from runner.engine.evaluator import Scorer, output_folders
from runner.engine.plan import make_plan
from runner.engine.prepare_run_dir import forget_other_bests, take_over
from runner.engine.profiler import profile
from runner.engine.resume import Origin, configure
from runner.engine.state import Progress, run_is_over
from runner.engine.trainer import Trainer
from runner.errors import UserError, reporting_out_of_memory, some_names
from runner.runtime.devices import choose_devices, set_determinism
from runner.runtime.distributed import World, joined_world
from runner.runtime.seeding import random_state, restore_random_state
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
    with joined_world() as world, reporting_out_of_memory(advice):
        return _run(layers, world, watchers)


def _run(layers: Sequence[Layer], world: World, watchers: Sequence[Callback]) -> Result:
    with ExitStack() as cleanup:
        origin = configure(layers, world)
        _say_plugins()
        progress, options = origin.progress, origin.config.options
        url = upload_in(origin.config.layers)
        remote = upload_target(url, options.save) if url and world.leads else None
        if remote and (options.resume or not options.trains):
            refuse_if_further(remote, options.save)
        if origin.has_finished and origin.checkpoint and world.leads:
            folder = RunFolder(options.save, origin.config["model"], "training")
            repair_aliases(folder, origin.checkpoint, origin.stages, progress)
        if origin.is_idle:
            folder = RunFolder(options.save, origin.config["model"], "training")
            if remote:
                cleanup.enter_context(locked(options.save))
                Mirror(remote, folder).close()
            return result_of(progress, next(iter(progress.bests), None), folder, [])
        setproctitle(str(options.save))
        if world.leads:
            cleanup.enter_context(locked(options.save))
        parts = _set_up(origin, world)
        cleanup.callback(lambda: parts.close())  # whichever stage's they are by then
        recorders = [*take_over(parts, origin), *watchers]
        recorders += [Mirror(remote, parts.folder)] if remote else []  # last, to find all closed
        cleanup.callback(broadcast_to(recorders).close)
        del origin  # its checkpoint can be gigabytes

        if options.profile:
            set_determinism(options.deterministic)
            profile(parts)
        else:
            with deferred_signals() as stop:
                _run_stage(parts, progress, recorders, stop)
                while parts.updater and not run_is_over(parts.plan.stages, progress):
                    parts = _next_stage(parts, progress)
                    _run_stage(parts, progress, recorders, stop)
        return _conclude(parts, progress)


def _set_up(origin: Origin, world: World) -> Parts:
    config, progress, checkpoint = origin.config, origin.progress, origin.checkpoint
    devices = choose_devices(config.options, world)
    plan = make_plan(
        origin.stages, progress.stage, devices, checkpoint, _resume_command(origin, world)
    )
    show_arguments(plan.stages[progress.stage].config, tuple(plan.datasets[progress.stage]))
    parts = assemble(plan, progress, devices, checkpoint, origin.part_weights)
    _warn_of_dropped_settings(origin.stages)
    if parts.updater:
        _rehearse_later_stages(parts, progress)
        if checkpoint and checkpoint.is_resumed:
            restore_state(parts, checkpoint, progress)
            _report_changes(parts, checkpoint, progress)
            warn_of_changed_data(parts, checkpoint, progress)
            was = checkpoint.training.get("samples_per_step")
            if was != (now := parts.feeds["training"].batching.per_step):
                warn(f"the effective batch size was {was} and is now {now}")
            rate = parts.updater.rates()["lr"]
            notice(f"Going on from step {progress.step}, at learning rate {rate:.3g}")
    return parts


def _warn_of_dropped_settings(stages: Sequence[Stage]) -> None:
    for stage in stages:
        for (slot, source), flags in stage.config.dropped.items():
            warn(
                f"--{slot} {to_text(stage.config[slot])} replaces the {slot} of {source}, so these "
                f"settings there are left out: {some_names(flags)}"
            )


def _resume_command(origin: Origin, world: World) -> str:
    config = origin.config
    flags = {"resume": [str(config.options.save)], **importing_flags(config.stored(()))}
    flags |= {"no_local_plugins": []} if config.options.no_local_plugins else {}
    flags |= {"upload": [url]} if (url := upload_in(config.layers)) else {}
    if world.size == 1:
        return as_command(flags)
    machines = f"--nnodes {world.size // world.local_size} ... " * (world.size > world.local_size)
    return f"torchrun {machines}--nproc_per_node {world.local_size} -m {as_command(flags)}"


def _rehearse_later_stages(parts: Parts, progress: Progress) -> None:
    """Build each and drop it, so that a slip in the last shows before the first."""
    plan, place = parts.plan, copy.copy(progress)
    alone, randomness = replace(parts.devices, world=World()), random_state(parts.devices)
    for index in range(progress.stage + 1, len(plan.stages)):
        place.begin_stage(plan.stages[index])
        so_far = Checkpoint(
            "", Path("the weights so far"), parts.network.weights(), facts=dict(parts.config.facts)
        )
        try:
            with console.muted():
                assemble(plan, place, alone, so_far).close()
        except UserError as error:
            raise UserError(f"stage {index + 1}: {error}") from None
    restore_random_state(randomness, parts.devices)


def _next_stage(parts: Parts, progress: Progress) -> Parts:
    """A new stage is a resume, from a checkpoint that never leaves memory."""
    plan, devices = parts.plan, parts.devices
    state = snapshot(parts, progress, devices.world.gather(random_state(devices)))
    checkpoint = as_checkpoint(map_tensors(torch.Tensor.cpu, state), parts.folder.latest, "resume")
    del state
    parts.close()
    parts.free_memory()
    progress.begin_stage(plan.stages[progress.stage + 1])
    with console.section(f"Stage {progress.stage + 1} of {len(plan.stages)}"):
        with console.muted(but_warnings=True):
            parts = assemble(plan, progress, devices, checkpoint)
        restore_state(parts, checkpoint, progress, new_stage=True)
        _report_changes(parts, checkpoint, progress)
        forget_other_bests(parts, progress, checkpoint)
    return parts


def _report_changes(parts: Parts, checkpoint: Checkpoint, progress: Progress) -> None:
    for flag in changed_flags(parts, checkpoint, progress):
        was, now = checkpoint.config.get(flag), parts.plan.stored[progress.stage][flag]
        notice(f"--{flag} was {to_text(was) or 'empty'} and is now {to_text(now) or 'empty'}")


def _run_stage(
    parts: Parts, progress: Progress, recorders: list[Callback], stop: StopRequest
) -> None:
    callbacks = broadcast_to([*recorders, *parts.callbacks.values()])
    set_determinism(parts.config.options.deterministic)
    if parts.updater:
        note_data(parts, progress)
        Trainer(parts, progress, callbacks, stop).train()
    else:
        Scorer(parts, callbacks, stop).validate(progress)


def _say_plugins() -> None:
    if own := [str(plugin) for plugin in plugins() if not (plugin.is_installed or plugin.fault)]:
        notice(f"Imported plugins: {', '.join(own)}")


def _conclude(parts: Parts, progress: Progress) -> Result:
    main = parts.main_score(progress)
    best = progress.bests.get(main or "")
    stages = len(parts.plan.stages)
    if parts.updater and progress.stage + 1 < stages and not parts.config.options.profile:
        notice(
            f"The run has ended in stage {progress.stage + 1} of {stages}; "
            "--stage_steps rehearses them all"
        )
    if parts.updater and best:
        notice(f"Best at epoch {best['epoch']}: {format_scores(best['metrics'])}")
    if parts.updater and best and best["step"] == 0 and parts.folder.latest.exists():
        warn(
            f"no validation beat the starting weights, so {parts.folder.best()} holds those; the "
            f"trained ones are in {parts.folder.latest}"
        )
    outputs = [] if parts.updater else output_folders(parts, progress.latest_epoch)
    reports = [f for f in map(parts.folder.report, parts.feeds) if f.exists() and not parts.updater]
    places = [*(outputs or [parts.folder.records]), *reports]
    if parts.config.options.inference and not outputs:
        notice(f"No predictions were written; the log is in {parts.folder.records}")
    else:
        notice(f"Results are in {' and '.join(map(str, places))}")
    parts.devices.world.wait_for_all()  # so that each process finds the same files
    return result_of(progress, main, parts.folder, outputs)


def result_of(
    progress: Progress, main_score: str | None, folder: RunFolder, outputs: Sequence[Path]
) -> Result:
    scores = progress.result(main_score)
    return Result(
        metrics=scores["metrics"],
        best=scores["best"]["metrics"] if scores["best"] else {},
        samples=scores["samples"],
        epoch=progress.latest_epoch,
        step=progress.step,
        folder=folder.records,
        checkpoint=folder.latest if folder.latest.exists() else None,
        best_checkpoint=folder.best() if folder.best().exists() else None,
        outputs=outputs,
    )
