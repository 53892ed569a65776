"""A strategy's auxiliary models: frozen ones like a teacher, trained ones like a discriminator."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from runner.callbacks.logger import log_prefix
from runner.console import notice, warn
from runner.errors import UserError
from runner.model.parallel import ParallelModel
from runner.samples import Batch
from runner.strategy import Outputs, Targets, Teacher


class AuxiliaryModels:
    """Holds a strategy's models beside the run's own, and implements `runner.Models`."""

    def __init__(self, main: ParallelModel) -> None:
        self._main, self.model = main, main.model
        #: The frozen models by slot, and hashes of their weights, which checkpoints do not hold.
        self.loaded: dict[str, ParallelModel] = {}
        self.hashes: dict[str, str] = {}
        #: Those of the frozen models that get inputs of their own.
        self.teachers: dict[str, Teacher] = {}
        #: The trained modules by name, each with the slot of its optimizer.
        self.trained: dict[str, tuple[nn.Module, str]] = {}

    def run(
        self,
        batch: Batch,
        model: str = "model",
        layers: Sequence[str] = (),
        weights: Mapping[str, torch.Tensor] | None = None,
        targets: Targets | None = None,
    ) -> Outputs:
        if model == "model":
            return self._main.run(
                batch, layers, targets, weights=weights or {}, detach_prediction=False
            )
        if model not in self.loaded:
            raise UserError(f"the strategy runs {model} without having loaded it in set_up")
        if model in self.teachers:
            batch = replace(batch, inputs=self.teachers[model].inputs(batch))
        with torch.no_grad(), log_prefix(f"{model}/"):
            return self.loaded[model].run(batch, layers, weights=weights or {}, predict=False)

    def parameters(self, optimizer: str) -> dict[str, nn.Parameter]:
        """Return the auxiliary parameters that the optimizer in this slot trains, by name."""
        return {
            f"strategy.{name}.{inner}": parameter
            for name, (module, slot) in self.trained.items()
            for inner, parameter in module.named_parameters()
            if slot == optimizer and parameter.requires_grad
        }

    def set_training(self, mode: bool) -> None:
        for module, _ in self.trained.values():
            module.train(mode)

    @contextmanager
    def training_only(self, optimizers: Collection[str]) -> Iterator[None]:
        """Freeze the other optimizers' modules in the block. Gradients still pass through them."""
        others = {slot for _, slot in self.trained.values()} - {*optimizers}
        frozen = [parameter for slot in others for parameter in self.parameters(slot).values()]
        for parameter in frozen:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)

    def state_dict(self) -> dict[str, Any]:
        modules = {name: module.state_dict() for name, (module, _) in self.trained.items()}
        return {"digests": dict(self.hashes), "modules": modules}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[str]:
        """Restore the trained modules. Return the name prefixes of those that changed shape."""
        for slot, digest in self.hashes.items():
            if state.get("digests", {}).get(slot, digest) != digest:
                warn(f"--{slot} has other weights than it had so far in this run")
        replaced = []
        for name, (module, _) in self.trained.items():
            stored = state.get("modules", {}).get(name)
            if stored is not None and _shapes(stored) == _shapes(module.state_dict()):
                module.load_state_dict(stored)
            elif stored is not None:
                notice(f"The strategy's {name} has changed its shape, and starts anew")
                replaced.append(f"strategy.{name}.")
        return replaced


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}
