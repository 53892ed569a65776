"""Saving a training run's whole state as a checkpoint, and restoring it for an exact resume."""

import copy
import filecmp
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.callbacks.base import Callback
from runner.checkpoint.io import Checkpoint, TrainingEntry, write_checkpoint
from runner.checkpoint.run_dir import RunDir, locked
from runner.components.lookup import is_same_choice
from runner.config.options import STARTING, YIELD_TO_TASK, Options
from runner.config.stages import Stage, is_schedule_flag
from runner.console import notice, warn
from runner.engine.context import Context, TrainingContext
from runner.engine.plan import stage_is_over
from runner.engine.state import TrainerState
from runner.errors import RunStopped, UserError
from runner.runtime.seeding import get_rng_state, set_rng_state
from runner.storage.files import link, writing_to


def gather_process_states(context: TrainingContext) -> list[dict[str, Any]]:
    """Collect what differs between processes: the RNG state, and the position in a stream."""
    return context.devices.world.gather(_process_state(context))


def _process_state(context: TrainingContext) -> dict[str, Any]:
    stream = context.train_loader.state_dict()
    return get_rng_state(context.devices) | ({"stream": stream} if stream else {})


def make_checkpoint(context: TrainingContext, process_states: list[dict[str, Any]]) -> Checkpoint:
    """Collect what a resume needs, without copying. `TrainingEntry` explains the stored keys."""
    state, plan, loss = context.state, context.plan, context.model.module.loss
    weights, published = context.model.weights(), context.published_weights()
    main = context.main_score or "score"
    best = -math.inf if context.criteria.higher_is_better else math.inf
    if main in state.best.by_score:
        best = state.best.by_score[main]["metrics"][main]
    return Checkpoint(
        flag="resume",
        path=context.run_dir.latest,
        weights=weights | published,
        epoch=state.epoch,
        best={main: best},
        config=plan.stored[state.stage],
        fallbacks=context.config.fallbacks,
        sources={k: v for stage in plan.stages for k, v in stage.config.sources().items()},
        facts=dict(context.config.facts),
        files=dict(context.model_files),
        history=[entry for entry in state.history if entry.get("steps") != 0],
        scores=state.scores(main),
        training=TrainingEntry(
            config=plan.stored_run(),
            fallbacks=plan.stages[0].config.fallbacks,
            progress=state.to_stored(),
            samples_per_step=context.train_loader.sampler.per_step,
            data_fingerprint=context.train_loader.fingerprint,
            unpublished={name: weights[name] for name in published},
            updater=context.optimizers.state_dict(),
            loss=loss.state_dict() if isinstance(loss, nn.Module) else {},
            callbacks={slot: each.state_dict() for slot, each in _stateful(context).items()},
            companions=context.auxiliary.state_dict(),
            stage_score=context.criteria.stage_score,
            state_family=_state_family(context),
            random=process_states,
        ),
    )


def save_checkpoint(
    context: TrainingContext, process_states: list[dict[str, Any]], callbacks: Callback
) -> None:
    """Write the latest checkpoint, and link it as the best if it is. NaN weights are refused."""
    tensors = [value for value in context.model.weights().values() if torch.is_tensor(value)]
    trained = context.model.trained_parameters().values()
    if any(t.isnan().any() for t in tensors) or not all(t.isfinite().all() for t in trained):
        raise RunStopped(
            f"the weights are not finite after step {context.state.step}, so they were not saved; "
            "try a lower --optimizer_lr, or --gradient_clip"
        )
    callbacks.saving()
    if context.devices.world.is_main_process and not context.config.options.no_checkpoints:
        write_checkpoint(make_checkpoint(context, process_states))
        link_aliases(context)


def save_elsewhere(context: TrainingContext) -> Path:
    """Write the checkpoint into a new folder beside the run's, and return that folder."""
    root = context.run_dir.root.absolute()
    with writing_to(root.parent):
        root.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{root.name}-rescued-", dir=root.parent))
    checkpoint = make_checkpoint(context, [_process_state(context)])
    write_checkpoint(replace(checkpoint, path=folder / checkpoint.path.name))
    return folder


def link_aliases(context: Context) -> None:
    """Link the latest checkpoint under its other names (best, epoch), and delete old epochs."""
    run_dir, keep = context.run_dir, context.config.options.keep_checkpoints
    scores = (context.main_score, context.criteria.stage_score)
    for alias in _aliases(run_dir, context.plan.stages, context.state, *scores):
        link(run_dir.latest, alias)
    if keep and keep != "all":
        with writing_to(run_dir.root):
            for path in run_dir.epoch_files()[:-keep]:
                path.unlink()


