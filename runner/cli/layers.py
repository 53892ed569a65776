"""`runner inspect --layers`: list a model's layers with the shapes of their outputs."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from runner.config.config import COMMAND_LINE, Layer
from runner.config.instantiate import build_task
from runner.console import console, show_result
from runner.data.examples import example_samples
from runner.engine.load import ModelLoader
from runner.errors import UserError
from runner.model.model_and_loss import run_model
from runner.samples import stack_by_shape, tensors_in


def list_layers(flags: Mapping[str, Any], depth: int, size: tuple[int, ...] | None) -> None:
    """Run the model that `flags` mean on one sample, and print its layers as they finish."""
    loader = ModelLoader([Layer(COMMAND_LINE, flags)])
    config, datasets = loader.config, loader.config.slots_of_kind("dataset")
    loader.refuse_other_flags([f for slot in datasets for f in config.slot_settings(slot.name)])
    task = build_task(config)
    with console.muted():  # Random weights do not matter here, so they need no warning.
        model = loader.load()
    task.adapt_to_model(model, [])
    (batch,) = stack_by_shape([(0, example_samples(config, task, size)[0])])

    shapes: dict[str, str] = {}
    calls = Counter[str]()

    def record(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if tensors := tensors_in(output):
            shapes[name] = _format_shape(tensors[0])
            calls[name] += 1

    layers = {name: layer for name, layer in model.named_modules() if name.count(".") < depth}
    del layers[""]
    with torch.no_grad(), ExitStack() as hooks:
        for name, layer in layers.items():
            if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        run_model(task, model, batch.inputs)
    if not shapes:
        raise UserError(f"{config['model']} has no layers whose outputs can be read")

    inputs = ", ".join(map(_format_shape, tensors_in(batch.inputs)))
    show_result(f"The layers of {config['model']}, and their outputs for an input of {inputs}:")
    kinds = {name: type(layers[name]).__name__ for name in shapes}
    name_width, kind_width = max(map(len, shapes)), max(map(len, kinds.values()))
    for name, shape in shapes.items():
        repeats = f" (the last of {calls[name]} calls)" if calls[name] > 1 else ""
        show_result(f"  {name:<{name_width}}  {kinds[name]:<{kind_width}}  {shape}{repeats}")


def _format_shape(tensor: torch.Tensor) -> str:
    return "×".join(map(str, tensor.shape)) or "a number"
