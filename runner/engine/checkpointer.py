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
from runner.checkpoint.run_dir import RunDir, locked
from runner.components.lookup import is_same_choice
from runner.components.signature import parameters_of
from runner.config.config import Config
from runner.config.options import STARTING
from runner.config.stages import Stage, is_schedule_flag
from runner.console import notice, warn
from runner.data.concat import members_of
from runner.data.datasets import labels_of
from runner.engine.context import Context
from runner.engine.state import TrainerState, stage_is_over
from runner.errors import RunStopped, UserError
from runner.runtime.seeding import get_rng_state, set_rng_state
from runner.storage.files import link, writing_to


def snapshot(context: Context, state: TrainerState, randomness: Sequence[Any]) -> dict[str, Any]:
    """A checkpoint's contents. `randomness` is each process's random state."""
    assert context.updater
    weights, published = context.parallel_model.weights(), context.published_weights()
    loss, main = context.parallel_model.module.loss, context.main_score(state) or "score"
    worst = -math.inf if context.higher_is_better else math.inf
    return {
        "runner_format": FORMAT,
        # flownet2-pytorch reads these four.
        "arch": context.config["model"],
        "epoch": state.epoch,
        "state_dict": weights | published,
        f"best_{main}": state.bests[main]["metrics"][main] if main in state.bests else worst,
        "config": context.plan.stored[state.stage],
        "fallbacks": context.config.fallbacks,
        "sources": {k: v for s in context.plan.stages for k, v in s.config.sources().items()},
        "facts": dict(context.config.facts),
        "files": dict(context.files),
        "history": [entry for entry in state.history if entry.get("steps") != 0],
        "scores": state.result(main),
        "training": {
            "config": context.plan.stored_run(),
            "fallbacks": context.plan.stages[0].config.fallbacks,
            "progress": asdict(state),
            "samples_per_step": context.loaders["training"].sampler.per_step,
            "data_fingerprint": context.loaders["training"].fingerprint,
            "unpublished": {name: weights[name] for name in published},
            "updater": context.updater.state_dict(),
            "loss": loss.state_dict() if isinstance(loss, nn.Module) else {},
            "callbacks": {slot: each.state_dict() for slot, each in context.stateful().items()},
            "companions": context.auxiliary.state_dict(),
            "stage_score": context.stage_score,
            "state_family": _family_of(context),
            "random": list(randomness),
        },
    }


def save_state(
    context: Context, state: TrainerState, randomness: Sequence[Any], callbacks: Callback
) -> None:
    tensors = [v for v in context.parallel_model.weights().values() if torch.is_tensor(v)]
    trained = context.parallel_model.trained_parameters().values()
    if any(t.isnan().any() for t in tensors) or not all(t.isfinite().all() for t in trained):
        raise RunStopped(
            f"the weights are not finite after step {state.step}, so they were not saved; "
            "try a lower --optimizer_lr, or --gradient_clip"
        )
    callbacks.saving()
    if context.devices.world.is_main_process and not context.config.options.no_checkpoints:
        write_checkpoint(context.folder.latest, snapshot(context, state, randomness))
        link_aliases(context, state)


def link_aliases(context: Context, state: TrainerState) -> None:
    """Give the latest checkpoint its other names, and delete the epochs that are not kept."""
    folder, keep = context.folder, context.config.options.keep_checkpoints
    main = context.main_score(state)
    for alias in _aliases(folder, context.plan.stages, state, main, context.stage_score):
        link(folder.latest, alias)
    if keep and keep != "all":
        with writing_to(folder.root):
            for path in folder.epoch_files()[:-keep]:
                path.unlink()


def repair_aliases(
    folder: RunDir, checkpoint: Checkpoint, stages: Sequence[Stage], state: TrainerState
) -> None:
    """Make the links that a finished run lacks if it was killed right after its last save."""
    if not (folder.latest.exists() and folder.latest.samefile(checkpoint.path)):
        return
    main, stage_score = checkpoint.scores.get("main"), checkpoint.training.get("stage_score")
    for alias in _aliases(folder, stages, state, main, stage_score):
        if not (alias.exists() and filecmp.cmp(folder.latest, alias)):
            with locked(folder.root):
                link(folder.latest, alias)
            notice(f"Brought {alias} up to date")


def _aliases(
    folder: RunDir,
    stages: Sequence[Stage],
    state: TrainerState,
    main_score: str | None,
    stage_score: str | None,
) -> Iterator[Path]:
    yield folder.latest_alias
    for name, best in state.bests.items():
        if best["step"] == state.step:
            yield folder.best(None if name == main_score else name)
    if (len(stages) > 1 or stage_score) and state.stage_best == state.step:
        yield folder.best(f"stage{state.stage + 1}")
    ends_epoch = not state.position or stage_is_over(stages, state)
    if stages[state.stage].config.options.keep_checkpoints and state.step and ends_epoch:
        yield folder.of_epoch(state.latest_epoch)


