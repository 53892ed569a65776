"""Slots: flags that choose a component, whose parameters then become flags in turn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runner.components.registry import registered
from runner.components.signature import Parameter, parameters_of
from runner.errors import UserError, nearest

#: Parameters that the engine fills in, by the kind of component. They get no flag.
INJECTED = {"dataset": ("slot",), "optimizer": ("params",)}


@dataclass(frozen=True)
class Slot:
    name: str
    kind: str
    help: str

    @property
    def may_be_empty(self) -> bool:
        return self.kind == "dataset"

    def owns(self, flag: str) -> bool:
        return flag == self.name or flag.startswith(f"{self.name}_")

    def flags_of(
        self, factory: Callable[..., Any], shared_options: tuple[str, ...]
    ) -> dict[str, Parameter]:
        injected = (*INJECTED.get(self.kind, ()), *shared_options)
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
        Slot("optimizer", "optimizer", "How the weights are updated."),
        Slot("training_dataset", "dataset", "The data to train on, or none."),
        Slot("validation_dataset", "dataset", "The data to score, or none."),
        Slot("inference_dataset", "dataset", "The data for --inference, or none."),
    )
}
DATASET_SLOTS = tuple(name for name, slot in SLOTS.items() if slot.kind == "dataset")


def find_component(kind: str, name: str, context: str) -> Callable[..., Any]:
    """The registered factory, or an error that starts with `context`."""
    known = registered(kind)
    if name in known:
        return known[name]
    match = nearest(name, known)
    advice = f"did you mean {match}?" if match else f"choose from {', '.join(sorted(known))}"
    raise UserError(f"{context}: there is no {kind} named {name!r}; {advice}")
