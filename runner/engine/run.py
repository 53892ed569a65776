"""One run from start to end: read the inputs, build, make room in the folder, go."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from setproctitle import setproctitle

from runner.callbacks.base import Callbacks
from runner.callbacks.records import Records
from runner.callbacks.screen import Screen, format_scores
from runner.callbacks.tensorboard import TensorBoard
from runner.config.config import Layer
from runner.config.slots import SLOTS
from runner.console import console, notice
from runner.engine.assembly import Parts, assemble
from runner.engine.checkpoints import Checkpoint
from runner.engine.folder import locked
from runner.engine.origin import configure, epochs_done
from runner.engine.scoring import Scorer, output_folders
from runner.engine.signals import deferred_signals
from runner.engine.state import STARTING_FLAGS, Progress, changed_flags, link_aliases, restore_state
from runner.engine.training import Trainer
from runner.errors import UserError


def run(layers: Sequence[Layer]) -> None:
    config, checkpoint = configure(layers)
    setproctitle(str(config.options.save))
    with locked(config.options.save), ExitStack() as cleanup:
        parts = assemble(config, checkpoint)
        for feed in parts.feeds.values():
            cleanup.callback(feed.close)

        progress = Progress(epochs_done(checkpoint, config))
        resumed = checkpoint if parts.updater and checkpoint and checkpoint.is_resumed else None
        if resumed:
            progress = restore_state(parts, resumed, progress.epoch)
        if resumed and parts.folder.has_as_latest(resumed.path):
            _go_on_in_place(parts, resumed, progress)
            callbacks = _open_records(parts, progress, kept_until=progress.step)
        else:
            _start_afresh(parts, checkpoint, progress)
            callbacks = _open_records(parts, progress, kept_until=None)
        cleanup.callback(callbacks.close)
        del checkpoint, resumed  # it can be gigabytes

        _execute(parts, progress, callbacks)
        _say_where(parts, progress)


def _go_on_in_place(parts: Parts, checkpoint: Checkpoint, progress: Progress) -> None:
    link_aliases(parts.folder, progress)  # in case the run was killed before it had made them
    changed = changed_flags(parts, checkpoint)
    if "validation_n_batches" in changed or any(map(SLOTS["validation_dataset"].owns, changed)):
        parts.folder.move_aside([parts.folder.best], "The best checkpoint on the earlier data")
        progress.best = {}
    for flag in STARTING_FLAGS:  # config.yaml repeats the whole run, not its last stretch
        parts.stored_config[flag] = checkpoint.config.get(flag, parts.stored_config[flag])


def _start_afresh(parts: Parts, checkpoint: Checkpoint | None, progress: Progress) -> None:
    source = checkpoint.path.resolve() if checkpoint else None
    moves = parts.folder.make_room(output_folders(parts, progress.epoch))
    if checkpoint:
        moved = (new for old, new in moves.items() if old.resolve() == source)
        parts.stored_config[checkpoint.flag] = str(next(moved, checkpoint.path).absolute())
    progress.last, progress.best = {}, {}
    progress.owes_validation = checkpoint is not None  # loaded weights get a baseline


def _open_records(parts: Parts, progress: Progress, kept_until: int | None) -> Callbacks:
    folder, config, stored = parts.folder.records, parts.config, parts.stored_config
    console.log_to(folder / "log.txt")
    callbacks = Callbacks()
    callbacks.add(Screen(config.options.total_epochs))
    callbacks.add(Records(folder, config, stored, kept_until, progress.owes_validation))
    phases = tuple(phase for phase in parts.feeds if phase != "inference")
    if phases:
        callbacks.add(TensorBoard(folder, parts.task, config.options, stored, phases, kept_until))
    if parts.updater:
        callbacks.scored(progress.last, progress.best)
    return callbacks


def _execute(parts: Parts, progress: Progress, callbacks: Callbacks) -> None:
    try:
        with deferred_signals() as stop:
            scorer = Scorer(parts, callbacks, stop)
            if parts.updater:
                Trainer(parts, progress, scorer, callbacks, stop).train()
            else:
                scorer.validate(progress)
    except torch.OutOfMemoryError:
        raise UserError(
            "the GPU ran out of memory; lower --batch_size or --inference_batch_size, or try --fp16"
        ) from None


def _say_where(parts: Parts, progress: Progress) -> None:
    if parts.updater and progress.best:
        best = progress.best
        notice(f"Best at epoch {best['epoch']}: {format_scores(best['metrics'])}")
    outputs = [] if parts.updater else output_folders(parts, progress.epoch)
    notice(f"Results are in {' and '.join(map(str, outputs or [parts.folder.records]))}")
