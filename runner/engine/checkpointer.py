"""Saving and restoring all that a run needs to go on."""

import copy
import filecmp
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.callbacks.base import Callback
from runner.checkpoint.io import FORMAT, Checkpoint, write_checkpoint
from runner.checkpoint.run_dir import RunFolder, locked
from runner.components.lookup import is_same_choice
from runner.components.signature import parameters_of
from runner.config.config import Config
from runner.config.options import STARTING
from runner.config.stages import Stage, is_schedule_flag
from runner.console import notice, warn
from runner.data.concat import members_of
from runner.data.datasets import labels_of
from runner.engine.context import Parts
from runner.engine.state import Progress, stage_is_over
from runner.errors import RunStopped, UserError
from runner.runtime.seeding import random_state, restore_random_state
from runner.storage.files import link, writing_to


def snapshot(parts: Parts, progress: Progress, randomness: Sequence[Any]) -> dict[str, Any]:
    """A checkpoint's contents. `randomness` is each process's random state."""
    assert parts.updater
    weights, published = parts.network.weights(), parts.published_weights()
    loss, main = parts.network.module.loss, parts.main_score(progress) or "score"
    worst = -math.inf if parts.higher_is_better else math.inf
    return {
        "runner_format": FORMAT,
        # flownet2-pytorch reads these four.
        "arch": parts.config["model"],
        "epoch": progress.epoch,
        "state_dict": weights | published,
        f"best_{main}": progress.bests[main]["metrics"][main] if main in progress.bests else worst,
        "config": parts.plan.stored[progress.stage],
        "fallbacks": parts.config.fallbacks,
        "sources": {k: v for s in parts.plan.stages for k, v in s.config.sources().items()},
        "facts": dict(parts.config.facts),
        "files": dict(parts.files),
        "history": [entry for entry in progress.history if entry.get("steps") != 0],
        "scores": progress.result(main),
        "training": {
            "config": parts.plan.stored_run(),
            "fallbacks": parts.plan.stages[0].config.fallbacks,
            "progress": asdict(progress),
            "samples_per_step": parts.feeds["training"].batching.per_step,
            "data_fingerprint": parts.feeds["training"].fingerprint,
            "unpublished": {name: weights[name] for name in published},
            "updater": parts.updater.state_dict(),
            "loss": loss.state_dict() if isinstance(loss, nn.Module) else {},
            "callbacks": {slot: each.state_dict() for slot, each in parts.stateful().items()},
            "companions": parts.companions.state_dict(),
            "stage_score": parts.stage_score,
            "state_family": _family_of(parts),
            "random": list(randomness),
        },
    }


def save_state(
    parts: Parts, progress: Progress, randomness: Sequence[Any], callbacks: Callback
) -> None:
    state = [value for value in parts.network.weights().values() if torch.is_tensor(value)]
    trained = parts.network.trained_parameters().values()
    if any(t.isnan().any() for t in state) or not all(t.isfinite().all() for t in trained):
        raise RunStopped(
            f"the weights are not finite after step {progress.step}, so they were not saved; "
            "try a lower --optimizer_lr, or --gradient_clip"
        )
    callbacks.saving()
    if parts.devices.world.leads and not parts.config.options.no_checkpoints:
        write_checkpoint(parts.folder.latest, snapshot(parts, progress, randomness))
        link_aliases(parts, progress)


def link_aliases(parts: Parts, progress: Progress) -> None:
    """Give the latest checkpoint its other names, and delete the epochs that are not kept."""
    folder, keep = parts.folder, parts.config.options.keep_checkpoints
    main = parts.main_score(progress)
    for alias in _aliases(folder, parts.plan.stages, progress, main, parts.stage_score):
        link(folder.latest, alias)
    if keep and keep != "all":
        with writing_to(folder.root):
            for path in folder.epoch_files()[:-keep]:
                path.unlink()


def repair_aliases(
    folder: RunFolder, checkpoint: Checkpoint, stages: Sequence[Stage], progress: Progress
) -> None:
    """Make the links that a finished run lacks if it was killed right after its last save."""
    if not (folder.latest.exists() and folder.latest.samefile(checkpoint.path)):
        return
    main, stage_score = checkpoint.scores.get("main"), checkpoint.training.get("stage_score")
    for alias in _aliases(folder, stages, progress, main, stage_score):
        if not (alias.exists() and filecmp.cmp(folder.latest, alias)):
            with locked(folder.root):
                link(folder.latest, alias)
            notice(f"Brought {alias} up to date")


def _aliases(
    folder: RunFolder,
    stages: Sequence[Stage],
    progress: Progress,
    main_score: str | None,
    stage_score: str | None,
) -> Iterator[Path]:
    yield folder.latest_alias
    for name, best in progress.bests.items():
        if best["step"] == progress.step:
            yield folder.best(None if name == main_score else name)
    if (len(stages) > 1 or stage_score) and progress.stage_best == progress.step:
        yield folder.best(f"stage{progress.stage + 1}")
    ends_epoch = not progress.position or stage_is_over(stages, progress)
    if stages[progress.stage].config.options.keep_checkpoints and progress.step and ends_epoch:
        yield folder.of_epoch(progress.latest_epoch)


