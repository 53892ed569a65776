"""A `ModelAndLoss` on its devices and in its precision."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runner.errors import UserError
from runner.model.feature_hooks import FeatureHooks
from runner.model.fp16 import Fp32Copy, convert_to_half
from runner.model.model_and_loss import ModelAndLoss, Request
from runner.runtime.devices import Devices
from runner.samples import Batch, map_tensors
from runner.strategy import Outputs


class ParallelModel:
    """Calling it gives a batch's mean losses by label, and its prediction.

    Args:
        module: With its weights loaded, and those that are frozen marked so.
        devices: Several GPUs share it through DataParallel, several processes through DDP.
        trains: Whether there will be gradients.
        always_in_eval: Submodules that stay in eval mode during training.
    """

    def __init__(
        self,
        module: ModelAndLoss,
        devices: Devices,
        trains: bool,
        always_in_eval: Sequence[nn.Module] = (),
    ) -> None:
        self.module = module.to(devices.main)
        self._devices = devices
        self._always_in_eval = always_in_eval
        self._distributed = devices.world.size > 1
        self._group = devices.world.gpu_group if self._distributed and devices.gpus else None
        self.broadcast([*module.parameters(), *module.buffers()])

        is_half = module.precision == "half"
        self.fp32_copy = Fp32Copy(module) if is_half and trains else None  # before any rounding
        if is_half:
            convert_to_half(module.model, buffers=devices.main.type != "cpu")

        # With a single GPU the wrapper only calls the module; on a CPU it would move it to one.
        self._local = nn.DataParallel(module, devices.gpus) if devices.gpus else module
        self._ddp = None
        # DDP cannot see the gradients that have moved to an fp32 copy: see `average_gradients`.
        if self._distributed and trains and not is_half:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._ddp = DistributedDataParallel(
                    module,
                    process_group=self._group,
                    broadcast_buffers=False,  # or every forward would have to be in step
                    find_unused_parameters=True,  # a head that the loss does not read
                )

    def __call__(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
        return self.run(batch)[:2]

    def run(
        self,
        batch: Batch,
        attached: bool = False,
        predicts: bool = True,
        layers: Sequence[str] = (),
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> Outputs:
        taps = FeatureHooks(self.module.model, layers)
        request = Request(predicts, weights or {}, taps)
        wrapped = self._ddp if self._ddp and self.module.training else self._local
        rows = torch.empty(len(batch), device=self._devices.main)
        try:
            with taps.attached():
                losses, *others = wrapped(
                    batch.inputs, batch.target, batch.extras, rows, attached, request
                )
        except Exception as error:
            if "more than 1 value per channel when training" in str(error):
                raise UserError(
                    "--batch_size: BatchNorm cannot train on a single value, so each device needs "
                    "at least two samples of this size"
                ) from None
            error.add_note("`runner check` with the same model and loss may say how to mend this.")
            raise
        return Outputs({label: loss.mean() for label, loss in losses.items()}, *others)

    def train(self) -> None:
        self.module.train()
        for module in self._always_in_eval:
            module.eval()

    def accumulating(self, more_follow: bool) -> AbstractContextManager[Any]:
        """Around a forward and backward pass. Only a step's last one talks to other processes."""
        return self._ddp.no_sync() if self._ddp and more_follow else nullcontext()

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Do once a step what DDP does for its own: for the fp32 copy, and a strategy's modules."""
        if not self._distributed:
            return
        shared = {*self.module.parameters()} if self._ddp else set()
        if not (trained := [parameter for parameter in parameters if parameter not in shared]):
            return
        gradients = [p.grad if p.grad is not None else torch.zeros_like(p) for p in trained]
        used = gradients[0].new_tensor([p.grad is not None for p in trained])
        flat = torch.cat([used, *(gradient.flatten() for gradient in gradients)])
        dist.all_reduce(flat, group=self._group)
        used, *means = (flat / self._devices.world.size).split(
            [len(used), *map(torch.numel, trained)]
        )
        for parameter, is_used, mean in zip(trained, used.tolist(), means, strict=True):
            parameter.grad = mean.view_as(parameter) if is_used else None

    @contextmanager
    def scoring(self, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Eval mode, with `weights` in place of the model's own, and alike in every process."""
        state = self.module.model.state_dict()
        own = {name: state[name].clone() for name in weights}
        self.module.eval()
        try:
            for name, weight in weights.items():
                state[name].copy_(weight)
            self.broadcast(list(self.module.buffers()))  # statistics drift apart
            with torch.no_grad():
                yield
        finally:
            for name, weight in own.items():
                state[name].copy_(weight)

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """What the optimizer updates, by name."""
        copy_of = self.fp32_copy.copy_of if self.fp32_copy else {}
        named = self.module.named_parameters()
        return {name: copy_of.get(p, p) for name, p in named if p.requires_grad}

    def weights(self) -> dict[str, Any]:
        """The model's state at full precision. These are its live tensors, not copies."""
        state = self.module.model.state_dict(keep_vars=True)
        copy_of = self.fp32_copy.copy_of if self.fp32_copy else {}
        return map_tensors(lambda tensor: copy_of.get(tensor, tensor).detach(), state)

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors if self._distributed else ():
            dist.broadcast(tensor.detach(), src=0, group=self._group)
