"""Filling the registry: torch's optimizers, and the plugins that are installed."""

import inspect
from functools import cache
from importlib.metadata import entry_points

from runner.components.registry import register


@cache
def discover() -> None:
    import torch

    for _, optimizer in inspect.getmembers(torch.optim, inspect.isclass):
        if issubclass(optimizer, torch.optim.Optimizer) and optimizer is not torch.optim.Optimizer:
            register(optimizer, kind="optimizer")
    for plugin in entry_points(group="runner.plugins"):
        plugin.load()
