"""The chosen metrics, each behind the methods of `Metric` however few of them it has."""

import inspect
from collections.abc import Callable
from typing import Any, Self

from torch import nn

from runner.components.signature import REQUIRED, parameters_of
from runner.config.config import Config
from runner.engine.devices import Devices
from runner.errors import UserError
from runner.samples import Batch
from runner.task import Metric


def build_metrics(config: Config, devices: Devices) -> dict[str, Metric]:
    return {name: _Adapted(name, factory, devices) for name, factory in config.metrics.items()}


class _Adapted:
    def __init__(self, name: str, factory: Callable[..., Any], devices: Devices) -> None:
        if needed := [p.name for p in parameters_of(factory).values() if p.default is REQUIRED]:
            raise UserError(
                f"--metrics {name}: a metric is built without arguments, and this takes "
                f"{needed[0]}; write a class with update(prediction, target) and compute()"
            )
        self._name = name
        metric = self._metric = factory()
        for method in ("update", "compute", *["merge"] * (devices.world.size > 1)):
            if not hasattr(metric, method):
                why = ", which several processes need" * (method == "merge")
                raise UserError(f"--metrics {name}: it has no method {method}{why}")
        if isinstance(metric, nn.Module):
            metric.to(devices.main)
        self.higher_is_better: bool | None = getattr(metric, "higher_is_better", None)
        second = list(inspect.signature(metric.update).parameters.values())[1:2]
        self._takes_batch = any("batch" in f"{p.name} {p.annotation}".lower() for p in second)

    def update(self, prediction: Any, batch: Batch) -> None:
        self._metric.update(prediction, batch if self._takes_batch else batch.target)

    def merge(self, other: Self) -> None:
        self._metric.merge(other._metric)

    def compute(self) -> float | None:
        score = self._metric.compute()
        try:
            return None if score is None else float(score)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"--metrics {self._name}: compute() must return one number, not {score!r:.80}"
            ) from None
