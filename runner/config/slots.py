"""Slots: flags that choose a component, whose parameters then become flags in turn."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from runner.components.registry import components
from runner.components.signature import REQUIRED, Parameter, parameters_of, takes_flownet2_args

if TYPE_CHECKING:  # a bare --help must not import torch
    from runner.task import Task

#: Parameters that get no flag, by the kind of component, since the engine answers for them.
INJECTED = {
    "dataset": ("slot",),
    "optimizer": ("params",),
    "scheduler": ("optimizer", "total_steps", "epochs", "steps_per_epoch", "last_epoch"),
}


@dataclass(frozen=True)
class Slot:
    """A slot. One that is `repeatable` has siblings: validation_dataset2, validation_dataset3."""

    name: str
    kind: str
    help: str
    may_be_empty: bool = False
    repeatable: bool = False
    #: For a task that names none.
    default: str | None = None
    #: Parameters that get no flag, since a strategy gives them to `Setup.build`.
    given: tuple[str, ...] = ()
    #: For a strategy's scheduler, the slot of its optimizer.
    schedules: str | None = None

    @property
    def base(self) -> str:
        """The name without a sibling's number."""
        return self.name.rstrip("0123456789")

    @property
    def data_name(self) -> str:
        """What a dataset slot's records are called: "training", "validation2"."""
        return self.name.replace("_dataset", "")

    @property
    def phase(self) -> str:
        """What a dataset slot is for: "training", "validation" or "inference"."""
        return self.base.removesuffix("_dataset")

    def owns(self, flag: str) -> bool:
        return flag == self.name or flag.startswith(f"{self.name}_")

    def flags_of(self, factory: Callable[..., Any], task: type["Task"]) -> dict[str, Parameter]:
        injected = (*INJECTED.get(self.kind, ()), *self.given, *task.shared_options)
        if self.kind != "dataset":  # which facts come from
            injected += tuple(task.facts)
        if self.kind == "dataset" and self.phase != "training":
            injected += tuple(getattr(factory, "training_only", ()))
        if takes_flownet2_args(factory):  # `args=None` may also be meant as a flag, and stays one
            is_required = parameters_of(factory)["args"].default is REQUIRED
            injected += ("is_cropped", *["args"] * is_required)
        return {
            f"{self.name}_{name}": parameter
            for name, parameter in parameters_of(factory).items()
            if parameter.type and name not in injected
        }


SLOTS = {
    slot.name: slot
    for slot in (
        Slot("model", "model", "The network."),
        Slot("loss", "loss", "What training minimises."),
        Slot("optimizer", "optimizer", "How the weights are updated.", default="Adam"),
        Slot("scheduler", "scheduler", "How the learning rate changes.", may_be_empty=True),
        Slot("strategy", "strategy", "A training step other than the supervised one.", True),
        Slot("callback", "callback", "What else follows the run.", True, repeatable=True),
        Slot("training_dataset", "dataset", "The data to train on.", True, repeatable=True),
        Slot("validation_dataset", "dataset", "The data to score.", True, repeatable=True),
        Slot("inference_dataset", "dataset", "The data for --inference.", may_be_empty=True),
    )
}


def slot_of(flag: str) -> Slot | None:
    """The slot that a flag chooses the class of, or is a parameter of."""
    for slot in SLOTS.values():
        number = r"([2-9]|[1-9]\d)?" if slot.repeatable else ""
        if match := re.match(rf"({slot.name}{number})(_|$)", flag):
            return replace(slot, name=match[1])
    return None


def slots_with(flags: Iterable[str]) -> list[Slot]:
    """The usual slots, each followed by those of its siblings that `flags` mention."""
    slots = {*SLOTS.values(), *filter(None, map(slot_of, flags))}
    return sorted(slots, key=lambda s: (list(SLOTS).index(s.base), len(s.name), s.name))


def kind_chosen_by(flag: str) -> str | None:
    """The kind of component that a flag's value names, if it names any."""
    slots = [slot_of(flag), *(s for c in components("strategy") for s in declared_by(c.factory))]
    kinds = (slot.kind for slot in slots if slot and slot.name == flag)
    return next(kinds, {"task": "task", "metrics": "metric"}.get(flag))


def declared_by(strategy: Any) -> list[Slot]:
    slots = getattr(strategy, "slots", ())
    return (
        [slot for slot in slots if isinstance(slot, Slot)] if type(slots) in (list, tuple) else []
    )
