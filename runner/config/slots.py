"""Slots: flags that choose a component, whose parameters then become flags in turn."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from runner.compat import takes_flownet2_args
from runner.components.registry import components
from runner.components.signature import REQUIRED, Parameter, parameters_of
from runner.hooks import DatasetHooks, StrategyHooks, hooks_of

if TYPE_CHECKING:  # a bare --help must not import torch
    from runner.task import Task

#: Parameters that get no flag, by the kind of component, since the engine passes them itself.
INJECTED = {
    "dataset": ("slot",),
    "optimizer": ("params",),
    "scheduler": ("optimizer", "total_steps", "epochs", "steps_per_epoch", "last_epoch"),
}


@dataclass(frozen=True)
class Slot:
    """A flag that chooses a component, such as `--model`. A strategy can declare its own.

    Args:
        name: The flag's name, and the prefix of the component's flags.
        kind: The kind of component, such as "model" or "optimizer".
        help: The text for `--help`.
        may_be_empty: Whether `none` is allowed.
        repeatable: Whether numbered copies exist, such as `--validation_dataset2`.
        default: The component's name, if neither the user nor the task gives one.
        given: Parameters that get no flag, since a strategy passes them to `Setup.build`.
        schedules: For a strategy's scheduler, the slot of its optimizer.
    """

    name: str
    kind: str
    help: str
    may_be_empty: bool = False
    repeatable: bool = False
    default: str | None = None
    given: tuple[str, ...] = ()
    schedules: str | None = None

    @property
    def base(self) -> str:
        """The slot's name without its number: "validation_dataset" for "validation_dataset2"."""
        return self.name.rstrip("0123456789")

    @property
    def data_name(self) -> str:
        """A dataset slot's name in logs, such as "training" or "validation2"."""
        return self.name.replace("_dataset", "")

    @property
    def phase(self) -> str:
        """A dataset slot's phase: "training", "validation" or "inference"."""
        return self.base.removesuffix("_dataset")

    def owns(self, flag: str) -> bool:
        """Tell whether a flag is this slot's own, or one of its component's."""
        return flag == self.name or flag.startswith(f"{self.name}_")

    def flags_of(self, factory: Callable[..., Any], task: type["Task"]) -> dict[str, Parameter]:
        """Return the flags that a factory's own parameters become in this slot."""
        parameters = self.open_parameters(factory, task).items()
        return {f"{self.name}_{name}": p for name, p in parameters if p.type or p.nested}

    def injected(self, task: type["Task"]) -> tuple[str, ...]:
        """List the names of the values that the run passes to this slot's component."""
        facts = () if self.kind == "dataset" else task.facts  # Datasets are where those come from.
        return (*INJECTED.get(self.kind, ()), *self.given, *task.shared_options, *facts)

    def open_parameters(
        self, factory: Callable[..., Any], task: type["Task"]
    ) -> dict[str, Parameter]:
        """Return the parameters of a factory that the run does not fill in itself."""
        injected = self.injected(task)
        if self.kind == "dataset" and self.phase != "training":
            injected += tuple(hooks_of(factory, DatasetHooks).training_only)
        if takes_flownet2_args(parameters_of(factory)):
            injected += ("is_cropped",)
            if parameters_of(factory)["args"].default is REQUIRED:  # `args=None` stays a flag
                injected += ("args",)
        return {name: p for name, p in parameters_of(factory).items() if name not in injected}


SLOTS = {
    slot.name: slot
    for slot in (
        Slot("model", "model", "The network."),
        Slot("loss", "loss", "What training minimises; none for the model's own loss.", True),
        Slot("optimizer", "optimizer", "How the weights are updated.", default="Adam"),
        Slot("scheduler", "scheduler", "How the learning rate changes.", may_be_empty=True),
        Slot("strategy", "strategy", "A training step other than the supervised one.", True),
        Slot("callback", "callback", "A callback for the run's events.", True, repeatable=True),
        Slot("training_dataset", "dataset", "The data to train on.", True, repeatable=True),
        Slot("validation_dataset", "dataset", "The data to score.", True, repeatable=True),
        Slot("inference_dataset", "dataset", "The data for --inference.", may_be_empty=True),
    )
}


def slot_of(flag: str) -> Slot | None:
    """Return the core slot that a flag belongs to, such as "model" for "model_width"."""
    for slot in SLOTS.values():
        number = r"([2-9]|[1-9]\d)?" if slot.repeatable else ""
        if match := re.match(rf"({slot.name}{number})(_|$)", flag):
            return replace(slot, name=match[1])
    return None


def slots_with(flags: Iterable[str]) -> list[Slot]:
    """List the core slots, each followed by its numbered copies that `flags` mention."""
    slots = {*SLOTS.values(), *filter(None, map(slot_of, flags))}
    return sorted(slots, key=lambda s: (list(SLOTS).index(s.base), len(s.name), s.name))


def kind_chosen_by(flag: str) -> str | None:
    """Return the kind of component that a flag's value names, or None for an ordinary flag."""
    slots = [slot_of(flag), *(s for c in components("strategy") for s in declared_by(c.factory))]
    kinds = (slot.kind for slot in slots if slot and slot.name == flag)
    return next(kinds, {"task": "task", "metrics": "metric"}.get(flag))


def declared_by(strategy: Any) -> list[Slot]:
    """List the slots that a strategy class declares."""
    slots = hooks_of(strategy, StrategyHooks).slots
    if type(slots) not in (list, tuple):
        return []
    return [slot for slot in slots if isinstance(slot, Slot)]
