"""The components that belong to no task: torch's optimizers and schedulers, and two of ours."""

import inspect

from torch import optim
from torch.optim import lr_scheduler

from runner.builtin.ema import EMA
from runner.builtin.warmup_cosine import WarmupCosine
from runner.components.registry import register

for _kind, _module, _base in (
    ("optimizer", optim, optim.Optimizer),
    ("scheduler", lr_scheduler, lr_scheduler.LRScheduler),
):
    for _name, _member in inspect.getmembers(_module, inspect.isclass):
        if issubclass(_member, _base) and _member is not _base and not _name.startswith("_"):
            register(_member, kind=_kind)
register(WarmupCosine, kind="scheduler")
register(EMA, kind="callback")
