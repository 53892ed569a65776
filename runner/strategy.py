"""A strategy is one training step. The engine keeps precision, accumulation and processes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from runner.samples import Batch

#: Batch means by label. The first is minimised; all are logged.
Losses = Mapping[str, torch.Tensor]


class Outputs(NamedTuple):
    """What a model has made of a batch. `features` are the chosen layers' outputs, in fp32."""

    losses: dict[str, torch.Tensor]
    prediction: Any
    features: list[torch.Tensor]


class Models(Protocol):
    """The run's model, and those that the strategy has loaded."""

    #: For hooks and for its parameters. To run it, call `run`.
    model: nn.Module

    def run(
        self,
        batch: Batch,
        model: str = "model",
        layers: Sequence[str] = (),
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> Outputs:
        """Run a model. One that was loaded gives only features, without gradients.

        Args:
            batch: Its input.
            model: Its slot.
            layers: Submodules by name. A number N also stands for `layers.N`.
            weights: Tensors to use in place of the parameters of these names.
        """


class Setup(Models, Protocol):
    """What the engine offers a strategy before a stage's first step."""

    #: One training sample, to learn shapes from.
    example: Batch

    def build(self, slot: str, **given: Any) -> Any:
        """A new object of the slot's class, with values for the slot's `given` parameters."""

    def load(self, slot: str) -> nn.Module:
        """The model in a slot of that kind, with its weights. It stays as it is, in eval mode."""

    def train(self, name: str, module: nn.Module, optimizer: str = "optimizer") -> None:
        """Have the optimizer in that slot train a module, in fp32.

        The engine moves it to the device, keeps it alike in all processes, and resumes it. It is
        no part of the model's weights.
        """

    def read_weights(self, path: Any) -> dict[str, torch.Tensor]:
        """The tensors in a checkpoint, or in the best one of a run's folder."""


class Step(Models, Protocol):
    """What the engine offers a strategy for one training step."""

    #: Counted from 1 over the whole run.
    number: int
    #: How much of its stage is done with this step, from 0 to 1.
    fraction: float
    #: The old name of `fraction`.
    share: float

    def forward(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
        """The run's losses and the prediction, both with gradients."""

    def update(self, losses_of: Callable[[Batch], Losses], *optimizers: str) -> None:
        """Call `losses_of` on each of the step's batches, and move the weights once.

        Args:
            losses_of: For the model's optimizer, it has to run the model.
            optimizers: The slots of those that step; by default the model's. What the others
                train gets no gradient.
        """

    def measure(self, values_of: Callable[[Batch], Mapping[str, Any]]) -> None:
        """Log the means of these values over the step's batches, without gradients."""

    def weights(self) -> dict[str, torch.Tensor]:
        """The model's live tensors at full precision."""


class Strategy:
    """The supervised step. A class of your own needs only `take_step`.

    It may also have any of these, none of which this class defines:

    - `slots`, further `runner.Slot`s, and `slot_defaults`, values for their flags
    - `set_up(setup)`, which is called with a `Setup` before each stage
    - `validation_scores(models, batch)`, further batch means to record in validation
    - `stage_score`, the one of those whose lowest value is a stage's best
    - `publish(weights)`, tensors to validate and to save in place of some of those given
    - `best_among()`, a plain value whose every change starts the best checkpoints anew
    - `state_family`, a word that it shares with the strategies whose state it can take over
    """

    def take_step(self, step: Step) -> None:
        step.update(lambda batch: step.forward(batch)[0])

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values that a resumed run gets back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
