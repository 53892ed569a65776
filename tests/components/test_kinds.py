"""Detecting a class's kind of component, and `register`."""

import abc
import enum
import types
from typing import NamedTuple, Protocol

import pytest
import torch
from torch import nn

import runner
from runner.components.kinds import EVENTS, components_in, kind_of
from runner.components.lookup import find


def module_class(name, forward, **more):
    return type(name, (nn.Module,), {"forward": forward, "__init__": lambda self: None, **more})


def class_with(*methods, bases=()):
    return type("Plain", bases, {name: lambda self: None for name in methods})


class Abstract(nn.Module, abc.ABC):
    @abc.abstractmethod
    def forward(self, x): ...


class Shaped(Protocol):
    def update(self): ...
    def compute(self): ...


@pytest.mark.parametrize(
    ("member", "kind"),
    [
        (module_class("Net", lambda self, x: x), "model"),
        (module_class("Net", lambda self, img1, img2: img1), "model"),
        (module_class("Net", lambda self, x, target=None: x), "model"),
        (module_class("LosslessCodec", lambda self, x: x), "model"),
        (class_with(bases=(nn.Sequential,)), "model"),
        (module_class("Robust", lambda self, flow, target: flow), "loss"),
        (module_class("Robust", lambda self, flow_preds, other: other), "loss"),
        (module_class("Robust", lambda self, x, flow_gt, valid: x), "loss"),
        (module_class("SmoothLoss", lambda self, *terms: terms), "loss"),
        (type("Bare", (nn.Module,), {"forward": lambda self, a, b: a}), "loss"),
        (class_with(bases=(nn.MSELoss,)), "loss"),
        (class_with("__len__", "__getitem__"), "dataset"),
        (class_with(bases=(torch.utils.data.TensorDataset,)), "dataset"),
        (class_with(bases=(torch.optim.SGD,)), "optimizer"),
        (class_with(bases=(torch.optim.lr_scheduler.StepLR,)), "scheduler"),
        (class_with("update", "compute"), "metric"),
        (class_with("update", "compute", "forward", bases=(nn.Module,)), "metric"),
        (class_with("logged"), "callback"),
        (class_with(bases=(runner.Callback,)), "callback"),
        (class_with("take_step"), "strategy"),
        (class_with(bases=(runner.Task,)), "task"),
        (class_with("close", "state_dict"), None),
        (class_with(bases=(nn.Module,)), None),
        (enum.Enum("Mode", "A B"), None),
        (NamedTuple("Pair", [("a", int)]), None),
        (Abstract, None),
        (Shaped, None),
        (len, None),
    ],
)
def test_the_kind_of_a_class_is_detected(member, kind):
    assert kind_of(member) == kind


def test_events_lists_every_callback_method_except_state_and_close():
    methods = {name for name in vars(runner.Callback) if not name.startswith("_")}
    assert methods - {*EVENTS} == {"state_dict", "load_state_dict", "close"}


def test_a_module_provides_its_own_public_classes_or_those_in_its_all():
    plugin = types.ModuleType("mine")
    plugin.Net = module_class("Net", lambda self, x: x, __module__="mine.nets")
    plugin._Block = module_class("_Block", lambda self, x: x, __module__="mine")
    plugin.Linear = nn.Linear
    assert [name for _, name, _ in components_in(plugin)] == ["Net"]
    plugin.__all__ = ["Linear"]
    assert [name for _, name, _ in components_in(plugin)] == ["Linear"]


def test_register_is_a_decorator_too():
    @runner.register(kind="model", name="small")
    def make():
        return nn.Identity()

    net = runner.register(module_class("Net", lambda self, x: x))
    assert (find("model", "small", "").factory, find("model", "Net", "").factory) == (make, net)
    with pytest.raises(ValueError, match="kind must be one of"):
        runner.register(make)
    with pytest.raises(ValueError, match="'small' is taken"):
        runner.register(net, name="small")
