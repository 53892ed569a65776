"""How far a run has come, and saving and restoring all that it needs to go on."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from runner.components.text import to_text
from runner.config.config import FALLBACK, Config
from runner.config.slots import DATASET_SLOTS, SLOTS
from runner.console import notice
from runner.engine.checkpoints import Checkpoint, write_checkpoint
from runner.engine.devices import Devices
from runner.engine.folder import RunFolder
from runner.engine.network import Network
from runner.engine.randomness import random_state, restore_random_state
from runner.engine.updater import Updater
from runner.errors import RunStopped, UserError
from runner.files import link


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


@dataclass
class TrainingState:
    """Everything that a checkpoint holds. `stored_config` is the config in plain values."""

    config: Config
    stored_config: dict[str, Any]
    network: Network
    updater: Updater
    progress: Progress
    devices: Devices
    folder: RunFolder
    main_metric: str | None

    def save(self) -> None:
        weights = self.network.weights()
        tensors = [value for value in weights.values() if isinstance(value, torch.Tensor)]
        if any(tensor.isnan().any() for tensor in tensors):
            raise RunStopped(
                f"the weights are not finite after step {self.progress.step}, so they were not "
                "saved; try a lower --optimizer_lr, or --gradient_clip"
            )
        loss = self.network.module.loss
        best = self.progress.best.get("metrics", {}).get(self.main_metric, math.inf)
        contents = {
            # flownet2-pytorch reads these four.
            "arch": self.config["model"],
            "epoch": self.progress.epoch,
            "state_dict": weights,
            f"best_{self.main_metric or 'score'}": best,
            "config": self.stored_config,
            "fallbacks": [s for s in DATASET_SLOTS if self.config.settings[s].source == FALLBACK],
            "training": {
                "progress": asdict(self.progress),
                "updater": self.updater.state_dict(),
                "loss": loss.state_dict() if loss is not None else {},
                "random": random_state(self.devices.gpus),
            },
        }
        write_checkpoint(self.folder.latest, contents)
        self.link_aliases()

    def link_aliases(self) -> None:
        link(self.folder.latest, self.folder.latest_alias)
        if self.progress.best.get("step") == self.progress.step:
            link(self.folder.latest, self.folder.best)

    def restore(self, checkpoint: Checkpoint) -> set[str]:
        """Go on where the checkpoint's run stopped. Returns the flags that differ from its."""
        changed = {
            flag
            for flag, value in self.stored_config.items()
            if flag not in ("resume", "weights", "start_epoch")
            and checkpoint.config.get(flag, value) != value
        }
        for flag in sorted(changed):
            was, now = to_text(checkpoint.config[flag]), to_text(self.stored_config[flag])
            notice(f"--{flag} was {was} and is now {now}")
        try:
            self._restore(checkpoint.training, checkpoint.epoch, changed)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{checkpoint}: its training state does not fit this run ({error!r}); "
                "--weights takes the weights alone"
            ) from None
        return changed

    def _restore(self, training: dict[str, Any], epoch: int, changed: set[str]) -> None:
        stored = Progress(**training["progress"])
        if epoch != self.progress.epoch:  # --start_epoch says otherwise
            stored.epoch, stored.position = self.progress.epoch, 0
        vars(self.progress).update(vars(stored))
        restore_random_state(training["random"], self.devices.gpus)
        if "loss" not in changed and self.network.module.loss is not None:
            self.network.module.loss.load_state_dict(training["loss"])
        if "optimizer" in changed:
            return
        self.updater.load_state_dict(training["updater"])
        # Loading has put the old hyperparameters back, over any that were given anew.
        for flag in filter(SLOTS["optimizer"].owns, changed):
            setting = self.config.settings[flag]
            for group in self.updater.optimizer.param_groups:
                group[setting.parameter.name] = setting.value
