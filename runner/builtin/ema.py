"""An exponential moving average (EMA) of a model's weights."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch

from runner.callbacks.base import Callback
from runner.components.values import between


class EMA(Callback):
    """Validate and save an exponential moving average of the weights.

    Args:
        decay: The decay per step. It is lower at first, so that the initial weights fade quickly.
    """

    def __init__(self, decay: Annotated[float, between(0, 1)] = 0.999) -> None:
        self._decay = decay
        self._updates = 0
        self._average: dict[str, torch.Tensor] = {}

    def weights_updated(self, weights: Mapping[str, torch.Tensor]) -> None:
        decay = min(self._decay, self._updates / (self._updates + 9))
        self._updates += 1
        for name, weight in weights.items():
            if name in self._average and weight.is_floating_point():
                self._average[name] = self._average[name].to(weight).lerp_(weight, 1 - decay)
            else:
                self._average[name] = weight.clone()

    def published_weights(self) -> Mapping[str, torch.Tensor]:
        return self._average

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "average": self._average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates, self._average = state["updates"], state["average"]
