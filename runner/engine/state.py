"""How far a run has come, and saving and restoring all that it needs to go on."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from runner.components.text import to_text
from runner.config.config import FALLBACK
from runner.config.slots import DATASET_SLOTS, SLOTS
from runner.console import notice
from runner.engine.assembly import Parts
from runner.engine.checkpoints import Checkpoint, write_checkpoint
from runner.engine.folder import RunFolder
from runner.engine.randomness import random_state, restore_random_state
from runner.errors import RunStopped, UserError
from runner.files import link

#: Flags that say where a run starts, and so differ each time that it is resumed.
STARTING_FLAGS = ("resume", "weights", "start_epoch")


@dataclass
class Progress:
    """A run's place, and its scores so far.

    Args:
        epoch: The last epoch that is complete.
        position: How many samples of the next epoch have been trained on.
        step: How many batches have been trained on in all.
        owes_validation: Whether the present weights are due to be validated.
        last: The latest validation: its metrics, samples, epoch and step.
        best: The best one by the main metric, alike.
    """

    epoch: int = 0
    position: int = 0
    step: int = 0
    owes_validation: bool = False
    last: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] = field(default_factory=dict)


def save_state(parts: Parts, progress: Progress) -> None:
    assert parts.updater
    weights = parts.network.weights()
    tensors = [value for value in weights.values() if isinstance(value, torch.Tensor)]
    trained = parts.network.trained_parameters()
    if any(t.isnan().any() for t in tensors) or not all(t.isfinite().all() for t in trained):
        raise RunStopped(
            f"the weights are not finite after step {progress.step}, so they were not saved; "
            "try a lower --optimizer_lr, or --gradient_clip"
        )
    loss, settings = parts.network.module.loss, parts.config.settings
    main_metric = next(iter(parts.task.metrics()), "score")
    contents = {
        # flownet2-pytorch reads these four.
        "arch": parts.config["model"],
        "epoch": progress.epoch,
        "state_dict": weights,
        f"best_{main_metric}": progress.best.get("metrics", {}).get(main_metric, math.inf),
        "config": parts.stored_config,
        "fallbacks": [slot for slot in DATASET_SLOTS if settings[slot].source == FALLBACK],
        "training": {
            "progress": asdict(progress),
            "updater": parts.updater.state_dict(),
            "loss": loss.state_dict() if isinstance(loss, nn.Module) else {},
            "random": random_state(parts.devices.gpus),
        },
    }
    write_checkpoint(parts.folder.latest, contents)
    link_aliases(parts.folder, progress)


def link_aliases(folder: RunFolder, progress: Progress) -> None:
    link(folder.latest, folder.latest_alias)
    if progress.best.get("step") == progress.step:
        link(folder.latest, folder.best)


def changed_flags(parts: Parts, checkpoint: Checkpoint) -> list[str]:
    return [
        flag
        for flag, value in parts.stored_config.items()
        if flag not in STARTING_FLAGS and checkpoint.config.get(flag, value) != value
    ]


def restore_state(parts: Parts, checkpoint: Checkpoint, epochs_done: int) -> Progress:
    """Put everything back as the checkpoint's run left it, except what flags now change."""
    changed = changed_flags(parts, checkpoint)
    for flag in changed:
        was, now = to_text(checkpoint.config[flag]), to_text(parts.stored_config[flag])
        notice(f"--{flag} was {was} and is now {now}")
    training, loss = checkpoint.training, parts.network.module.loss
    try:
        progress = Progress(**training["progress"])
        restore_random_state(training["random"], parts.devices.gpus)
        if "loss" not in changed and isinstance(loss, nn.Module):
            loss.load_state_dict(training["loss"])
        if "optimizer" not in changed:
            _restore_updater(parts, training["updater"], changed)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{checkpoint}: its training state does not fit this run ({error!r}); "
            "--weights takes the weights alone"
        ) from None
    if progress.epoch != epochs_done:  # --start_epoch says otherwise
        progress.epoch, progress.position = epochs_done, 0
    notice(f"Going on from step {progress.step}")
    return progress


def _restore_updater(parts: Parts, state: dict[str, Any], changed: list[str]) -> None:
    assert parts.updater
    parts.updater.load_state_dict(state)
    # Loading has put the old hyperparameters back, over any that were given anew.
    for flag in filter(SLOTS["optimizer"].owns, changed):
        setting = parts.config.settings[flag]
        for group in parts.updater.optimizer.param_groups:
            group[setting.parameter.name] = setting.value
