"""The chosen metrics, each behind the methods of `Metric` however few of them it has."""

from typing import Any, Self

import numpy as np
from torch import nn

from runner.components.registry import components, task_of
from runner.components.signature import REQUIRED, optional_method, parameters_of
from runner.config.config import Config
from runner.errors import UserError
from runner.introspection import signature_of
from runner.runtime.devices import Devices
from runner.samples import Batch


def build_metrics(config: Config, devices: Devices) -> dict[str, "MetricAdapter"]:
    return {name: MetricAdapter(name, config, devices) for name in config.metrics}


class MetricAdapter:
    def __init__(self, name: str, config: Config, devices: Devices) -> None:
        factory = config.metrics[name]
        parameters = parameters_of(factory)
        flags = [*config.task_class.metric_options, *config.slot_settings("loss")]
        flags += [alias for alias, flag in config.aliases.items() if flag in flags]
        flags += [config.aliases[flag] for flag in flags if flag in config.aliases]
        offered = config.all_facts | {flag: config[flag] for flag in flags}
        facts = {fact: value for fact, value in offered.items() if fact in parameters}
        if needed := [n for n, p in parameters.items() if p.default is REQUIRED and n not in facts]:
            raise UserError(
                f"--metrics {name}: a metric is built without arguments, and this takes "
                f"{needed[0]}; write a class with update(prediction, target) and compute()"
            )
        self._name = name
        owners = [task_of(each) for each in components("metric") if each.factory is factory]
        self._other_task = next((task for task in owners if task != config["task"]), None)
        metric = self._metric = factory(**facts)
        for method in ("update", "compute", *["merge"] * (devices.world.size > 1)):
            if not hasattr(metric, method):
                why = ", which several processes need" * (method == "merge")
                raise UserError(f"--metrics {name}: it has no method {method}{why}")
        if isinstance(metric, nn.Module):
            metric.to(devices.main)
        self.higher_is_better: bool | None = getattr(metric, "higher_is_better", None)
        second = list(signature_of(metric.update).parameters.values())[1:2]
        self._takes_batch = any("batch" in f"{p.name} {p.annotation}".lower() for p in second)

    def update(self, prediction: Any, batch: Batch) -> None:
        try:
            self._metric.update(prediction, batch if self._takes_batch else batch.target)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            if not self._other_task:
                raise
            raise UserError(
                f"--metrics {self._name} is for --task {self._other_task}, and cannot score this "
                f"task's predictions ({type(error).__name__}: {error!s:.200})"
            ) from None

    def merge(self, other: Self) -> None:
        self._metric.merge(other._metric)

    def pictures(self) -> dict[str, np.ndarray]:
        draw = getattr(self._metric, "draw_pictures", None)
        draw = draw or getattr(self._metric, "draw_images", None)
        return draw() if draw else {}

    def feedback(self) -> dict[str, Any]:
        told: Any = (optional_method(self._metric, "feedback", 0) or dict)()
        return told if isinstance(told, dict) else {}

    def compute(self) -> float | None:
        score = self._metric.compute()
        try:
            return None if score is None else float(score)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"--metrics {self._name}: compute() must return one number, not {score!r:.80}"
            ) from None