def repair_aliases(
    run_dir: RunDir, checkpoint: Checkpoint, stages: Sequence[Stage], state: TrainerState
) -> None:
    """Make the links that a finished run lacks if it was killed right after its last save."""
    if not (run_dir.latest.exists() and run_dir.latest.samefile(checkpoint.path)):
        return
    main, stage_score = checkpoint.scores.get("main"), checkpoint.training.get("stage_score")
    for alias in _aliases(run_dir, stages, state, main, stage_score):
        if not (alias.exists() and filecmp.cmp(run_dir.latest, alias)):
            with locked(run_dir.root):
                link(run_dir.latest, alias)
            notice(f"Brought {alias} up to date")


def _aliases(
    run_dir: RunDir,
    stages: Sequence[Stage],
    state: TrainerState,
    main_score: str | None,
    stage_score: str | None,
) -> Iterator[Path]:
    yield run_dir.latest_alias
    for suffix in state.best.checkpoint_suffixes(state.step, main_score):
        yield run_dir.best(suffix)
    if (len(stages) > 1 or stage_score) and state.best.best_step == state.step:
        yield run_dir.best(f"stage{state.stage + 1}")
    ends_epoch = not state.samples_in_epoch or stage_is_over(stages, state)
    if stages[state.stage].config.options.keep_checkpoints and state.step and ends_epoch:
        yield run_dir.epoch_checkpoint(state.latest_epoch)


def changed_flags(context: Context, checkpoint: Checkpoint) -> dict[str, Any]:
    """Find the flags whose values differ from the checkpoint's, and return their old values."""
    config, changed = context.config, {}
    before = {config.aliases.get(flag, flag): value for flag, value in checkpoint.config.items()}
    for flag, value in context.plan.stored[context.state.stage].items():
        if flag in config.slots or flag == "task":
            kind = config.slots[flag].kind if flag in config.slots else flag
            differs = not is_same_choice(kind, before.get(flag), value)
        else:
            # Older checkpoints lack the newer flags, which then had their defaults.
            default = getattr(Options, flag) if flag in YIELD_TO_TASK else value
            differs = flag not in STARTING and before.get(flag, default) != value
        if differs:
            changed[flag] = before.get(flag)
    return changed


def restore_state(
    context: TrainingContext, checkpoint: Checkpoint, new_stage: bool = False
) -> None:
    """Restore the RNG, loss, callbacks, strategy and optimizers, except what flags now change."""
    changed, training = list(changed_flags(context, checkpoint)), checkpoint.training
    stage, rank = context.plan.stages[context.state.stage], context.devices.world.rank
    loss, stateful = context.model.module.loss, _stateful(context)
    rate = context.config.settings.get("optimizer_lr")
    if any(map(is_schedule_flag, changed)) and rate and rate.source != str(checkpoint.path):
        changed.append("optimizer_lr")  # given with a new schedule, it is meant from now on
    try:
        if rank < len(training["random"]):  # there may be more processes than before
            set_rng_state(training["random"][rank], context.devices)
        own = training["random"][min(rank, len(training["random"]) - 1)]
        if "stream" in own and not any(flag.startswith("training_dataset") for flag in changed):
            context.train_loader.load_state_dict(own["stream"])
        if "loss" not in changed and isinstance(loss, nn.Module):
            loss.load_state_dict(training["loss"])
        for slot, saved in training["callbacks"].items():
            family = training.get("state_family") if slot == "strategy" else None
            is_compatible = slot not in changed or (family and family == _state_family(context))
            if new_stage and context.chosen_callbacks.is_kept(context.state.stage, slot):
                continue
            if slot in stateful and is_compatible:
                stateful[slot].load_state_dict(copy.deepcopy(saved))
            elif family and any(saved.values()):
                warn(f"the {family} of --strategy {checkpoint.config['strategy']} no longer hold")
        context.optimizers.load_state_dict(
            training["updater"],
            changed,
            new_optimizer=new_stage and stage.sets_optimizer,
            new_schedule=new_stage and stage.sets_schedule,
            replaced=context.auxiliary.load_state_dict(training.get("companions", {})),
        )
        if training.get("stage_score") != context.criteria.stage_score:  # not comparable
            context.state.best.reset_patience()
            for scheduler in context.optimizers.schedulers:
                scheduler.forget_scores()
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{checkpoint}: its training state does not fit this run ({error!r}); "
            "--weights takes the weights alone"
        ) from None


def _stateful(context: Context) -> dict[str, Any]:
    """Return the callbacks and the strategy that have a `state_dict`, by slot."""
    chosen = {**context.callbacks, "strategy": context.strategy}
    return {slot: each for slot, each in chosen.items() if hasattr(each, "state_dict")}


def _state_family(context: Context) -> str | None:
    family = context.criteria.strategy.state_family
    return family if isinstance(family, str) else None
