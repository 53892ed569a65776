"""Learning rate schedules: `--scheduler`, or flownet2-pytorch's division every N steps."""

import copy
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

from torch.optim import Optimizer, lr_scheduler

from runner.components.signature import REQUIRED, parameters_of
from runner.config.config import Config
from runner.config.instantiate import build
from runner.config.stages import is_schedule_flag
from runner.errors import UserError
from runner.hooks import SchedulerHooks, hooks_of

#: The slot of the model's optimizer.
MAIN_OPTIMIZER = "optimizer"
MIN_DIVIDED_LR = 1e-6
UNKNOWN_LENGTH = "the stream has no __len__; give --train_n_batches, or else --total_steps"
#: What schedulers write into an optimizer's groups, besides the rate and the momentum.
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")


class TrainingLength(NamedTuple):
    """The epochs and steps that a schedule spans, and the steps in the current stage's epoch.

    With a stream of unknown length, some of them are None.
    """

    epochs: int | None
    steps: int | None
    steps_per_epoch: int | None


def scheduler_slot(config: Config, optimizer_slot: str) -> str:
    """Return the slot of an optimizer's scheduler, or "" if a strategy declares none for it."""
    if optimizer_slot == MAIN_OPTIMIZER:
        return "scheduler"
    return next((s.name for s in config.slots.values() if s.schedules == optimizer_slot), "")


