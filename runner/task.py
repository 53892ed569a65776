"""What the core needs to know about a kind of problem. The core itself knows none."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_convert

from runner.components.registry import Choice
from runner.errors import UserError
from runner.introspection import signature_of
from runner.samples import Batch, Sample


class Metric(Protocol):
    """A score that is gathered batch by batch."""

    #: None for a figure that is only for reference, and has no best checkpoint.
    higher_is_better: bool | None

    def update(self, prediction: Any, batch: Batch) -> None:
        """Under another name and annotation, the second parameter gets the target alone."""

    def merge(self, other: Self) -> None:
        """Take in what another process has gathered: sums and counts, never averages."""

    def compute(self) -> float | None:
        """The score so far, or None if nothing could be scored."""


class Writer(Protocol):
    """Saves predictions. It touches the disk only from its first `write` on."""

    folders: list[Path]

    def write(self, prediction: Any, batch: Batch) -> None: ...

    def finish(self, indices: list[int]) -> None:
        """Called in one process, with the samples that all of them have written."""


class Report(Protocol):
    """What `--evaluate` gathers of one validation set, beyond the chosen metrics."""

    def update(self, prediction: Any, batch: Batch) -> None: ...

    def merge(self, other: Self) -> None: ...

    def scores(self) -> dict[str, float]:
        """For the table and result.json."""

    def finish(self, folder: Path, dataset: Any) -> None:
        """Write its files. It is called in one process."""


class Task:
    """A kind of problem. Its constructor's parameters are flags, with no prefix."""

    #: Values for flags that the user leaves alone, above all each slot's class.
    defaults: ClassVar[Mapping[str, Any]] = {}
    #: The task's flags that a component receives when its constructor names them.
    shared_options: ClassVar[tuple[str, ...]] = ()
    #: What `learn_facts` tells, with values for when there is no data. A model, a loss or a
    #: metric receives those that its constructor names.
    facts: ClassVar[Mapping[str, Any]] = {}
    #: The task's flags that a metric receives when its constructor names them.
    metric_options: ClassVar[tuple[str, ...]] = ()
    #: The task's flags that weights depend on, and that are therefore loaded with them.
    weight_options: ClassVar[tuple[str, ...]] = ()
    #: The task's flags that `forward` depends on, which `runner.load_predictor` takes too.
    prediction_options: ClassVar[tuple[str, ...]] = ()
    #: How far an exported model's output may be from PyTorch's; None for 0.1 % of its largest.
    export_tolerance: ClassVar[float | None] = None
    #: Settings with which `runner check` tries a loss: above all a small model.
    trial_defaults: ClassVar[Mapping[str, Any]] = {}
    #: What `runner check` advises when a model fails on the first of `trial_items`.
    input_advice: ClassVar[str] = ""
    #: What it advises when a model fails on the other sizes.
    size_advice: ClassVar[str] = ""

    @classmethod
    def recognise(cls, weights: Mapping[str, torch.Tensor]) -> Choice | None:
        """The model that bare weights belong to, if their names and shapes tell."""
        return None

    @classmethod
    def facts_of(cls, weights: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Those that the shapes of bare weights tell."""
        return {}

    def learn_facts(
        self, datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
    ) -> dict[str, Any]:
        """Plain values that the data decides, which checkpoints then store.

        If they differ from a checkpoint's, the tensors whose shapes follow them start anew.

        Args:
            datasets: By slot.
            known: Those of the weights that the run starts from.
            are_fixed: Whether the data has to fit those, as it has unless a new training starts.
        """
        return dict(known)

    def fallback_dataset(self, slot: str, named: Mapping[str, Choice]) -> Choice | None:
        """Data for a slot that the user left alone, and whose default folder is absent.

        Args:
            slot: The slot to fill, such as "validation_dataset".
            named: The dataset slots that the user did fill.
        """
        return None

    def held_out(self, training: Choice) -> Choice | None:
        """Data that a training set keeps aside. It is validated on, unless the user names other."""
        return None

    def matching_settings(self, validation: Choice, training: Choice) -> Mapping[str, Any]:
        """What a validation set takes over from a training set, unless the user has set it."""
        return {}

    def check_dataset(self, dataset: Any, phase: str) -> None:
        """Raise `UserError` now for what would otherwise stop the run much later."""

    def trial_items(self) -> dict[str, list[Any]]:
        """Generated dataset items for `runner check`: three of each size, the easiest first.

        Without any, it needs a dataset to be named.
        """
        return {}

    def example_samples(self, size: tuple[int, ...] | None) -> list[Sample]:
        """Three samples of one shape for `runner export`, of its `--size` if that is given.

        Without any, it needs a dataset to be named.
        """
        if size:
            return [Sample(torch.randn(size)) for _ in range(3)]
        items = next(iter(self.trial_items().values()), [])
        return [self.prepare(item, "validation") for item in items]

    def review_output(self, in_eval: Any, in_training: Any) -> None:
        """For `runner check`: raise `UserError` if `forward`'s outputs look like a mistake."""

    def review_samples(self, samples: list[Sample]) -> None:
        """For `runner check`: raise `UserError` if a dataset's samples look like a mistake."""

    def dataset_trials(self) -> Mapping[str, Callable[[Any], str | None]]:
        """Further trials of a dataset for `runner check`, by title.

        Each raises `UserError`, or returns a few words on what it saw, or None if it cannot judge.
        """
        return {}

    def prepare(self, item: Any, phase: str) -> Sample:
        """Turn a dataset's item into a sample, for "training", "validation" or "inference"."""
        return Sample(*default_convert(tuple(item)))

    def read_sample(self, dataset: Any, index: int, phase: str, step_seed: int) -> Sample:
        """For a task that reads further items, or that makes one choice for a whole step.

        `step_seed` is the same for all of a step's samples, in every process.
        """
        return self.prepare(dataset[index], phase)

    def sampling_weights(
        self, datasets: Sequence[Any], feedback: Mapping[str, Any]
    ) -> np.ndarray | None:
        """How often the next epoch should draw each sample; None for each of them once.

        Args:
            datasets: The training sets, whose samples count one after another.
            feedback: What the metrics' `feedback()` gave at the last validation.
        """
        return None

    def forward(self, model: nn.Module, inputs: Any) -> Any:
        return model(inputs)

    def prediction(self, output: Any) -> Any:
        """The part of `forward`'s output that metrics, pictures and writers read."""
        return output

    def raw_prediction(self, output: Any) -> Any:
        """The prediction before any step that picks or sorts, which is exported and checked."""
        return self.prediction(output)

    def compute_loss(
        self, loss: nn.Module, output: Any, target: Any, extras: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Labelled batch means. The first is minimised; all are logged."""
        wanted = _parameter_names(getattr(type(loss), "forward", type(loss).__call__))
        value = loss(output, target, **{name: extras[name] for name in extras if name in wanted})
        return _labelled(value, loss)

    def describe_sample(self, dataset: Any, index: int) -> str:
        """What a message calls a sample."""
        return str(index)

    def preview_images(self, prediction: Any, batch: Batch, row: int) -> dict[str, np.ndarray]:
        """Draw one sample of a batch for TensorBoard, as H×W×3 uint8 images by name."""
        return {}

    def pictures(self, prediction: Any, batch: Batch, row: int) -> dict[str, np.ndarray]:
        """The old name of `preview_images`. The engine calls it, so that overrides still work."""
        return self.preview_images(prediction, batch, row)

    def report(self) -> Report | None:
        return None

    def saved_predictions(self, folder: Path, dataset: Any) -> Callable[[Batch], Any]:
        """For `--predictions`: what reads a batch's prediction from the files in `folder`."""
        raise UserError("this task cannot read predictions from files")

    def writer(self, stem: Path, dataset: Any, rendering: bool) -> Writer | None:
        """What saves the predictions on `dataset`, if the task's flags ask for that.

        Args:
            stem: The start of each output folder's path.
            dataset: The inference set.
            rendering: True under `--render_validation`, which asks for output by itself.
        """
        return None

    def unused_options(self, phases: tuple[str, ...]) -> list[str]:
        """A warning for each of the task's flags that is useless, or missed, in these phases."""
        return []


@cache
def _parameter_names(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(signature_of(function).parameters)


def _labelled(value: Any, loss: Any) -> dict[str, torch.Tensor]:
    """A list is labelled by the loss's `loss_labels`, as in flownet2-pytorch."""
    name = getattr(loss, "__name__", type(loss).__name__)
    if isinstance(value, Mapping):
        labelled = dict(value)
    elif isinstance(value, list | tuple):
        labels = getattr(loss, "loss_labels", [name])
        labels = [labels] if isinstance(labels, str) else list(labels)
        if len(labels) == 1 and isinstance(labels[0], list | tuple):  # from a stray comma
            labels = list(labels[0])
        labelled = {}
        for number, term in enumerate(value):
            is_new = number < len(labels) and labels[number] not in labelled
            labelled[labels[number] if is_new else f"{name}_{number + 1}"] = term
    else:
        labelled = {name: value}
    first = next(iter(labelled.values()), None)
    if not isinstance(first, torch.Tensor):
        raise UserError(f"--loss {name}: it returned {type(first).__name__}, not a tensor")
    return {label: torch.as_tensor(term).to(first) for label, term in labelled.items()}
