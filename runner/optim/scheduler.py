"""The learning rate over time: `--scheduler`, or flownet2-pytorch's division every N steps."""

import copy
import warnings
from collections.abc import Collection
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from runner.components.signature import REQUIRED, parameters_of
from runner.config.config import Config
from runner.config.instantiate import build
from runner.config.stages import is_schedule_flag
from runner.errors import UserError

LOWEST_DIVIDED_RATE = 1e-6
# What schedulers write into an optimizer's groups, besides the rate and the momentum.
_MARKS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")


class Schedule:
    """Moves the optimizer's rate.

    Args:
        config: Chooses how.
        optimizer: At its starting rate.
        epochs: How many the schedule has to span.
        steps: The same in steps.
        steps_per_epoch: In the present stage.
        higher_is_better: The direction of the main score.
    """

    def __init__(
        self,
        config: Config,
        optimizer: Optimizer,
        epochs: int,
        steps: int,
        steps_per_epoch: int,
        higher_is_better: bool,
    ) -> None:
        self._steps_per_epoch = steps_per_epoch
        self._config, self._optimizer = config, optimizer
        self._higher_is_better = higher_is_better
        self.unit = _unit_of(config)
        self._length = max(epochs if self.unit == "epoch" else steps, 1)
        self._counts = {"step": 0, "epoch": 0}
        self._scheduler = self._build()
        if type(self._scheduler).__module__.startswith("torch.") and self.unit != "metric":
            try:
                self._advance()  # some settings fail only here, which may be an epoch away
            except (ArithmeticError, ValueError) as error:
                raise UserError(
                    f"--scheduler {config['scheduler']}: its step fails: {error}"
                ) from None
            self.start_over()

    def count(self, unit: str) -> None:
        """A "step" has changed the weights, or an "epoch" is complete."""
        self._counts[unit] += 1
        if self._scheduler and unit == self.unit:
            self._advance()
        frequency = self._config.options.schedule_lr_frequency
        if unit == "step" and frequency and self._counts[unit] % frequency == 0:
            for group in self._optimizer.param_groups:
                divided = group["lr"] / self._config.options.schedule_lr_fraction
                group["lr"] = max(divided, min(group["lr"], LOWEST_DIVIDED_RATE))

    def validated(self, score: float) -> None:
        if self.unit == "metric":
            self._scheduler.step(score)

    def forget_scores(self) -> None:
        """The rate stays where it is."""
        if self.unit == "metric":
            self._scheduler = self._build()

    def state_dict(self) -> dict[str, Any]:
        scheduler = self._scheduler.state_dict() if self._scheduler else {}
        shape = {"length": self._length, "groups": len(self._optimizer.param_groups)}
        return {"counts": dict(self._counts), "scheduler": scheduler, **shape}

    def load_state_dict(self, state: dict[str, Any], changed: Collection[str]) -> None:
        """Go on from `state`, after the optimizer has loaded its own.

        Args:
            state: From `state_dict`.
            changed: The flags that have new values since.
        """
        new_rate, new_optimizer = "optimizer_lr" in changed, "optimizer" in changed
        spans_run = self._scheduler and self._injected().keys() & {"total_steps", "T_max"}
        as_it_was = not (
            new_optimizer
            or state["groups"] != len(self._optimizer.param_groups)
            or any(map(is_schedule_flag, changed))
            or (spans_run and state["length"] != self._length)
        )
        can_replay = bool(self._scheduler) and self.unit != "metric"
        if as_it_was and not (new_rate and can_replay):
            if self._scheduler:
                self._scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
        elif can_replay or (new_optimizer and not new_rate):
            # Where the run would be now, had it had these settings from the start.
            self.start_over()
            for _ in range(state["counts"].get(self.unit, 0)):
                self.count(self.unit)
            if "scheduler" not in changed and hasattr(self._scheduler, "keep_place"):
                self._scheduler.keep_place(state["scheduler"])
        elif "scheduler" in changed:  # the old one may have brought the rate down to zero
            self.start_over()
        self._counts = dict(state["counts"])

    def start_over(self) -> None:
        for group in self._optimizer.param_groups:
            for mark in _MARKS:
                group.pop(mark, None)
            defaults = self._optimizer.defaults
            group.update({k: defaults[k] for k in ("lr", "momentum", "betas") if k in defaults})
        self._counts = {"step": 0, "epoch": 0}
        self._scheduler = self._build()

    def _advance(self) -> None:
        # OneCycleLR raises past its end, where a shortened run may stand.
        if "total_steps" in self._injected() and self._scheduler.last_epoch >= self._length:
            return
        with warnings.catch_warnings():  # it cannot tell that a resumed optimizer has stepped
            warnings.filterwarnings("ignore", "Detected call of")
            self._scheduler.step()

    def _injected(self) -> dict[str, Any]:
        factory = self._config.factories["scheduler"]
        assert factory
        offered: dict[str, Any] = {"optimizer": self._optimizer, "total_steps": self._length}
        offered["steps_per_epoch"] = 1 if self.unit == "epoch" else self._steps_per_epoch
        length, mode = (
            self._config.settings.get(f"scheduler_{name}") for name in ("T_max", "mode")
        )
        if length and length.value is REQUIRED:
            offered["T_max"] = self._length
        if mode and self.unit == "metric" and not mode.changed:
            offered["mode"] = "max" if self._higher_is_better else "min"
        return {name: value for name, value in offered.items() if name in parameters_of(factory)}

    def _build(self) -> Any:
        return self._config["scheduler"] and build(self._config, "scheduler", **self._injected())


def _unit_of(config: Config) -> str:
    """What the scheduler counts: "step", "epoch" or "metric"."""
    factory, wanted = config.factories["scheduler"], config.options.schedule_unit
    if factory is None:
        return "step"
    kind = factory if isinstance(factory, type) else object
    usual = "epoch"  # as torch documents the rest
    if issubclass(kind, lr_scheduler.ReduceLROnPlateau):
        usual = "metric"
    elif issubclass(kind, lr_scheduler.CyclicLR) or "total_steps" in parameters_of(factory):
        usual = "step"
    usual = getattr(factory, "unit", usual)
    if wanted and usual == "metric":
        raise UserError(f"--schedule_unit: {config['scheduler']} follows the validation score")
    return wanted or usual