class Scheduler:
    """Steps one optimizer's learning rate scheduler at the right times, and resumes it.

    Its `unit` says when: after each "step", after each "epoch", or with each validation "metric".
    """

    def __init__(
        self,
        config: Config,
        optimizer_slot: str,
        optimizer: Optimizer,
        length: TrainingLength,
        higher_is_better: bool,
    ) -> None:
        self._config, self._optimizer_slot, self._optimizer = config, optimizer_slot, optimizer
        self.slot = scheduler_slot(config, optimizer_slot)
        self._factory = config.factories.get(self.slot)
        self._is_main = (
            optimizer_slot == MAIN_OPTIMIZER
        )  # the --schedule_* flags apply only to the model's
        self._higher_is_better = higher_is_better
        self.unit = self._find_unit()
        self._steps_per_epoch = 1 if self.unit == "epoch" else length.steps_per_epoch
        spanned = length.epochs if self.unit == "epoch" else length.steps
        self._length = None if spanned is None else max(spanned, 1)
        self._counts = {"step": 0, "epoch": 0}
        self._scheduler = self._build()
        if type(self._scheduler).__module__.startswith("torch.") and self.unit != "metric":
            try:
                self._advance()  # some settings fail only here, which may be an epoch away
            except (ArithmeticError, ValueError) as error:
                chosen = f"--{self.slot} {config[self.slot]}"
                raise UserError(f"{chosen}: its step fails: {error}") from None
            self.reset()

    def step(self, unit: str = "step") -> None:
        """Count one finished "step" or "epoch", and change the learning rate if that is due."""
        self._counts[unit] += 1
        if self._scheduler and unit == self.unit:
            self._advance()
        frequency = self._config.options.schedule_lr_frequency
        if self._is_main and unit == "step" and frequency and self._counts[unit] % frequency == 0:
            for group in self._optimizer.param_groups:
                divided = group["lr"] / self._config.options.schedule_lr_fraction
                group["lr"] = max(divided, min(group["lr"], MIN_DIVIDED_LR))

    def step_on_score(self, score: float) -> None:
        """Pass a validation score to a scheduler such as ReduceLROnPlateau."""
        if self.unit == "metric":
            self._scheduler.step(score)

    def forget_scores(self) -> None:
        """Clear a plateau scheduler's best score. The learning rate stays as it is."""
        if self.unit == "metric":
            self._scheduler = self._build()

    def reset(self) -> None:
        """Go back to the start of the schedule, and to the optimizer's initial rate."""
        defaults = self._optimizer.defaults
        for group in self._optimizer.param_groups:
            for key in _SCHEDULER_KEYS:
                group.pop(key, None)
            group.update({k: defaults[k] for k in ("lr", "momentum", "betas") if k in defaults})
        self._counts = {"step": 0, "epoch": 0}
        self._scheduler = self._build()

    def state_dict(self) -> dict[str, Any]:
        scheduler = self._scheduler.state_dict() if self._scheduler else {}
        shape = {"length": self._length, "groups": len(self._optimizer.param_groups)}
        return {"counts": dict(self._counts), "scheduler": scheduler, **shape}

    def load_state_dict(self, state: dict[str, Any], changed: Collection[str]) -> None:
        """Restore the schedule after the optimizer. `changed` are the flags with new values."""
        new_rate = f"{self._optimizer_slot}_lr" in changed
        new_optimizer = self._optimizer_slot in changed
        spans_run = self._scheduler and self._injected().keys() & {"total_steps", "T_max"}
        is_unchanged = not (
            new_optimizer
            or state["groups"] != len(self._optimizer.param_groups)
            or any(map(self._owns, changed))
            or (spans_run and state["length"] != self._length)
        )
        can_replay = bool(self._scheduler) and self.unit != "metric"
        if is_unchanged and not (new_rate and can_replay):
            if self._scheduler:
                self._scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
        elif can_replay or (new_optimizer and not new_rate):
            # Replay the schedule, as if the run had had the new settings from the start.
            self.reset()
            for _ in range(state["counts"].get(self.unit, 0)):
                self.step(self.unit)
            if self.slot not in changed:
                hooks_of(self._scheduler, SchedulerHooks).keep_place(state["scheduler"])
        elif self.slot in changed:  # the old scheduler may have brought the rate down to zero
            self.reset()
        self._counts = dict(state["counts"])

    def _owns(self, flag: str) -> bool:
        if self._is_main:
            return is_schedule_flag(flag)
        return bool(self.slot) and self._config.slots[self.slot].owns(flag)

    def _advance(self) -> None:
        # OneCycleLR raises past its end, where a shortened run may stand.
        if "total_steps" in self._injected() and self._scheduler.last_epoch >= self._length:
            return
        with warnings.catch_warnings():  # torch cannot tell that a resumed optimizer has stepped
            warnings.filterwarnings("ignore", "Detected call of")
            self._scheduler.step()

    def _injected(self) -> dict[str, Any]:
        """Return the constructor arguments that come from the run rather than from flags."""
        assert self._factory
        offered: dict[str, Any] = {"optimizer": self._optimizer, "total_steps": self._length}
        offered["steps_per_epoch"] = self._steps_per_epoch
        t_max = self._config.settings.get(f"{self.slot}_T_max")
        if t_max and t_max.value is REQUIRED:
            offered["T_max"] = self._length
        mode = self._config.settings.get(f"{self.slot}_mode")
        if mode and self.unit == "metric" and not mode.changed:
            offered["mode"] = "max" if self._higher_is_better else "min"
        injected = {name: v for name, v in offered.items() if name in parameters_of(self._factory)}
        if "total_steps" in injected and injected.get("steps_per_epoch", 1) is None:
            del injected["steps_per_epoch"]  # OneCycleLR needs only one of the two.
        if None in injected.values():
            chosen = f"--{self.slot} {self._config[self.slot]}"
            raise UserError(f"{chosen} needs the run's length in {self.unit}s: {UNKNOWN_LENGTH}")
        return injected

    def _build(self) -> Any:
        return build(self._config, self.slot, **self._injected()) if self._factory else None

    def _find_unit(self) -> str:
        factory = self._factory
        if factory is None:
            return "step"
        kind = factory if isinstance(factory, type) else object
        unit = "epoch"  # as torch documents for most of its schedulers
        if issubclass(kind, lr_scheduler.ReduceLROnPlateau):
            unit = "metric"
        elif issubclass(kind, lr_scheduler.CyclicLR) or "total_steps" in parameters_of(factory):
            unit = "step"
        unit = hooks_of(factory, SchedulerHooks).unit or unit
        wanted = self._config.options.schedule_unit if self._is_main else None
        if wanted and unit == "metric":
            name = self._config[self.slot]
            raise UserError(f"--schedule_unit: {name} follows the validation score")
        return wanted or unit
