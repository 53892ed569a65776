"""Preparing the run's folder: resume in place, or move an earlier run's files aside."""

import glob

from runner.callbacks.base import Callback
from runner.callbacks.plots import Plots
from runner.callbacks.provenance import Provenance
from runner.callbacks.records import Records
from runner.callbacks.screen import Screen
from runner.callbacks.tensorboard import TensorBoard
from runner.checkpoint.io import Checkpoint
from runner.components.lookup import is_same_choice
from runner.components.text import Url
from runner.config.options import STARTING
from runner.config.slots import slot_of
from runner.console import console
from runner.engine.checkpointer import changed_flags, link_aliases
from runner.engine.context import Context
from runner.engine.evaluator import output_folders
from runner.engine.resume import ResumePoint
from runner.samples import Phase


def prepare_run_dir(context: Context, start: ResumePoint) -> bool:
    """Get the folder ready. Return whether the run continues the logs that are in it."""
    world, state, checkpoint = context.devices.world, context.state, start.checkpoint
    run_dir, trains = context.run_dir, context.phase is Phase.TRAINING
    resumed = checkpoint if checkpoint and checkpoint.is_resumed and trains else None
    in_place = False
    if resumed and world.is_main_process and not context.config.options.profile:
        # Under another --start_epoch it would write the same epochs' files again.
        in_place = resumed.epoch == state.epoch and run_dir.is_latest_checkpoint(resumed.path)
    # The gather is also a barrier: every process has read its inputs before any file moves.
    in_place = world.gather(in_place)[0]
    if in_place and resumed:
        if world.is_main_process:
            link_aliases(context)  # in case the run was killed before it had made them
        discard_outdated_bests(context, resumed)
        for flag in STARTING:  # config.yaml describes the whole run, not only this resume
            default = context.config.settings[flag].parameter.default
            context.plan.set_stored(flag, resumed.config.get(flag, default))
    else:
        state.last_validation, state.best.by_score = {}, {}
        if trains:  # only training has best checkpoints
            discard_outdated_bests(context, resumed)
        else:
            state.best.validation_data = _validation_data(context)
        state.baseline_pending = bool(checkpoint or start.part_weights)
        if world.is_main_process:
            _move_earlier_run(context, start)
    if world.is_main_process:
        console.log_to(run_dir.records / "log.txt")
    return in_place


def discard_outdated_bests(context: Context, earlier: Checkpoint | None) -> None:
    """Move aside the best checkpoints whose scores cannot be compared with the coming ones."""
    best, changed = context.state.best, changed_flags(context, earlier) if earlier else {}
    data = _validation_data(context)
    main = next(iter(context.config.options.metrics), None)
    old_main = next(iter(earlier.config.get("metrics", [])), None) if earlier else main
    discard_all = not is_same_choice("metric", old_main, main)  # the files' names depend on it
    # Without a changed flag, the next validation notices a new `best_among` value by itself.
    if any(flag.startswith("strategy") for flag in changed):
        group = context.criteria.strategy.best_among()
        discard_all, best.group = discard_all or group != best.group, group
    # With the same flags only sample counts are compared: another machine may round differently.
    has_new_flags = any(s.phase == Phase.VALIDATION for s in filter(None, map(slot_of, changed)))
    outdated = best.discard_incomparable(data, has_new_flags, discard_all)
    if context.devices.world.is_main_process:
        what = "Earlier scores no longer compare; the best checkpoints so far"
        context.run_dir.archive([context.run_dir.best(suffix) for suffix in outdated], what)


def _validation_data(context: Context) -> dict[str, tuple[int, int]]:
    """Return each validation set's sample count and checksum, by the prefix of its scores."""
    data: dict[str, tuple[int, int]] = {}
    for loader in context.loaders.values():
        if loader.phase is Phase.VALIDATION:
            samples = loader.sampler.samples if loader.sampler.knows_length else 0
            data[f"{loader.name}/" if data else ""] = (samples, loader.checksum())
    return context.devices.world.gather(data)[0]


def _move_earlier_run(context: Context, start: ResumePoint) -> None:
    inputs = [start.checkpoint, *(source for _, source in start.part_weights)]
    resolved = {source.path: source.path.resolve() for source in inputs if source}
    outputs = output_folders(context)
    if outputs:  # with their siblings, or old images would pass for those of the new predictions
        stem = context.run_dir.output_stem(context.config.options.name, context.state.latest_epoch)
        outputs += sorted(stem.parent.glob(f"{glob.escape(stem.name)}-*"))
    moves = context.run_dir.archive_previous_run(outputs)
    moved = {old.resolve(): new for old, new in moves.items()}

    def location(source: Checkpoint) -> str:
        return str(moved.get(resolved[source.path], source.path).absolute())

    # config.yaml names the very files that were read, wherever they are now.
    first = start.checkpoint
    if first and first.flag != "pretrained" and not isinstance(context.config[first.flag], Url):
        context.plan.set_stored(first.flag, location(first))
    parts = [f"{part}={location(s)}" if part else location(s) for part, s in start.part_weights]
    context.plan.set_stored("part_weights", parts)


def recorders(context: Context) -> list[Callback]:
    """Create the built-in callbacks, which show the run and write its logs."""
    if not context.devices.world.is_main_process:
        return []
    if context.config.options.profile:
        return [Records(), Provenance()]
    callbacks = [Screen(), Records(), Provenance()]
    if context.phase is not Phase.INFERENCE:
        callbacks.append(TensorBoard())
    if context.phase is Phase.TRAINING:
        callbacks.append(Plots())
    return callbacks
