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


def module(name, forward, **more):
    return type(name, (nn.Module,), {"forward": forward, "__init__": lambda self: None, **more})


def plain(*methods, bases=()):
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
        (module("Net", lambda self, x: x), "model"),
        (module("Net", lambda self, img1, img2: img1), "model"),
        (module("Net", lambda self, x, target=None: x), "model"),
        (module("LosslessCodec", lambda self, x: x), "model"),
        (plain(bases=(nn.Sequential,)), "model"),
        (module("Robust", lambda self, flow, target: flow), "loss"),
        (module("Robust", lambda self, flow_preds, other: other), "loss"),
        (module("Robust", lambda self, x, flow_gt, valid: x), "loss"),
        (module("SmoothLoss", lambda self, *terms: terms), "loss"),
        (type("Bare", (nn.Module,), {"forward": lambda self, a, b: a}), "loss"),
        (plain(bases=(nn.MSELoss,)), "loss"),
        (plain("__len__", "__getitem__"), "dataset"),
        (plain(bases=(torch.utils.data.TensorDataset,)), "dataset"),
        (plain(bases=(torch.optim.SGD,)), "optimizer"),
        (plain(bases=(torch.optim.lr_scheduler.StepLR,)), "scheduler"),
        (plain("update", "compute"), "metric"),
        (plain("update", "compute", "forward", bases=(nn.Module,)), "metric"),
        (plain("logged"), "callback"),
        (plain(bases=(runner.Callback,)), "callback"),
        (plain("take_step"), "strategy"),
        (plain(bases=(runner.Task,)), "task"),
        (plain("close", "state_dict"), None),
        (plain(bases=(nn.Module,)), None),
        (enum.Enum("Mode", "A B"), None),
        (NamedTuple("Pair", [("a", int)]), None),
        (Abstract, None),
        (Shaped, None),
        (len, None),
    ],
)
def test_kinds(member, kind):
    assert kind_of(member) == kind


def test_every_event_marks_a_callback():
    methods = {name for name in vars(runner.Callback) if not name.startswith("_")}
    assert methods - {*EVENTS} == {"state_dict", "load_state_dict", "close"}


def test_a_module_offers_its_own_public_classes_or_those_that_it_lists():
    plugin = types.ModuleType("mine")
    plugin.Net = module("Net", lambda self, x: x, __module__="mine.nets")
    plugin._Block = module("_Block", lambda self, x: x, __module__="mine")
    plugin.Linear = nn.Linear
    assert [name for _, name, _ in components_in(plugin)] == ["Net"]
    plugin.__all__ = ["Linear"]
    assert [name for _, name, _ in components_in(plugin)] == ["Linear"]


def test_register_is_a_decorator_too():
    @runner.register(kind="model", name="small")
    def make():
        return nn.Identity()

    net = runner.register(module("Net", lambda self, x: x))
    assert (find("model", "small", "").factory, find("model", "Net", "").factory) == (make, net)
    with pytest.raises(ValueError, match="kind must be one of"):
        runner.register(make)
    with pytest.raises(ValueError, match="'small' is taken"):
        runner.register(net, name="small")