def save_elsewhere(context: Context, state: TrainerState) -> Path:
    """Write the checkpoint into a new folder beside the run's, and return that folder."""
    root = context.folder.root.absolute()
    with writing_to(root.parent):
        root.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{root.name}-rescued-", dir=root.parent))
    contents = snapshot(context, state, [get_rng_state(context.devices)])
    write_checkpoint(folder / context.folder.latest.name, contents)
    return folder


def changed_flags(context: Context, checkpoint: Checkpoint, state: TrainerState) -> list[str]:
    """Those whose values differ from the checkpoint's, with the class of each slot that is new."""
    stored, earlier = (
        context.plan.stored[state.stage],
        {context.config.aliases.get(f, f): v for f, v in checkpoint.config.items()},
    )

    def differs(flag: str, value: Any) -> bool:
        if slot := context.config.slots.get(flag):
            return not is_same_choice(slot.kind, earlier.get(flag), value)
        return bool(earlier.get(flag, value) != value)

    return [flag for flag, value in stored.items() if flag not in STARTING and differs(flag, value)]


def _family_of(context: Context) -> str | None:
    family = getattr(context.strategy, "state_family", None)
    return family if isinstance(family, str) else None


def restore_state(
    context: Context, checkpoint: Checkpoint, state: TrainerState, new_stage: bool = False
) -> None:
    """Put everything back as the checkpoint's run left it, but for what flags now change."""
    assert context.updater
    changed, training = changed_flags(context, checkpoint, state), checkpoint.training
    stage, rank = context.plan.stages[state.stage], context.devices.world.rank
    loss = context.parallel_model.module.loss
    rate = context.config.settings.get("optimizer_lr")
    if any(map(is_schedule_flag, changed)) and rate and rate.source != str(checkpoint.path):
        changed.append("optimizer_lr")  # given with a new schedule, it is meant from now on
    try:
        if rank < len(training["random"]):  # there may be more processes than before
            set_rng_state(training["random"][rank], context.devices)
        if "loss" not in changed and isinstance(loss, nn.Module):
            loss.load_state_dict(training["loss"])
        for slot, saved in training["callbacks"].items():
            family = training.get("state_family") if slot == "strategy" else None
            if slot in context.stateful() and (
                slot not in changed or (family and family == _family_of(context))
            ):
                context.stateful()[slot].load_state_dict(copy.deepcopy(saved))
            elif family and any(saved.values()):
                warn(f"the {family} of --strategy {checkpoint.config['strategy']} no longer hold")
        context.updater.load_state_dict(
            training["updater"],
            changed,
            new_optimizer="optimizer" in changed or (new_stage and stage.sets_optimizer),
            new_schedule=new_stage and stage.sets_schedule,
            anew=context.auxiliary.load_state_dict(training.get("companions", {})),
        )
        if training.get("stage_score") != context.stage_score:  # earlier scores do not compare
            state.to_beat, state.stale = math.inf, 0
            for each in context.updater.optimizers.values():
                each.schedule.forget_scores()
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{checkpoint}: its training state does not fit this run ({error!r}); "
            "--weights takes the weights alone"
        ) from None


def note_data(context: Context, state: TrainerState) -> None:
    """Start a new entry in the weights' history, unless the last is of the same data."""
    stored, members = (
        context.plan.stored[state.stage],
        members_of(context.loaders["training"].dataset),
    )
    entry, *others = (_entry(slot, data, stored, context.config) for slot, data in members.items())
    entry |= {"mixed_with": others} if others else {}
    if covers := labels_of(members.values()):
        entry["covers"] = covers
    entry["steps"] = 0
    if not (state.step and state.history and state.history[-1] | {"steps": 0} == entry):
        state.history.append(entry)


def warn_of_changed_data(context: Context, checkpoint: Checkpoint, state: TrainerState) -> None:
    """Warn if the same flags now give other training data than when the checkpoint was saved."""
    loader, config = context.loaders["training"], context.config
    for flag in changed_flags(context, checkpoint, state):
        slot = config.slot_of(flag)
        if (slot and slot.base == "training_dataset") or flag in parameters_of(config.task_class):
            return  # the run has said which flags differ
    stored = checkpoint.training.get("data_fingerprint")
    entry = state.history[-1] if state.history else {}
    samples = sum(each.get("samples", 0) for each in (entry, *entry.get("mixed_with", ())))
    if samples and samples != len(loader.dataset):
        change = f"it had {samples:,} samples and now has {len(loader.dataset):,}"
    elif stored and loader.fingerprint and not _is_close(stored, loader.fingerprint):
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
