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
from runner.engine.context import Parts
from runner.engine.evaluator import output_folders
from runner.engine.resume import Origin
from runner.engine.state import Progress


def take_over(parts: Parts, origin: Origin) -> list[Callback]:
    """Go on in place from the folder's latest checkpoint, or else move its files aside.

    Returns what keeps the records.
    """
    world, progress, checkpoint = parts.devices.world, origin.progress, origin.checkpoint
    resumed = checkpoint if checkpoint and checkpoint.is_resumed and parts.updater else None
    is_latest = world.leads and resumed is not None and parts.folder.has_as_latest(resumed.path)
    # Under another --start_epoch it would write the same epochs' files again.
    is_latest = is_latest and resumed is not None and resumed.epoch == progress.epoch
    rewind = None
    # Every process has read its inputs by the time that it answers here.
    if world.gather(is_latest and not parts.config.options.profile)[0] and resumed:
        if world.leads:
            link_aliases(parts, progress)  # in case the run was killed before it had made them
        forget_other_bests(parts, progress, resumed)
        for flag in STARTING:  # config.yaml repeats the whole run, not its last stretch
            parts.plan.record_start(
                flag, resumed.config.get(flag, parts.config.settings[flag].parameter.default)
            )
        rewind = Rewind(progress.step, progress.owes_validation or progress.owes_baseline)
    else:
        progress.last, progress.bests = {}, {}
        if parts.updater:  # only training has best checkpoints
            forget_other_bests(parts, progress, resumed)
        else:
            progress.validation_data = _validation_data(parts)
        progress.owes_baseline = bool(checkpoint or origin.part_weights)
        if world.leads:
            _make_room(parts, origin)
    recorders = _open_records(parts, progress, rewind) if world.leads else []
    world.wait_for_all()
    return recorders


def forget_other_bests(parts: Parts, progress: Progress, earlier: Checkpoint | None) -> None:
    """Scores on other data do not compare with those of `earlier`; their checkpoints move aside."""
    changed = changed_flags(parts, earlier, progress) if earlier else []
    slots = filter(None, map(slot_of, changed))
    # With the same flags only the counts are compared: another machine may round differently.
    compared = slice(None) if any(s.base == "validation_dataset" for s in slots) else slice(1)
    before, now = progress.validation_data, _validation_data(parts)
    other = {key for key in now if before.get(key, now[key])[compared] != now[key][compared]}
    main = next(iter(parts.config.options.metrics), None)
    was = next(iter(earlier.config.get("metrics", [])), None) if earlier else main
    if not is_same_choice("metric", was, main):
        other = {*before, *now}  # the files' names depend on which is the main one
    # Within a stage it may have moved on by itself, and the next validation sees to that.
    is_reset = any(flag.startswith("strategy") for flag in changed)
    if is_reset and (among := parts.best_among()) != progress.best_among:
        other, progress.best_among = {*before, *now}, among
    progress.validation_data = before | now

    outdated = [score for score in progress.bests if _prefix_of(score, before) in other]
    paths = [parts.folder.best(score) for score in outdated]
    if "" in other:
        paths += [parts.folder.best()] if outdated else []
        progress.to_beat, progress.stale = math.inf, 0
    if parts.devices.world.leads:
        parts.folder.move_aside(
            paths, "Earlier scores no longer compare; the best checkpoints so far"
        )
    progress.bests = {
        score: best for score, best in progress.bests.items() if score not in outdated
    }


def _prefix_of(score: str, prefixes: Iterable[str]) -> str:
    return max((prefix for prefix in prefixes if score.startswith(prefix)), key=len, default="")


def _validation_data(parts: Parts) -> dict[str, tuple[int, int]]:
    feeds = [feed for name, feed in parts.feeds.items() if name.startswith("validation")]
    own = {
        "" if feed is feeds[0] else f"{feed.name}/": (feed.batching.samples, feed.checksum())
        for feed in feeds
    }
    return parts.devices.world.gather(own)[0]


def _make_room(parts: Parts, origin: Origin) -> None:
    inputs = [origin.checkpoint, *(source for _, source in origin.part_weights)]
    places = {id(source): source.path.resolve() for source in inputs if source}
    outputs = output_folders(parts, origin.progress.latest_epoch)
    if outputs:  # with its siblings, or old pictures would pass for those of the new flow
        stem = parts.folder.output_stem(parts.config.options.name, origin.progress.latest_epoch)
        outputs += sorted(stem.parent.glob(f"{glob.escape(stem.name)}-*"))
    moves = parts.folder.make_room(outputs)
    moved = {old.resolve(): new for old, new in moves.items()}

    def location(source: Checkpoint) -> str:
        return str(moved.get(places[id(source)], source.path).absolute())

    # config.yaml names the very files that were read, wherever they are now.
    first = origin.checkpoint
    if first and first.flag != "pretrained" and not isinstance(parts.config[first.flag], Url):
        parts.plan.record_start(first.flag, location(first))
    sources = [f"{part}=" * bool(part) + location(source) for part, source in origin.part_weights]
    parts.plan.record_start("part_weights", sources)


def _open_records(parts: Parts, progress: Progress, rewind: Rewind | None) -> list[Callback]:
    folder, config, stored = parts.folder.records, parts.config, parts.plan.stored_run()
    console.log_to(folder / "log.txt")
    records = Records(folder, config, stored, rewind)
    if config.options.profile:
        return []
    recorders = [Screen(), records]
    if phases := tuple(name for name in parts.feeds if name != "inference"):
        recorders.append(TensorBoard(folder, parts.task, config.options, stored, phases, rewind))
    if parts.updater:
        records.scored(parts.result(progress))
        recorders.append(Plots(folder))
    return recorders
