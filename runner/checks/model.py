"""Checks of a model: output shapes, gradients, batch independence, saving and half precision."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from runner.checkpoint.io import read_checkpoint
from runner.checks import base
from runner.checks.base import Check, Skipped, are_close, floats_in, is_finite, stack
from runner.components.kinds import requires_target
from runner.errors import UserError, describe_exception, format_names
from runner.model.fp16 import convert_to_half, to_half
from runner.model.loading import load_weights
from runner.model.model_and_loss import run_model
from runner.outputs import NamedOutputs
from runner.runtime.seeding import seed_everything
from runner.samples import Sample, map_tensors, tensors_in
from runner.task import Task


class ModelChecks:
    """Yields the checks of a model. `build(half=True)` builds it as --fp16 on a GPU would."""

    def __init__(self, build: Callable[..., nn.Module], task: Task, samples: base.SamplesBySize):
        self._build, self._task, self._samples = build, task, samples
        self._first, *self._others = next(iter(samples.values()))
        # Two samples of one shape, since BatchNorm cannot train on a single one.
        alike = [sample for sample in self._others if sample.shapes() == self._first.shapes()]
        self._pair = self._first, (alike or [self._first])[0]

    def __iter__(self) -> Iterator[Check]:
        yield Check("builds", self._builds, is_fatal=True)
        yield Check("output shape", self._output_shape, self._task.input_advice, is_fatal=True)
        yield Check("odd sizes", self._odd_sizes)
        yield Check("gradients", self._gradients, "Look for tensors that are changed in place.")
        advice = "Look for a fixed batch size, or a squeeze() that names no dimension."
        yield Check("batch independence", self._batch_independence, advice)
        yield Check("save and load", self._save_and_load)
        advice = (
            "Make new tensors like the input, as x.new_zeros(...) and .to(x) do, and keep "
            "constants in buffers. Until then use --amp, not --fp16."
        )
        yield Check("half precision", self._half_precision, advice)

    def _builds(self) -> str:
        self._model = base.randomize_zeros(self._build())  # the later checks share it
        return f"{sum(map(torch.numel, self._model.parameters())):,} parameters"

    def _output_shape(self) -> str:
        with torch.no_grad():
            in_eval = run_model(self._task, self._model.eval(), stack(*self._pair).inputs).main
        in_training = self._in_training().main
        prediction = self._task.raw_prediction(in_eval)
        for mode, output in (("eval", prediction), ("training", in_training)):
            if not tensors_in(output):
                raise UserError(f"in {mode} mode forward returns no tensor")
            if not is_finite(output):
                raise UserError(
                    f"in {mode} mode the output is not finite; look for a division by zero, "
                    "or a logarithm or root of what may be negative"
                )
        self._task.review_output(in_eval, in_training)
        shapes = map_tensors(lambda t: tuple(t.shape), [stack(*self._pair).inputs, prediction])
        return f"{shapes[0]} to {shapes[1]}"[:200]

    def _odd_sizes(self) -> str:
        sizes = base.other_sizes(self._samples)
        for size in sizes:
            try:
                if not is_finite(self._predict(self._model, *self._samples[size][:2])):
                    raise UserError("the output is not finite")
            except Exception as error:
                cause = str(error) if isinstance(error, UserError) else describe_exception(error)
                raise UserError(f"at {size}: {cause}. {self._task.size_advice}".strip()) from None
        return ", ".join(sizes)

    def _gradients(self) -> str:
        trained = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        if not trained:
            raise Skipped("there are no parameters to train")
        output = self._in_training()
        if outputs := [tensor for tensor in floats_in(output) if tensor.requires_grad]:
            # Random weights, since a plain sum has no gradient through a softmax or a norm.
            torch.autograd.backward(outputs, [torch.randn_like(tensor) for tensor in outputs])
        gradients = {name: p.grad.to_dense() for name, p in trained.items() if p.grad is not None}
        self._model.zero_grad()
        if unreached := [name for name in trained if name not in gradients]:
            raise UserError(
                f"none reaches {format_names(unreached)}. Use them in forward, with no detach() or "
                "no_grad() on the way; or remove them, or set requires_grad to False"
            )
        if bad := [name for name, gradient in gradients.items() if not is_finite(gradient)]:
            raise UserError(f"those of {format_names(bad)} are not finite; {base.EPSILON_ADVICE}")
        if not any(gradient.any() for gradient in gradients.values()):
            raise UserError("all are zero; look for rounding, or for units that are saturated")
        return f"reach all {len(trained)} tensors"

    def _batch_independence(self) -> None:
        if not self._others:
            raise Skipped("there is only one sample")
        alone = self._predict(self._model, self._first)
        if not are_close(alone, self._predict(self._model, self._first, seed=1)):
            raise UserError(
                "in eval mode the same input gives different outputs; give dropout and noise "
                "training=self.training, and carry nothing from one call to the next"
            )
        rows = 1 + len(self._others)
        together = tensors_in(self._predict(self._model, *self._others, self._first))
        if not any(tensor.shape[:1] == (rows,) for tensor in together):
            raise Skipped("the prediction has no tensor with a row for each sample")
        pairs = zip(tensors_in(alone), together, strict=False)
        if not all(are_close(one, many[-1:]) for one, many in pairs if many.shape[:1] == (rows,)):
            raise UserError(
                "a sample's output depends on the rest of its batch; leave dimension 0 out of "
                "means, norms, view() and squeeze()"
            )

    def _save_and_load(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "weights.pth")
            torch.save({"state_dict": self._model.state_dict()}, path)
            seed_everything(1)
            copy = self._build()
            try:
                load_weights(copy, read_checkpoint(path, "").weights)
            except UserError as error:
                raise UserError(
                    f"{error.args[0]}; make every layer in __init__, and "
                    "keep only tensors and plain values in the state"
                ) from None
        if not are_close(self._predict(self._model, *self._pair), self._predict(copy, *self._pair)):
            raise UserError(
                "a new model with the saved weights gives other outputs; keep layers in an "
                "nn.ModuleList, not a list, and other tensors in nn.Parameter or register_buffer"
            )

    def _half_precision(self) -> None:
        model = self._build(half=True)
        model.load_state_dict(self._model.state_dict(), strict=False)
        convert_to_half(model, buffers=True)
        sample = Sample(to_half(self._first.inputs))
        try:
            with _ConvolveInFloat32():
                prediction = self._predict(model, sample, sample)
        except RuntimeError as error:
            if "not implemented for 'Half'" not in str(error):
                raise
            raise Skipped(f"on a CPU, {error}") from None
        if not is_finite(prediction):
            raise UserError(
                "the output is not finite: half precision ends at 65,504 and rounds 1e-8 to zero. "
                "Scale the input down and take sums in fp32; or use --amp bf16"
            )

    @torch.no_grad()
    def _predict(self, model: nn.Module, *samples: Sample, seed: int = 0) -> Any:
        seed_everything(seed)
        outputs = run_model(self._task, model.eval(), stack(*samples).inputs)
        return self._task.raw_prediction(outputs.main)

    def _in_training(self) -> NamedOutputs:
        batch = stack(*self._pair)
        target = batch.target if requires_target(self._model) else None
        return run_model(self._task, self._model.train(), batch.inputs, target)


class _ConvolveInFloat32(TorchFunctionMode):
    """Runs fp16 convolutions in fp32 and rounds them, like a GPU. CPU fp16 is 60 times slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_convolution = getattr(func, "__name__", "").startswith("conv")
        given = (args, kwargs or {})
        if is_convolution and {tensor.dtype for tensor in tensors_in(given)} == {torch.float16}:
            args, kwargs = map_tensors(torch.Tensor.float, given)
            return func(*args, **kwargs).half()
        return func(*args, **kwargs or {})
