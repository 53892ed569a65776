"""A plugin-based PyTorch experiment runner: a constructor's signature is its interface.

The names below are all that a plugin may import. They load on first use, so that importing
`runner` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api import load_model as load_model
    from runner.api import load_predictor as load_predictor
    from runner.api import run as run
    from runner.callbacks.base import Callback as Callback
    from runner.callbacks.base import Pass as Pass
    from runner.callbacks.base import Record as Record
    from runner.checkpoint.pretrained import Pretrained as Pretrained
    from runner.checks.dataset import read_all as read_all
    from runner.components.registry import Choice as Choice
    from runner.components.registry import register as register
    from runner.components.text import Url as Url
    from runner.components.values import Rule as Rule
    from runner.components.values import at_least as at_least
    from runner.components.values import between as between
    from runner.config.parsers import read_yaml as read_yaml
    from runner.config.slots import Slot as Slot
    from runner.console import notice as notice
    from runner.console import warn as warn
    from runner.engine.load import Predictor as Predictor
    from runner.engine.run import Result as Result
    from runner.errors import MissingData as MissingData
    from runner.errors import UserError as UserError
    from runner.errors import import_extra as import_extra
    from runner.errors import some_names as some_names
    from runner.introspection import signature_of as signature_of
    from runner.model.feature_hooks import is_named_by as is_named_by
    from runner.samples import Batch as Batch
    from runner.samples import Sample as Sample
    from runner.storage.files import read_text as read_text
    from runner.storage.files import write_whole as write_whole
    from runner.storage.locks import Lock as Lock
    from runner.storage.tables import Notes as Notes
    from runner.storage.tables import write_table as write_table
    from runner.strategy import Models as Models
    from runner.strategy import Outputs as Outputs
    from runner.strategy import Setup as Setup
    from runner.strategy import Step as Step
    from runner.strategy import Strategy as Strategy
    from runner.task import Metric as Metric
    from runner.task import Report as Report
    from runner.task import Task as Task
    from runner.task import Writer as Writer
    from runner.vision.folders import is_picture as is_picture
    from runner.vision.folders import names_in as names_in
    from runner.vision.folders import pictures_in as pictures_in
    from runner.vision.folders import side_of_split as side_of_split
    from runner.vision.images import as_rgb as as_rgb
    from runner.vision.images import drawable as drawable
    from runner.vision.images import open_picture as open_picture
    from runner.vision.images import read_picture as read_picture
    from runner.vision.images import write_picture as write_picture

_HOMES = {
    "Batch": "runner.samples",
    "Callback": "runner.callbacks.base",
    "Choice": "runner.components.registry",
    "Lock": "runner.storage.locks",
    "Metric": "runner.task",
    "MissingData": "runner.errors",
    "Models": "runner.strategy",
    "Notes": "runner.storage.tables",
    "Outputs": "runner.strategy",
    "Pass": "runner.callbacks.base",
    "Predictor": "runner.engine.load",
    "Pretrained": "runner.checkpoint.pretrained",
    "Record": "runner.callbacks.base",
    "Report": "runner.task",
    "Result": "runner.engine.run",
    "Rule": "runner.components.values",
    "Sample": "runner.samples",
    "Setup": "runner.strategy",
    "Slot": "runner.config.slots",
    "Step": "runner.strategy",
    "Strategy": "runner.strategy",
    "Task": "runner.task",
    "Url": "runner.components.text",
    "UserError": "runner.errors",
    "Writer": "runner.task",
    "as_rgb": "runner.vision.images",
    "at_least": "runner.components.values",
    "between": "runner.components.values",
    "drawable": "runner.vision.images",
    "import_extra": "runner.errors",
    "is_named_by": "runner.model.feature_hooks",
    "is_picture": "runner.vision.folders",
    "load_model": "runner.api",
    "load_predictor": "runner.api",
    "names_in": "runner.vision.folders",
    "notice": "runner.console",
    "open_picture": "runner.vision.images",
    "pictures_in": "runner.vision.folders",
    "read_all": "runner.checks.dataset",
    "read_picture": "runner.vision.images",
    "read_text": "runner.storage.files",
    "read_yaml": "runner.config.parsers",
    "register": "runner.components.registry",
    "run": "runner.api",
    "side_of_split": "runner.vision.folders",
    "signature_of": "runner.introspection",
    "some_names": "runner.errors",
    "warn": "runner.console",
    "write_picture": "runner.vision.images",
    "write_table": "runner.storage.tables",
    "write_whole": "runner.storage.files",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
