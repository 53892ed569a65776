"""`--fp16`: a model in half precision, and the fp32 copy that the optimizer updates."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from runner.samples import map_tensors


def convert_to_half(model: nn.Module, buffers: bool) -> None:
    """Convert a model to fp16 in place, except BatchNorm, whose statistics need the range."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            continue
        own: list[torch.Tensor] = [*module.parameters(recurse=False)]
        own += module.buffers(recurse=False) if buffers else []
        for tensor in own:
            if tensor.is_floating_point():
                tensor.data = tensor.data.half()


def to_half(inputs: Any) -> Any:
    return map_tensors(lambda t: t.half() if t.is_floating_point() else t, inputs)


def to_float(value: Any) -> Any:
    return map_tensors(lambda t: t.float() if t.dtype in (torch.half, torch.bfloat16) else t, value)


class Fp32Copy:
    """Master weights in fp32, in which small updates are not rounded away."""

    def __init__(self, module: nn.Module) -> None:
        self.copy_of: dict[torch.Tensor, nn.Parameter] = {
            weight: nn.Parameter(weight.detach().clone(), weight.requires_grad)
            for weight in module.parameters()
        }

    def take_gradients(self) -> None:
        """Add the model's gradients into the copy's, where they accumulate in fp32."""
        for weight, copy in self.copy_of.items():
            if weight.grad is not None:
                gradient = weight.grad.float()
                copy.grad = gradient if copy.grad is None else copy.grad + gradient
                weight.grad = None

    @torch.no_grad()
    def update_model(self) -> None:
        for weight, copy in self.copy_of.items():
            weight.copy_(copy)

    def restore(self, module: nn.Module) -> None:
        """Put the module back into fp32, with the copy's weights, once training has ended."""
        for weight, copy in self.copy_of.items():
            weight.grad, weight.data = None, copy.data
        for buffer in module.buffers():
            buffer.data = to_float(buffer.data)