def save_elsewhere(parts: Parts, progress: Progress) -> Path:
    """Write the checkpoint into a new folder beside the run's, and return that folder."""
    root = parts.folder.root.absolute()
    with writing_to(root.parent):
        root.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{root.name}-rescued-", dir=root.parent))
    contents = snapshot(parts, progress, [random_state(parts.devices)])
    write_checkpoint(folder / parts.folder.latest.name, contents)
    return folder


def changed_flags(parts: Parts, checkpoint: Checkpoint, progress: Progress) -> list[str]:
    """Those whose values differ from the checkpoint's, with the class of each slot that is new."""
    stored, earlier = parts.plan.stored[progress.stage], checkpoint.config

    def differs(flag: str, value: Any) -> bool:
        if slot := parts.config.slots.get(flag):
            return not is_same_choice(slot.kind, earlier.get(flag), value)
        return bool(earlier.get(flag, value) != value)

    return [flag for flag, value in stored.items() if flag not in STARTING and differs(flag, value)]


def _family_of(parts: Parts) -> str | None:
    family = getattr(parts.strategy, "state_family", None)
    return family if isinstance(family, str) else None


def restore_state(
    parts: Parts, checkpoint: Checkpoint, progress: Progress, new_stage: bool = False
) -> None:
    """Put everything back as the checkpoint's run left it, but for what flags now change."""
    assert parts.updater
    changed, training = changed_flags(parts, checkpoint, progress), checkpoint.training
    stage, rank = parts.plan.stages[progress.stage], parts.devices.world.rank
    loss = parts.network.module.loss
    rate = parts.config.settings.get("optimizer_lr")
    if any(map(is_schedule_flag, changed)) and rate and rate.source != str(checkpoint.path):
        changed.append("optimizer_lr")  # given with a new schedule, it is meant from now on
    try:
        if rank < len(training["random"]):  # there may be more processes than before
            restore_random_state(training["random"][rank], parts.devices)
        if "loss" not in changed and isinstance(loss, nn.Module):
            loss.load_state_dict(training["loss"])
        for slot, state in training["callbacks"].items():
            family = training.get("state_family") if slot == "strategy" else None
            if slot in parts.stateful() and (
                slot not in changed or (family and family == _family_of(parts))
            ):
                parts.stateful()[slot].load_state_dict(copy.deepcopy(state))
            elif family and any(state.values()):
                warn(f"the {family} of --strategy {checkpoint.config['strategy']} no longer hold")
        parts.updater.load_state_dict(
            training["updater"],
            changed,
            new_optimizer="optimizer" in changed or (new_stage and stage.sets_optimizer),
            new_schedule=new_stage and stage.sets_schedule,
            anew=parts.companions.load_state_dict(training.get("companions", {})),
        )
        if training.get("stage_score") != parts.stage_score:  # earlier scores do not compare
            progress.to_beat, progress.stale = math.inf, 0
            for each in parts.updater.optimizers.values():
                each.schedule.forget_scores()
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{checkpoint}: its training state does not fit this run ({error!r}); "
            "--weights takes the weights alone"
        ) from None


def note_data(parts: Parts, progress: Progress) -> None:
    """Start a new entry in the weights' history, unless the last is of the same data."""
    stored, members = parts.plan.stored[progress.stage], members_of(parts.feeds["training"].dataset)
    entry, *others = (_entry(slot, data, stored, parts.config) for slot, data in members.items())
    entry |= {"mixed_with": others} if others else {}
    if covers := labels_of(members.values()):
        entry["covers"] = covers
    entry["steps"] = 0
    if not (progress.step and progress.history and progress.history[-1] | {"steps": 0} == entry):
        progress.history.append(entry)


def warn_of_changed_data(parts: Parts, checkpoint: Checkpoint, progress: Progress) -> None:
    """Warn if the same flags now give other training data than when the checkpoint was saved."""
    feed, config = parts.feeds["training"], parts.config
    for flag in changed_flags(parts, checkpoint, progress):
        slot = config.slot_of(flag)
        if (slot and slot.base == "training_dataset") or flag in parameters_of(config.task_class):
            return  # the run has said which flags differ
    stored = checkpoint.training.get("data_fingerprint")
    entry = progress.history[-1] if progress.history else {}
    samples = sum(each.get("samples", 0) for each in (entry, *entry.get("mixed_with", ())))
    if samples and samples != len(feed.dataset):
        change = f"it had {samples:,} samples and now has {len(feed.dataset):,}"
    elif stored and feed.fingerprint and not _is_close(stored, feed.fingerprint):
        change = "its samples differ"
    else:
        return
    warn(f"the training data has changed since the checkpoint was saved: {change}")


def _is_close(first: list[float], second: list[float]) -> bool:
    """Not equal, since another machine may round differently."""
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-3, equal_nan=True)


def _entry(slot: str, dataset: Any, stored: Mapping[str, Any], config: Config) -> dict[str, Any]:
    prefix = f"{slot}_"
    parameters = {f.removeprefix(prefix): v for f, v in stored.items() if f.startswith(prefix)}
    for name in getattr(dataset, "training_only", ()):  # a dozen zeros would hide the rest
        if name in parameters and not config.settings[prefix + name].changed:
            del parameters[name]
    return {"dataset": stored[slot], "parameters": parameters, "samples": len(dataset)}
