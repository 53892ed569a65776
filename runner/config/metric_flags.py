"""The flags of metrics: `--metrics_NAME_top_k` for one, and `--metrics_top_k` for all."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.components.signature import Parameter, parameters_of, takes_any_keyword
from runner.config.config import Layer
from runner.config.flatten import metric_prefix
from runner.config.nested import NestedFlags
from runner.task import Task


def add_metric_flags(metrics: Mapping[str, Any], flags: NestedFlags, task: type[Task]) -> None:
    """Add a flag for each parameter of the metrics that the task or the loss does not fill in."""
    filled = {*task.facts, *task.metric_options}
    filled |= {flag for flag in flags.settings if flag.partition("_")[0] == "loss"}
    factories = {metric_prefix(name): factory for name, factory in metrics.items()}
    parameters = {
        prefix: {name: each for name, each in parameters_of(factory).items() if name not in filled}
        for prefix, factory in factories.items()
    }
    open_ended = [prefix for prefix, factory in factories.items() if takes_any_keyword(factory)]
    last = max((n for n, layer in enumerate(flags.stack) if "metrics" in layer.values), default=0)
    flags.stack = [
        _for_each_metric(layer, parameters, open_ended, flags, is_overridden=position < last)
        for position, layer in enumerate(flags.stack)
    ]
    for prefix, factory in factories.items():
        flags.add_component(prefix, factory, parameters[prefix], only_given=True)


def _for_each_metric(
    layer: Layer,
    parameters: Mapping[str, Mapping[str, Parameter]],
    open_ended: list[str],
    flags: NestedFlags,
    is_overridden: bool,
) -> Layer:
    """Replace each flag for all metrics by one for each that takes it.

    If a later layer has named other metrics, the flags that none of those declares are dropped.
    """
    own_prefixes = tuple(f"{prefix}_" for prefix in parameters)
    values, shared = dict(layer.values), dict[str, Any]()
    for flag in layer.values:
        is_for_all = flag.startswith("metrics_") and not flag.startswith(own_prefixes)
        if not is_for_all or flag in flags.settings:
            continue
        name = flag.removeprefix("metrics_")
        takers = [prefix for prefix in parameters if name in parameters[prefix]]
        if not is_overridden:
            takers = takers or open_ended
        if takers or is_overridden:
            value = values.pop(flag)
            shared |= {f"{prefix}_{name}": value for prefix in takers}
    return replace(layer, values=shared | values)
