"""Trials of a model."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from runner.checkpoint.io import read_checkpoint
from runner.checks.base import (
    Check,
    Skipped,
    are_close,
    floats_in,
    is_finite,
    other_sizes,
    some_of,
    stacked,
)
from runner.errors import UserError, describe_fault
from runner.model.fp16 import convert_to_half, to_half
from runner.model.loading import load_weights
from runner.runtime.seeding import seed_everything
from runner.samples import Sample, map_tensors, tensors_in
from runner.task import Task


def awaken(model: nn.Module) -> nn.Module:
    """A last layer that starts at zero would hide whatever is wrong before it."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(std=0.01)
    return model


class ModelChecks:
    """The trials share one model, with the weights that it starts from.

    Args:
        build: Makes a new model; with True, as `--fp16` on a GPU would.
        samples: Up to three of each size, by the size's name.
    """

    def __init__(
        self,
        build: Callable[[bool], nn.Module],
        task: Task,
        samples: Mapping[str, Sequence[Sample]],
    ) -> None:
        self._build, self._task, self._sizes = build, task, samples
        self._first, *self._others = next(iter(samples.values()))
        self._model = nn.Module()

    def all(self) -> list[Check]:
        return [
            Check("builds", self._builds, is_basic=True),
            Check("output shape", self._output, self._task.input_advice, is_basic=True),
            Check("odd sizes", self._odd_sizes),
            Check("gradients", self._gradients, "Look for tensors that are changed in place."),
            Check(
                "batch independence",
                self._independence,
                "Look for a fixed batch size, or a squeeze() that names no dimension.",
            ),
            Check("save and load", self._save_and_load),
            Check(
                "half precision",
                self._half,
                "Make new tensors like the input, as x.new_zeros(...) and .to(x) do, and keep "
                "constants in buffers. Until then use --amp, not --fp16.",
            ),
        ]

    def _builds(self) -> str:
        self._model = awaken(self._build(False))
        return f"{sum(map(torch.numel, self._model.parameters())):,} parameters"

    def _output(self) -> str:
        pair = self._pair()
        with torch.no_grad():
            in_eval = self._task.forward(self._model.eval(), stacked(*pair).inputs)
        in_training = self._training_output(*pair)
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
        shapes = (
            map_tensors(lambda t: tuple(t.shape), x) for x in (stacked(*pair).inputs, prediction)
        )
        return " to ".join(map(str, shapes))[:200]

    def _odd_sizes(self) -> str:
        sizes = other_sizes(self._sizes)
        for size in sizes:
            try:
                outputs = self._predict(self._model, *self._sizes[size][:2])
                if not is_finite(outputs):
                    raise UserError("the output is not finite")
            except Exception as error:
                cause = str(error) if isinstance(error, UserError) else describe_fault(error)
                raise UserError(f"at {size}: {cause}. {self._task.size_advice}".strip()) from None
        return ", ".join(sizes)

    def _gradients(self) -> str:
        trained = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        if not trained:
            raise Skipped("there are no parameters to train")
        outputs = [t for t in floats_in(self._training_output(*self._pair())) if t.requires_grad]
        # Random weights, since a plain sum has no gradient through a softmax or a norm.
        gradients = (
            torch.autograd.grad(
                outputs,
                list(trained.values()),
                [*map(torch.randn_like, outputs)],
                allow_unused=True,
            )
            if outputs
            else [None] * len(trained)
        )
        dense = {n: g.to_dense() for n, g in zip(trained, gradients, strict=True) if g is not None}
        if unreached := [name for name in trained if name not in dense]:
            raise UserError(
                f"none reaches {some_of(unreached)}. Use them in forward, with no detach() or "
                "no_grad() on the way; or remove them, or set requires_grad to False"
            )
        if broken := [name for name, gradient in dense.items() if not is_finite(gradient)]:
            raise UserError(
                f"those of {some_of(broken)} are not finite; add a small constant under any root, "
                "logarithm or divisor"
            )
        if not any(gradient.any() for gradient in dense.values()):
            raise UserError("all are zero; look for rounding, or for units that are saturated")
        return f"reach all {len(trained)} tensors"

    def _independence(self) -> None:
        if not self._others:
            raise Skipped("there is only one sample")
        alone = self._predict(self._model, self._first)
        if not are_close(alone, self._predict(self._model, self._first, seed=1)):
            raise UserError(
                "in eval mode the same input gives different outputs; give dropout and noise "
                "training=self.training, and carry nothing from one call to the next"
            )
        rows = 1 + len(self._others)
        together = self._predict(self._model, *self._others, self._first)
        if not any(tensor.shape[:1] == (rows,) for tensor in tensors_in(together)):
            raise Skipped("the prediction has no tensor with a row for each sample")
        pairs = zip(tensors_in(alone), tensors_in(together), strict=False)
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
            other = self._build(False)
            try:
                load_weights(other, read_checkpoint(path, "").weights)
            except UserError as error:
                raise UserError(
                    f"{str(error).removeprefix(f'{path}: ')}; make every layer in __init__, and "
                    "keep only tensors and plain values in the state"
                ) from None
        pair = self._pair()
        if not are_close(self._predict(self._model, *pair), self._predict(other, *pair)):
            raise UserError(
                "a new model with the saved weights gives other outputs; keep layers in an "
                "nn.ModuleList, not a list, and other tensors in nn.Parameter or register_buffer"
            )

    def _half(self) -> None:
        model = self._build(True)
        model.load_state_dict(self._model.state_dict(), strict=False)
        convert_to_half(model, buffers=True)
        inputs = to_half(self._first.inputs)
        try:
            with _WideConvolutions():
                prediction = self._predict(model, Sample(inputs), Sample(inputs))
        except RuntimeError as error:
            if "not implemented for 'Half'" not in str(error):
                raise
            raise Skipped(f"on a CPU, {error}") from None
        if not is_finite(prediction):
            raise UserError(
                "the output is not finite: half precision ends at 65,504 and rounds 1e-8 to zero. "
                "Scale the input down and take sums in fp32; or use --amp bf16"
            )

    def _pair(self) -> list[Sample]:
        """Two of one shape, since BatchNorm cannot train on one."""
        alike = [sample for sample in self._others if sample.shapes() == self._first.shapes()]
        return [self._first, *(alike or [self._first])[:1]]

    def _predict(self, model: nn.Module, *samples: Sample, seed: int = 0) -> Any:
        seed_everything(seed)
        with torch.no_grad():
            return self._task.raw_prediction(
                self._task.forward(model.eval(), stacked(*samples).inputs)
            )

    def _training_output(self, *samples: Sample) -> Any:
        return self._task.forward(self._model.train(), stacked(*samples).inputs)


class _WideConvolutions(TorchFunctionMode):
    """Sums in fp32 and rounds to half, as a GPU does. A CPU's own way is some 60 times slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_convolution = getattr(func, "__name__", "").startswith("conv")
        given = (args, kwargs or {})
        if is_convolution and {tensor.dtype for tensor in tensors_in(given)} == {torch.float16}:
            args, kwargs = map_tensors(torch.Tensor.float, given)
            return func(*args, **kwargs).half()
        return func(*args, **kwargs or {})
