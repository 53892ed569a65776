"""Running a `ModelAndLoss` on its devices: DataParallel, DistributedDataParallel and fp16."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from runner.config.config import Config
from runner.config.instantiate import build
from runner.console import warn
from runner.errors import UserError
from runner.model.feature_hooks import FeatureHooks
from runner.model.fp16 import Fp32Copy, convert_to_half
from runner.model.freezing import freeze
from runner.model.model_and_loss import ForwardOptions, ModelAndLoss, Precision
from runner.runtime.devices import Devices, choose_amp, has_bf16_units
from runner.runtime.seeding import preserve_rng_state
from runner.samples import Batch, map_tensors, tensors_in
from runner.strategy import Outputs, Targets
from runner.task import Task


class ParallelModel:
    """A `ModelAndLoss` on its devices. GPUs share it through DataParallel, processes through DDP.

    Args:
        module: The module, with its weights loaded and the frozen ones marked.
        trains: Whether there will be gradients.
        always_in_eval: Submodules that stay in eval mode during training.
        find_unused: Whether DDP allows parameters without a gradient. It looks for them in every
            step, since a model may skip other layers each time.
    """

    def __init__(
        self,
        module: ModelAndLoss,
        devices: Devices,
        trains: bool,
        always_in_eval: Sequence[nn.Module] = (),
        find_unused: bool = True,
    ) -> None:
        self.module = module.to(devices.main)
        self.model = module.model
        self._devices = devices
        self._always_in_eval, self._find_unused = always_in_eval, find_unused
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
        #: False during a step for which some process has no batch, and so could not join DDP.
        self.all_have_batches = True
        # DDP cannot see the gradients that have moved to an fp32 copy: see `all_reduce_gradients`.
        if self._distributed and trains and not is_half:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._ddp = DistributedDataParallel(
                    module,
                    process_group=self._group,
                    broadcast_buffers=False,  # It would make every forward pass a collective.
                    find_unused_parameters=find_unused,
                )

    def run(
        self,
        batch: Batch,
        layers: Sequence[str] = (),
        targets: Targets | None = None,
        **options: Any,
    ) -> Outputs:
        """Run model and loss on a batch, capturing `layers`. See `ForwardOptions` for the rest."""
        hooks = FeatureHooks(self.model, layers)
        request = ForwardOptions(feature_hooks=hooks, **options)
        wrapper = self._ddp if self._uses_ddp and self.module.training else self._local
        assert wrapper
        rows = torch.empty(len(batch), device=self._devices.main)
        if len(self._devices.gpus) > 1:
            _check_splittable(batch)
        try:
            with hooks.attached():
                results = wrapper(batch.inputs, batch.target, batch.extras, rows, request, targets)
        except Exception as error:
            if "more than 1 value per channel when training" in str(error):
                raise UserError(
                    "--batch_size: BatchNorm cannot train on a single value, so each device needs "
                    "at least two samples of this size"
                ) from None
            if "Expected to have finished reduction" in str(error) and not self._find_unused:
                raise UserError(
                    "--no_find_unused_parameters: some parameters got no gradient; leave it out"
                ) from None
            error.add_note("`runner check` with the same model and loss may say how to fix this.")
            raise
        losses, prediction, features, others = results
        if request.predict:
            batch.outputs = others
        return Outputs({label: loss.mean() for label, loss in losses.items()}, prediction, features)

    @property
    def _uses_ddp(self) -> bool:
        return self._ddp is not None and self.all_have_batches

    def check_own_loss(self, example: Batch) -> None:
        """Raise unless the model returns a loss in training mode. This leaves no trace in it."""
        buffers = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        self.module.train()
        for module in self.module.modules():
            if isinstance(module, _BatchNorm):  # It cannot train on a single sample.
                module.eval()
        with torch.no_grad(), preserve_rng_state(self._devices):
            rows = torch.empty(len(example), device=self._devices.main)
            losses, *_ = self.module(example.inputs, example.target, example.extras, rows)
            for buffer, before in buffers:
                buffer.copy_(before)
        if not losses:
            raise UserError("--loss is required, since the model returns no `loss` of its own")

    def train(self) -> None:
        self.module.train()
        for module in self._always_in_eval:
            module.eval()

    def no_sync(self, unless: bool) -> AbstractContextManager[Any]:
        """Skip DDP's all-reduce for a forward and backward pass, unless it is the step's last."""
        return self._ddp.no_sync() if self._ddp and not unless else nullcontext()

    def all_reduce_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Average the gradients that DDP does not see: the fp32 copy's, and a strategy's own."""
        if not self._distributed:
            return
        shared = {*self.module.parameters()} if self._uses_ddp else set()
        if not (trained := [parameter for parameter in parameters if parameter not in shared]):
            return
        gradients = [p.grad if p.grad is not None else torch.zeros_like(p) for p in trained]
        used = gradients[0].new_tensor([p.grad is not None for p in trained])
        flat = torch.cat([used, *(gradient.flatten() for gradient in gradients)])
        dist.all_reduce(flat, group=self._group)
        sizes = [len(used), *map(torch.numel, trained)]
        used, *means = (flat / self._devices.world.size).split(sizes)
        for parameter, is_used, mean in zip(trained, used.tolist(), means, strict=True):
            parameter.grad = mean.view_as(parameter) if is_used else None

    @contextmanager
    def evaluating(self, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Switch to eval mode without gradients, with `weights` in place of the model's own."""
        state = self.model.state_dict()
        own = {name: state[name].clone() for name in weights}
        self.module.eval()
        try:
            for name, weight in weights.items():
                state[name].copy_(weight)
            self.broadcast(list(self.module.buffers()))  # each process has its own statistics
            with torch.no_grad():
                yield
        finally:
            for name, weight in own.items():
                state[name].copy_(weight)

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that the optimizer updates, by name; under fp16, the copy's."""
        copy_of = self.fp32_copy.copy_of if self.fp32_copy else {}
        named = self.module.named_parameters()
        return {name: copy_of.get(p, p) for name, p in named if p.requires_grad}

    def weights(self) -> dict[str, Any]:
        """Return the model's state dict at full precision. The tensors are not copies."""
        state = self.model.state_dict(keep_vars=True)
        copy_of = self.fp32_copy.copy_of if self.fp32_copy else {}
        return map_tensors(lambda tensor: copy_of.get(tensor, tensor).detach(), state)

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite the tensors with those of the main process."""
        if self._distributed:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), src=0, group=self._group)


def _check_splittable(batch: Batch) -> None:
    tensors = tensors_in((batch.inputs, batch.target, batch.extras))
    if any(tensor.shape[:1] != (len(batch),) for tensor in tensors):
        raise UserError(
            "DataParallel splits each tensor of a batch by its first dimension, which in this "
            "collate_fn's is not the samples; start with torchrun, or use --number_gpus 1"
        )


def wrap_model(
    model: nn.Module, config: Config, task: Task, devices: Devices, trains: bool
) -> ParallelModel:
    """Join a model with the run's loss, and apply --fp16, --amp, --freeze and --compile."""
    options = config.options
    loss = None if options.inference or config.has_own_loss else build(config, "loss", devices)
    amp = choose_amp(options.amp, devices.main)
    if amp and devices.main.type == "cpu" and not (amp == "bf16" and has_bf16_units(devices.main)):
        warn(f"--amp {amp} is many times slower than fp32 on a CPU that has no {amp} units")
    precision: Precision = "half" if options.fp16 else amp or "fp32"
    module = ModelAndLoss(model, loss, task, precision, config.has_own_loss)
    in_eval = freeze(model, options) if trains else []
    wrapped = ParallelModel(module, devices, trains, in_eval, not options.no_find_unused_parameters)
    if options.compile and trains and hasattr(config.factories["strategy"], "set_up"):
        warn(f"--compile is left out, since --strategy {config['strategy']} reaches into the model")
    elif options.compile:
        _compile(model, devices, options.compile_mode)
    elif options.compile_mode != "default":
        warn("--compile_mode has no effect without --compile")
    return wrapped


def _compile(model: nn.Module, devices: Devices, mode: str) -> None:
    if len(devices.gpus) > 1:
        raise UserError("--compile: DataParallel cannot copy a compiled model; start with torchrun")
    try:  # a missing compiler would otherwise show only at the first step
        torch.compile(torch.neg)(torch.ones(2, device=devices.main))
    except RuntimeError as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())
        raise UserError(f"--compile: it does not work here: {cause:.300}") from None
    model.compile(mode=mode)  # in place, so that the weights keep their names
