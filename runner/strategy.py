"""`Strategy`: a custom training step. The engine still handles fp16, accumulation and DDP."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from runner.samples import Batch

#: Batch means by name. The first is minimised; all are logged.
Losses = Mapping[str, torch.Tensor]
#: For each loss of `Setup.add_loss` that is to run, by slot: its target and its extras by name.
Targets = Mapping[str, tuple[Any, Mapping[str, torch.Tensor]]]


class Outputs(NamedTuple):
    """A model's results for one batch.

    Args:
        losses: The loss's batch means, by name.
        prediction: What `Task.prediction` makes of the model's output.
        features: The requested layers' outputs, in fp32.
    """

    losses: dict[str, torch.Tensor]
    prediction: Any
    features: list[torch.Tensor]


class Models(Protocol):
    """Runs the model that is being trained, or one that the strategy has loaded."""

    #: The model that is being trained, for hooks and parameters. To run it, call `run`.
    model: nn.Module

    def run(
        self,
        batch: Batch,
        model: str = "model",
        layers: Sequence[str] = (),
        weights: Mapping[str, torch.Tensor] | None = None,
        targets: Targets | None = None,
    ) -> Outputs:
        """Run a model on a batch. A loaded model, such as a teacher, gives only detached features.

        Args:
            batch: The input.
            model: The model's slot.
            layers: The submodules whose outputs to return. A number N also means `layers.N`.
            weights: Tensors to use in place of the parameters of the same names.
            targets: A target and extras for losses of `Setup.add_loss`, by slot. Their values
                follow those of `--loss`, under names such as "distill_loss/EPE".
        """


class Teacher(Protocol):
    """A frozen model of the run's task, whose outputs can be the student's target."""

    #: The bare module.
    model: nn.Module
    #: A hash of all that its outputs depend on besides the inputs: weights, flags and precision.
    fingerprint: str

    def inputs(self, batch: Batch) -> Any:
        """Return its own view of a batch's samples, such as larger images."""

    def outputs(self, inputs: Any) -> dict[str, torch.Tensor]:
        """Run it on such inputs. Each of the tensors has one row for each sample."""

    def target(
        self, outputs: Mapping[str, torch.Tensor], batch: Batch
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        """Turn its outputs into a target and extras for the student's view of the batch."""


class Setup(Models, Protocol):
    """What a strategy's `set_up` can use, before the first step of each stage."""

    #: A batch of one training sample, to read shapes from.
    example: Batch

    def build(self, slot: str, **given: Any) -> Any:
        """Construct the slot's component, with values for the slot's `given` parameters."""

    def load(self, slot: str, own_size: bool = False) -> nn.Module:
        """Load the model in a slot, such as a teacher. It is frozen and in eval mode.

        It gets the run's inputs, or with `own_size` the same crops at its own image size.
        """

    def load_teacher(self, slot: str, clean_view: bool = False) -> Teacher:
        """Load a model whose outputs are to be a target. See `Task.adapt_to_teacher`."""

    def add_loss(self, slot: str) -> Any:
        """Build the loss in a slot, and return it. `run` calls it as it does `--loss`."""

    def train(self, name: str, module: nn.Module, optimizer: str = "optimizer") -> None:
        """Register an extra module, to be trained in fp32 by the optimizer in the given slot.

        The engine moves it to the device, keeps it in sync across processes, and resumes it. It is
        not part of the model's weights.
        """

    def read_weights(self, path: Any) -> dict[str, torch.Tensor]:
        """Read the state dict of a checkpoint, or of the best checkpoint in a run's folder."""


class Step(Models, Protocol):
    """What a strategy's `take_step` can use during one training step."""

    #: The step's number, counted from 1 over the whole run.
    number: int
    #: The fraction of the stage that is done after this step, from 0 to 1.
    fraction: float
    #: The old name of `fraction`.
    share: float

    def forward(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
        """Run the model and the loss. Return the losses and the prediction, with gradients."""

    def update(self, losses_of: Callable[[Batch], Losses], *optimizers: str) -> None:
        """Backpropagate `losses_of(batch)` for each of the step's batches, then step once.

        Args:
            losses_of: Returns losses by name. For the model's optimizer, it has to run the model.
            optimizers: The slots of the optimizers to step; by default the model's. The other
                optimizers' parameters get no gradient.
        """

    def measure(self, values_of: Callable[[Batch], Mapping[str, Any]]) -> None:
        """Log the means of `values_of(batch)` over the step's batches, without gradients."""

    def weights(self) -> dict[str, torch.Tensor]:
        """Return the model's state dict at full precision. The tensors are not copies."""


class Strategy:
    """The supervised training step. A class of your own needs only `take_step`.

    `runner.StrategyHooks` lists the optional methods and attributes, such as `set_up`.
    """

    def take_step(self, step: Step) -> None:
        """Do one training step, which has to call `step.update` at least once."""
        step.update(lambda batch: step.forward(batch)[0])

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values to store in checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, when a run is resumed."""
