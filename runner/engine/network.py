"""A `ModelAndLoss` on its devices and in its precision."""

from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from runner.engine.devices import Devices
from runner.engine.half import Fp32Copy, halve
from runner.engine.model_and_loss import ModelAndLoss
from runner.samples import Batch, map_tensors


class Network:
    def __init__(self, module: ModelAndLoss, devices: Devices, fp16: bool, trains: bool) -> None:
        self.module = module.to(devices.main)
        self.fp32_copy = Fp32Copy(module) if fp16 and trains else None  # before any is rounded
        self._fp16 = fp16
        self._on_cpu = not devices.gpus
        if fp16:
            halve(module.model, buffers=not self._on_cpu)
        # With a single GPU the wrapper only calls the module; on a CPU it would move it to one.
        self._wrapped = nn.DataParallel(module, devices.gpus) if devices.gpus else module

    def __call__(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
        """The batch's mean losses by label, and its prediction."""
        inputs = batch.inputs
        if self._fp16 and not self._on_cpu:
            inputs = map_tensors(lambda t: t.half() if t.is_floating_point() else t, inputs)
        arguments = (inputs, batch.target, batch.extras, torch.empty(len(batch)))
        if self._fp16 and self._on_cpu:
            # Most CPUs convolve halves some 60 times slower, so they are widened for each call.
            widened = {name: weight.float() for name, weight in self.module.named_parameters()}
            losses, prediction = functional_call(self.module, widened, arguments)
        else:
            losses, prediction = self._wrapped(*arguments)
        return {label: loss.mean() for label, loss in losses.items()}, prediction

    def trained_parameters(self) -> list[nn.Parameter]:
        """What the optimizer updates."""
        parameters = self.fp32_copy.parameters() if self.fp32_copy else self.module.parameters()
        return [parameter for parameter in parameters if parameter.requires_grad]

    def weights(self) -> dict[str, torch.Tensor]:
        """The model's state at full precision."""
        state = self.module.model.state_dict(keep_vars=True)
        copy_of = self.fp32_copy.copy_of if self.fp32_copy else {}
        return {
            name: map_tensors(lambda tensor: copy_of.get(tensor, tensor).detach(), value)
            for name, value in state.items()
        }
