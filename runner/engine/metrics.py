"""Building and calling the metrics of `--metrics`, and which of them get a best checkpoint."""

from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from runner.components.registry import components, task_of
from runner.components.signature import REQUIRED, parameters_of
from runner.config.config import Config
from runner.console import notice
from runner.data.loader import Loader
from runner.errors import UserError
from runner.hooks import MetricHooks, hooks_of
from runner.introspection import signature_of
from runner.model.model_and_loss import needs_target
from runner.runtime.devices import Devices
from runner.samples import Batch


def build_metrics(config: Config, devices: Devices) -> dict[str, "MetricAdapter"]:
    return {name: MetricAdapter(name, config, devices) for name in config.metrics}


def score_directions(
    config: Config, devices: Devices, validation: Sequence[Loader]
) -> dict[str, bool]:
    """Return whether higher is better, for each metric that gets a best checkpoint."""
    directions = {
        name: metric.higher_is_better
        for name, metric in build_metrics(config, devices).items()
        if metric.higher_is_better is not None
    }
    is_unsupervised = not needs_target(config.factories["loss"])
    if validation and is_unsupervised and validation[0].example().target is None:
        return {}  # no metric can score it, so the loss picks the best checkpoint
    if config.options.trains and config.metrics and not directions:
        notice("No metric has `higher_is_better`, so the loss picks the best checkpoint")
    return directions


class MetricAdapter:
    """Constructs and checks a metric, and gives its `update` the batch or only the target."""

    def __init__(self, name: str, config: Config, devices: Devices) -> None:
        factory = config.metrics[name]
        parameters, options = parameters_of(factory), config.task_class.metric_options
        flags = config.task_flags([*options, *config.slot_settings("loss")])
        offered = config.all_facts | {flag: config[flag] for flag in flags}
        arguments = {key: value for key, value in offered.items() if key in parameters}
        needed = [p.name for p in parameters.values() if p.default is REQUIRED]
        if needed := [name for name in needed if name not in arguments]:
            raise UserError(
                f"--metrics {name}: a metric is built without arguments, and this takes "
                f"{needed[0]}; write a class with update(prediction, target) and compute()"
            )
        self._name = name
        owners = [task_of(each) for each in components("metric") if each.factory is factory]
        self._other_task = next((task for task in owners if task != config["task"]), None)
        metric = self._metric = factory(**arguments)
        for method in ("update", "compute"):
            if not hasattr(metric, method):
                raise UserError(f"--metrics {name}: it has no method {method}")
        if devices.world.size > 1 and not hasattr(metric, "merge"):
            raise UserError(f"--metrics {name}: it has no method merge, which torchrun needs")
        if isinstance(metric, nn.Module):
            metric.to(devices.main)
        self.higher_is_better = hooks_of(metric, MetricHooks).higher_is_better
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

    def draw_images(self) -> dict[str, Any]:
        hooks = hooks_of(self._metric, MetricHooks)
        return {**(hooks.draw_pictures() or hooks.draw_images())}

    def feedback(self) -> dict[str, Any]:
        feedback = hooks_of(self._metric, MetricHooks).feedback()
        return feedback if isinstance(feedback, dict) else {}

    def compute(self) -> float | None:
        score = self._metric.compute()
        try:
            return None if score is None else float(score)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"--metrics {self._name}: compute() must return one number, not {score!r:.80}"
            ) from None
