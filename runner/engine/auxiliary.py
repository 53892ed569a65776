"""What a strategy has beside the model: loaded models, and modules that it trains."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from runner.console import notice, warn
from runner.errors import UserError
from runner.model.parallel import ParallelModel
from runner.samples import Batch
from runner.strategy import Outputs


@dataclass
class AuxiliaryModels:
    """Its `run` is that of `runner.Models`.

    Args:
        networks: By slot, the run's own among them.
        digests: Of the loaded ones' weights, which checkpoints do not hold.
        trained: By name, each module with the slot of its optimizer.
    """

    networks: dict[str, ParallelModel]
    digests: dict[str, str] = field(default_factory=dict)
    trained: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)

    @property
    def model(self) -> nn.Module:
        return self.networks["model"].module.model

    def run(
        self,
        batch: Batch,
        model: str = "model",
        layers: Sequence[str] = (),
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> Outputs:
        if model not in self.networks:
            raise UserError(f"--strategy: it runs {model} without having loaded it in set_up")
        is_own = model == "model"
        with torch.set_grad_enabled(is_own and torch.is_grad_enabled()):
            return self.networks[model].run(
                batch, attached=is_own, predicts=is_own, layers=layers, weights=weights
            )

    def parameters(self, optimizer: str) -> dict[str, nn.Parameter]:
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
        """Gradients pass through the other optimizers' modules, and leave none there."""
        others = {slot for _, slot in self.trained.values()} - {*optimizers}
        resting = [parameter for slot in others for parameter in self.parameters(slot).values()]
        for parameter in resting:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in resting:
                parameter.requires_grad_(True)

    def state_dict(self) -> dict[str, Any]:
        modules = {name: module.state_dict() for name, (module, _) in self.trained.items()}
        return {"digests": dict(self.digests), "modules": modules}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[str]:
        """Returns how the names start of those parameters that no longer fit their state."""
        for slot, digest in self.digests.items():
            if state.get("digests", {}).get(slot, digest) != digest:
                warn(f"--{slot} has other weights than it had so far in this run")
        anew = []
        for name, (module, _) in self.trained.items():
            stored = state.get("modules", {}).get(name)
            if stored is not None and _shapes(stored) == _shapes(module.state_dict()):
                module.load_state_dict(stored)
            elif stored is not None:
                notice(f"The strategy's {name} has changed its shape, and starts anew")
                anew.append(f"strategy.{name}.")
        return anew


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}
