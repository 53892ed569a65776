"""A plugin-based PyTorch experiment runner: a constructor's signature is its interface.

The names below are all that a plugin may import. They load on first use, so that importing
`runner` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.callbacks.base import Callback as Callback
    from runner.callbacks.base import Pass as Pass
    from runner.callbacks.base import Record as Record
    from runner.components.registry import Choice as Choice
    from runner.components.registry import register as register
    from runner.components.values import Rule as Rule
    from runner.components.values import at_least as at_least
    from runner.components.values import between as between
    from runner.console import notice as notice
    from runner.console import warn as warn
    from runner.errors import MissingData as MissingData
    from runner.errors import UserError as UserError
    from runner.files import write_whole as write_whole
    from runner.samples import Batch as Batch
    from runner.samples import Sample as Sample
    from runner.task import Metric as Metric
    from runner.task import Task as Task
    from runner.task import Writer as Writer

_HOMES = {
    "Batch": "runner.samples",
    "Callback": "runner.callbacks.base",
    "Choice": "runner.components.registry",
    "Metric": "runner.task",
    "MissingData": "runner.errors",
    "Pass": "runner.callbacks.base",
    "Record": "runner.callbacks.base",
    "Rule": "runner.components.values",
    "Sample": "runner.samples",
    "Task": "runner.task",
    "UserError": "runner.errors",
    "Writer": "runner.task",
    "at_least": "runner.components.values",
    "between": "runner.components.values",
    "notice": "runner.console",
    "register": "runner.components.registry",
    "warn": "runner.console",
    "write_whole": "runner.files",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
