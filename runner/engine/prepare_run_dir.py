"""Getting the folder ready for a run, once its inputs have been read."""

import glob
import math
from collections.abc import Iterable

from runner.callbacks.base import Callback
from runner.callbacks.plots import Plots
from runner.callbacks.records import Records, Rewind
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
from runner.engine.state import TrainerState


def prepare_run_dir(context: Context, start: ResumePoint) -> list[Callback]:
    """Go on in place from the folder's latest checkpoint, or else move its files aside.

    Returns what keeps the records.
    """
    world, state, checkpoint = context.devices.world, start.state, start.checkpoint
    resumed = checkpoint if checkpoint and checkpoint.is_resumed and context.updater else None
    is_latest = (
        world.is_main_process and resumed is not None and context.folder.has_as_latest(resumed.path)
    )
    # Under another --start_epoch it would write the same epochs' files again.
    is_latest = is_latest and resumed is not None and resumed.epoch == state.epoch
    rewind = None
    # Every process has read its inputs by the time that it answers here.
    if world.gather(is_latest and not context.config.options.profile)[0] and resumed:
        if world.is_main_process:
            link_aliases(context, state)  # in case the run was killed before it had made them
        forget_other_bests(context, state, resumed)
        for flag in STARTING:  # config.yaml repeats the whole run, not its last stretch
            context.plan.record_start(
                flag, resumed.config.get(flag, context.config.settings[flag].parameter.default)
            )
        rewind = Rewind(state.step, state.owes_validation or state.owes_baseline)
    else:
        state.last, state.bests = {}, {}
        if context.updater:  # only training has best checkpoints
            forget_other_bests(context, state, resumed)
        else:
            state.validation_data = _validation_data(context)
        state.owes_baseline = bool(checkpoint or start.part_weights)
        if world.is_main_process:
            _make_room(context, start)
    recorders = _open_records(context, state, rewind) if world.is_main_process else []
    world.barrier()
    return recorders


def forget_other_bests(context: Context, state: TrainerState, earlier: Checkpoint | None) -> None:
    """Scores on other data do not compare with those of `earlier`; their checkpoints move aside."""
    changed = changed_flags(context, earlier, state) if earlier else []
    slots = filter(None, map(slot_of, changed))
    # With the same flags only the counts are compared: another machine may round differently.
    compared = slice(None) if any(s.base == "validation_dataset" for s in slots) else slice(1)
    before, now = state.validation_data, _validation_data(context)
    other = {key for key in now if before.get(key, now[key])[compared] != now[key][compared]}
    main = next(iter(context.config.options.metrics), None)
    was = next(iter(earlier.config.get("metrics", [])), None) if earlier else main
    if not is_same_choice("metric", was, main):
        other = {*before, *now}  # the files' names depend on which is the main one
    # Within a stage it may have moved on by itself, and the next validation sees to that.
    is_reset = any(flag.startswith("strategy") for flag in changed)
    if is_reset and (among := context.best_among()) != state.best_among:
        other, state.best_among = {*before, *now}, among
    state.validation_data = before | now

    outdated = [score for score in state.bests if _prefix_of(score, before) in other]
    paths = [context.folder.best(score) for score in outdated]
    if "" in other:
        paths += [context.folder.best()] if outdated else []
        state.to_beat, state.stale = math.inf, 0
    if context.devices.world.is_main_process:
        context.folder.move_aside(
            paths, "Earlier scores no longer compare; the best checkpoints so far"
        )
    state.bests = {score: best for score, best in state.bests.items() if score not in outdated}


def _prefix_of(score: str, prefixes: Iterable[str]) -> str:
    return max((prefix for prefix in prefixes if score.startswith(prefix)), key=len, default="")


def _validation_data(context: Context) -> dict[str, tuple[int, int]]:
    loaders = [loader for name, loader in context.loaders.items() if name.startswith("validation")]
    own = {
        "" if loader is loaders[0] else f"{loader.name}/": (
            loader.sampler.samples,
            loader.checksum(),
        )
        for loader in loaders
    }
    return context.devices.world.gather(own)[0]


def _make_room(context: Context, start: ResumePoint) -> None:
    inputs = [start.checkpoint, *(source for _, source in start.part_weights)]
    places = {id(source): source.path.resolve() for source in inputs if source}
    outputs = output_folders(context, start.state.latest_epoch)
    if outputs:  # with its siblings, or old pictures would pass for those of the new flow
        stem = context.folder.output_stem(context.config.options.name, start.state.latest_epoch)
        outputs += sorted(stem.parent.glob(f"{glob.escape(stem.name)}-*"))
    moves = context.folder.make_room(outputs)
    moved = {old.resolve(): new for old, new in moves.items()}

    def location(source: Checkpoint) -> str:
        return str(moved.get(places[id(source)], source.path).absolute())

    # config.yaml names the very files that were read, wherever they are now.
    first = start.checkpoint
    if first and first.flag != "pretrained" and not isinstance(context.config[first.flag], Url):
        context.plan.record_start(first.flag, location(first))
    sources = [f"{part}=" * bool(part) + location(source) for part, source in start.part_weights]
    context.plan.record_start("part_weights", sources)


def _open_records(context: Context, state: TrainerState, rewind: Rewind | None) -> list[Callback]:
    folder, config, stored = context.folder.records, context.config, context.plan.stored_run()
    console.log_to(folder / "log.txt")
    records = Records(folder, config, stored, rewind)
    if config.options.profile:
        return []
    recorders = [Screen(), records]
    if phases := tuple(name for name in context.loaders if name != "inference"):
        recorders.append(TensorBoard(folder, context.task, config.options, stored, phases, rewind))
    if context.updater:
        records.scored(context.result(state))
        recorders.append(Plots(folder))
    return recorders
