"""Building and calling the metrics of `--metrics`, and which of them get a best checkpoint."""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from runner.components.registry import components, task_of
from runner.components.signature import REQUIRED, parameters_of
from runner.config.config import Config
from runner.config.flatten import metric_prefix
from runner.config.instantiate import given_arguments
from runner.config.objects import GivenObject
from runner.console import notice, warn
from runner.data.loader import Loader
from runner.errors import UserError
from runner.hooks import MetricHooks, hooks_of
from runner.introspection import named_parameters
from runner.outputs import call_with_outputs, main_output_after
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
    if validation and not config.needs_target and validation[0].example().target is None:
        return {}  # no metric can score it, so the loss picks the best checkpoint
    if config.options.trains and config.metrics and not directions:
        notice("No metric has `higher_is_better`, so the loss picks the best checkpoint")
    return directions


class MetricAdapter:
    """Constructs and checks a metric, and calls it with the arguments that its `update` takes."""

    def __init__(self, name: str, config: Config, devices: Devices) -> None:
        factory, self._name = config.metrics[name], name
        owners = [task_of(each) for each in components("metric") if each.factory is factory]
        self._other_task = next((task for task in owners if task != config["task"]), None)
        self._new_metric = partial(_construct, name, config, devices)
        metric = self._metric = self._new_metric()
        for method in ("update", "compute"):
            if not hasattr(metric, method):
                raise UserError(f"--metrics {name}: it has no method {method}")
        #: Whether its `compute` gathers the processes' states itself, as torchmetrics' does.
        self.syncs_itself = not hasattr(metric, "merge") and _can_sync(metric)
        if devices.world.size > 1 and not (hasattr(metric, "merge") or self.syncs_itself):
            raise UserError(f"--metrics {name}: it has no method merge, which torchrun needs")
        self.higher_is_better = hooks_of(metric, MetricHooks).higher_is_better
        # One that syncs itself would wait for the other processes at each sample.
        would_wait = self.syncs_itself and devices.world.size > 1
        self.scores_single_samples = hooks_of(metric, MetricHooks).per_sample and not would_wait
        self._parameters = named_parameters(metric.update)
        second = self._parameters[1:2]
        self._takes_batch = any("batch" in f"{p.name} {p.annotation}".lower() for p in second)
        #: Why it cannot read a model's named outputs together, if the first batch has shown that.
        self._failure: Exception | None = None
        self._is_new = True

    def update(self, prediction: Any, batch: Batch) -> None:
        try:
            self._update(prediction, batch)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            if not self._other_task:
                raise
            raise UserError(
                f"--metrics {self._name} is for --task {self._other_task}, and cannot score this "
                f"task's predictions ({type(error).__name__}: {error!s:.200})"
            ) from None

    def _update(self, prediction: Any, batch: Batch) -> None:
        """Give the metric the whole prediction, or the main output if it cannot read several."""
        target, named = batch if self._takes_batch else batch.target, batch.outputs | batch.extras
        is_first, self._is_new = self._is_new, False
        if self._failure is None:
            try:
                call_with_outputs(self._metric.update, self._parameters, prediction, target, named)
                return
            except Exception as error:  # A dict in place of a tensor raises nearly anything.
                if not is_first:
                    raise
                self._failure = error
        main = main_output_after(self._failure, self._parameters, prediction)
        if is_first:  # The update that failed may have counted the batch already.
            self._metric = self._new_metric()
        call_with_outputs(self._metric.update, self._parameters, main, target, named)

    def __getstate__(self) -> dict[str, Any]:
        """Send another process only what `merge` and `compute` need."""
        kept = ("_metric", "_name", "syncs_itself", "higher_is_better")
        return {name: getattr(self, name) for name in kept}

    def merge(self, other: Self) -> None:
        self._metric.merge(other._metric)

    def draw_images(self) -> dict[str, Any]:
        hooks = hooks_of(self._metric, MetricHooks)
        return {**(hooks.draw_pictures() or hooks.draw_images())}

    def feedback(self) -> dict[str, Any]:
        feedback = hooks_of(self._metric, MetricHooks).feedback()
        return feedback if isinstance(feedback, dict) else {}

    def compute(self) -> dict[str, float]:
        """Return the scores by name. The one under the metric's own name is its main score."""
        result = self._metric.compute()
        try:
            if not isinstance(result, Mapping):
                return _as_scores(self._name, result)
            scores: dict[str, float] = {}
            for label, value in result.items():
                scores |= _as_scores(str(label), value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"--metrics {self._name}: compute() must return a number, a list of numbers or a "
                f"dict of those, not {result!r:.80}"
            ) from None
        first = next(map(str, result), "")
        if self.higher_is_better is not None and first in scores:
            return {self._name: scores[first]} | scores
        return scores


def _construct(name: str, config: Config, devices: Devices) -> Any:
    metric = _call_constructor(name, config)
    return metric.to(devices.main) if isinstance(metric, nn.Module) else metric


def _call_constructor(name: str, config: Config) -> Any:
    factory, prefix = config.metrics[name], metric_prefix(name)
    if isinstance(factory, GivenObject):  # Each pass starts from the state that it was given in.
        return copy.deepcopy(factory.given)
    parameters, options = parameters_of(factory), config.task_class.metric_options
    flags = config.task_flags([*options, *config.slot_settings("loss")])
    offered = config.all_facts | {flag: config[flag] for flag in flags}
    arguments = {key: value for key, value in offered.items() if key in parameters}
    arguments |= given_arguments(config, prefix, offered)
    for parameter in parameters.values():
        if parameter.default is REQUIRED and parameter.name not in arguments:
            advice = "; a metric is a class with update(prediction, target) and compute()"
            advice = "" if inspect.isclass(factory) else advice
            raise UserError(f"--metrics_{parameter.name} is required by --metrics {name}{advice}")
    try:
        return factory(**arguments)
    except ValueError as error:  # This is how torchmetrics refuses a setting.
        raise UserError(f"--metrics {name}: {error}") from None


def _can_sync(metric: Any) -> bool:
    parts = metric.modules() if isinstance(metric, nn.Module) else [metric]
    return any(getattr(part, "sync_on_compute", False) for part in parts)


def _as_scores(name: str, value: Any) -> dict[str, float]:
    """Name one number, or a list such as one for each class, which also gets its mean."""
    if value is None:
        return {}
    numbers = np.asarray(value.tolist() if torch.is_tensor(value) else value, dtype=float)
    if numbers.size == 1:
        return {name: numbers.item()}
    if numbers.ndim != 1 or not numbers.size:
        warn(f"the score {name} has the shape {numbers.shape}, so it is not logged")
        return {}
    known = numbers[~np.isnan(numbers)]
    mean = float(known.mean()) if known.size else math.nan
    return {name: mean} | {f"{name}_{index}": v for index, v in enumerate(numbers.tolist())}
