"""Registers the components that belong to no task: torch's, the generic task, and our own."""

import inspect

from torch import nn, optim
from torch.nn.modules.loss import _Loss
from torch.optim import lr_scheduler

from runner.builtin.bias_warmup import BiasWarmup
from runner.builtin.conv_muon import ConvMuon
from runner.builtin.cyclical import Cyclical
from runner.builtin.ema import EMA
from runner.builtin.generic import GenericTask
from runner.builtin.metrics import MAE, MSE, Accuracy
from runner.builtin.warmup_cosine import WarmupCosine
from runner.components.kinds import register
from runner.components.registry import Component, add
from runner.model.onnx_model import OnnxModel
from runner.trackers.mlflow import MLflow
from runner.trackers.wandb import WandB

for _kind, _module, _base in (
    ("optimizer", optim, optim.Optimizer),
    ("scheduler", lr_scheduler, lr_scheduler.LRScheduler),
):
    for _name, _member in inspect.getmembers(_module, inspect.isclass):
        if issubclass(_member, _base) and _member is not _base and not _name.startswith("_"):
            add(Component(_kind, _name, _member, _module.__name__))
for _member in (ConvMuon, WarmupCosine, Cyclical, BiasWarmup, EMA):
    register(_member)
for _member in (MLflow, WandB):
    register(_member, kind="callback")
register(GenericTask, name="generic")
register(OnnxModel, kind="model")

for _name, _member in inspect.getmembers(nn, inspect.isclass):
    if issubclass(_member, _Loss) and not hasattr(_member, "__deprecated__"):
        _needed = inspect.signature(_member.forward).parameters
        if list(_needed) == ["self", "input", "target"]:
            add(Component("loss", _name, _member, nn.__name__))
for _name, _member in (("accuracy", Accuracy), ("MAE", MAE), ("MSE", MSE)):
    register(_member, kind="metric", name=_name)
