"""`Task`: what the engine needs to know about a kind of problem, such as flow or detection."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import default_convert

from runner.compat import label_losses
from runner.console import warn
from runner.errors import UserError
from runner.hooks import LossHooks, hooks_of
from runner.introspection import named_parameters
from runner.outputs import USUAL_NAMES, call_with_outputs, main_output_after, split_outputs
from runner.samples import Batch, Sample, map_tensors, tensors_in


@dataclass(frozen=True)
class Choice:
    """A component's name with values for its parameters, as `Choice("RAFT", {"iterations": 4})`."""

    #: The component's name, as a user would type it.
    name: str
    #: Values for its constructor's parameters, by name.
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def as_flags(self, slot: str) -> dict[str, Any]:
        """Return the flags that put this component into a slot, such as "model"."""
        return {slot: self.name} | {f"{slot}_{key}": v for key, v in self.parameters.items()}


class Metric(Protocol):
    """A score that is accumulated batch by batch during validation."""

    #: The direction of the score. With None, the metric has no best checkpoint.
    higher_is_better: bool | None

    def update(self, prediction: Any, batch: Batch) -> None:
        """Add a batch. If the second parameter is not called `batch`, it gets only the target.

        Further parameters get the model's other outputs and the batch's extras, by name.
        """

    def merge(self, other: Self) -> None:
        """Add the sums and counts of another process. Only distributed runs need it."""

    def compute(self) -> Any:
        """Return the score, or None if nothing could be scored.

        Of a dict of several scores, the first is the main one. Of a list, their mean is.
        """


class Writer(Protocol):
    """Saves predictions during inference. It must not touch the disk before its first `write`."""

    #: The folders that it writes into.
    folders: list[Path]

    def write(self, prediction: Any, batch: Batch) -> None:
        """Save the predictions for one batch."""

    def finish(self, indices: list[int]) -> None:
        """Complete the output. The main process calls it with all processes' sample indices."""


@dataclass(frozen=True)
class SampleScores:
    """A score or several for each sample, for samples.csv and `runner compare`.

    Args:
        rows: The scores by name, for each sample's index. One that is named like a metric should
            have that metric as its mean; give `(value, weight)` if the samples count differently.
            None means that the sample has no such score.
        ranked_by: The score that says how bad a sample is.
        higher_is_better: Its direction.
    """

    rows: Mapping[int, Mapping[str, float | tuple[float, float] | None]]
    ranked_by: str
    higher_is_better: bool


class Report(Protocol):
    """Collects extra scores and files for one validation set during `--evaluate`.

    It may have a method `sample_scores()` that returns `runner.SampleScores`. Otherwise each
    sample is scored with new instances of the run's metrics.
    """

    def update(self, prediction: Any, batch: Batch) -> None:
        """Add a batch."""

    def merge(self, other: Self) -> None:
        """Add what another process has collected."""

    def scores(self) -> dict[str, float]:
        """Return the scores to add to the table and to result.json."""

    def finish(self, folder: Path, dataset: Any) -> None:
        """Write the report's files into `folder`. Only the main process calls it."""


class Task:
    """A kind of problem: how data reaches a model, and how the output is scored and saved.

    Every member has a default, so a subclass defines only what differs. Most tasks define
    `defaults` and `prepare`, and `writer` to save predictions. The constructor's parameters become
    flags without a prefix. A `phase` is "training", "validation" or "inference".
    """

    # --- Read when flags are resolved

    #: Default values for any flags, above all for `model`, `loss`, `metrics` and the datasets.
    defaults: ClassVar[Mapping[str, Any]] = {}
    #: Defaults for the slots that a strategy may add, such as `distill_loss`, and for their flags.
    strategy_defaults: ClassVar[Mapping[str, Any]] = {}
    #: The task's flags that a component receives if its constructor has such a parameter.
    shared_options: ClassVar[tuple[str, ...]] = ()
    #: The task's flags that a metric receives if its constructor has such a parameter.
    metric_options: ClassVar[tuple[str, ...]] = ()
    #: Whether a model's second argument is an input, even in `forward(source, target)`.
    has_two_inputs: ClassVar[bool] = False

    def unused_options(self, phases: tuple[str, ...]) -> list[str]:
        """Return warnings about the task's flags, such as one that has no effect in `phases`."""
        return []

    # --- Called by the data loader

    def prepare(self, item: Any, phase: str) -> Sample:
        """Turn a dataset's item into a `Sample`. Augmentation goes here."""
        return Sample(*default_convert(tuple(item)))

    #: Whether the run has no `--loss` and uses the model's own, which may need no target. The
    #: engine sets it.
    model_has_own_loss = False
    #: Whether the run can train on samples without a target. The engine sets it.
    target_is_optional = False

    def prepare_batch(self, collated: Any, phase: str) -> Sample:
        """Turn what a `collate_fn` returned into one `Sample` of stacked tensors.

        Unless a task defines this, the batch is split again, and each row goes through `prepare`.
        """
        return self.prepare(collated, phase)

    def read_sample(self, dataset: Any, index: int, phase: str, step_seed: int) -> Sample:
        """Read and prepare one item. Override it to combine items, as mosaic augmentation does.

        `step_seed` is the same for all samples of a step, in every process.
        """
        return self.prepare(dataset[index], phase)

    def sampling_weights(
        self, datasets: Sequence[Any], feedback: Mapping[str, Any]
    ) -> np.ndarray | None:
        """Return each sample's weight for the next epoch, or None to draw each sample once.

        Args:
            datasets: The training sets, whose samples are numbered one after another.
            feedback: What the metrics' `feedback()` returned at the last validation.
        """
        return None

    # --- Called for each batch

    def forward(self, model: nn.Module, inputs: Any) -> Any:
        """Run the model on a batch's inputs. Padding and normalisation go here.

        To pass on further outputs beside the main one, return `runner.NamedOutputs`.
        """
        return model(inputs)

    def forward_with_target(self, model: nn.Module, inputs: Any, target: Any) -> Any:
        """Run a model that computes its own loss, and give it the target if it takes one.

        An override with a further parameter `extras` receives the batch's extras too.
        """
        return self.forward(model, inputs)

    def compute_loss(
        self, loss: nn.Module, output: Any, target: Any, extras: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Call the loss, and return batch means by name. The first is minimised; all are logged."""
        value = _call_loss(loss, output, target, extras)
        name = getattr(loss, "__name__", type(loss).__name__)
        if isinstance(value, list | tuple):
            value = label_losses(value, hooks_of(loss, LossHooks).loss_labels, name)
        losses = value if isinstance(value, Mapping) else {name: value}
        if "loss" in list(losses)[1:]:
            warn(f"{name} returns `loss` after `{next(iter(losses))}`, and the first is minimised")
        first = next(iter(losses.values()), None)
        if not isinstance(first, torch.Tensor):
            raise UserError(f"--loss {name}: it returned {type(first).__name__}, not a tensor")
        return {label: torch.as_tensor(term).to(first) for label, term in losses.items()}

    def prediction(self, output: Any) -> Any:
        """Turn `forward`'s output into the prediction that metrics, previews and writers get."""
        return output

    def preview_images(self, prediction: Any, batch: Batch, row: int) -> dict[str, np.ndarray]:
        """Draw one sample of a batch for TensorBoard, as H×W×3 uint8 images by name."""
        return {}

    def pictures(self, prediction: Any, batch: Batch, row: int) -> dict[str, np.ndarray]:
        """The old name of `preview_images`. The engine calls it, so that overrides still work."""
        return self.preview_images(prediction, batch, row)

    def describe_sample(self, dataset: Any, index: int) -> str:
        """Name a sample for an error message, for example by its file."""
        return str(index)

    # --- Called when datasets are built

    #: The dataset metadata that `learn_facts` finds, such as `num_classes`, with defaults. A
    #: model, loss or metric receives each that its constructor has a parameter for.
    facts: ClassVar[Mapping[str, Any]] = {}

    def learn_facts(
        self, datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
    ) -> dict[str, Any]:
        """Read dataset metadata, such as the classes, as plain values. Checkpoints store it.

        If it differs from a checkpoint's, the tensors whose shapes depend on it are initialised
        anew.

        Args:
            datasets: The run's datasets, by slot.
            known: The metadata of the weights that the run starts from.
            are_fixed: Whether the data must match `known`. It must, unless a new training starts.
        """
        return dict(known)

    #: The names of the metadata that `learn_input_facts` finds.
    input_facts: ClassVar[tuple[str, ...]] = ()

    def learn_input_facts(
        self, datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
    ) -> dict[str, Any]:
        """Like `learn_facts`, for metadata that no tensor depends on, such as the inputs' range."""
        return {}

    def check_dataset(self, dataset: Any, phase: str) -> None:
        """Raise `UserError` now for a problem that would otherwise stop the run much later."""

    def held_out(self, training: Choice) -> Choice | None:
        """Return the validation split of a training set. It is used unless the user names one."""
        return None

    def matching_settings(self, validation: Choice, training: Choice) -> Mapping[str, Any]:
        """Return default parameters for a validation set, copied from the training set's."""
        return {}

    def fallback_dataset(self, slot: str, named: Mapping[str, Choice]) -> Choice | None:
        """Choose a dataset for a slot that the user left unset and whose default folder is absent.

        Args:
            slot: The slot to fill, such as "validation_dataset".
            named: The datasets that the user did choose, by slot.
        """
        return None

    # --- Called when weights are loaded

    #: The task's flags that the weights depend on. They are restored together with the weights.
    weight_options: ClassVar[tuple[str, ...]] = ()
    #: The task's flags that change predictions. `runner.load_predictor` accepts them.
    prediction_options: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def recognise(cls, weights: Mapping[str, torch.Tensor]) -> Choice | None:
        """Identify the model that a bare state dict belongs to, from its keys and shapes."""
        return None

    @classmethod
    def facts_of(cls, weights: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Infer dataset metadata, such as `num_classes`, from a state dict's shapes."""
        return {}

    def adapt_to_model(self, model: nn.Module, datasets: Sequence[Any]) -> None:
        """Adapt to what the model asks for, once it is built and before it sees any data."""

    # --- Called for a strategy's teacher, which has an instance of the task with its own flags

    #: The task's flags that users can set for a teacher alone, as in `--teacher_image_size`.
    teacher_flags: ClassVar[tuple[str, ...]] = ()
    #: Defaults for the task's flags in a teacher whose outputs are the student's target.
    teacher_options: ClassVar[Mapping[str, Any]] = {}

    def adapt_to_teacher(self, teacher: Self, datasets: Sequence[Any], clean_view: bool) -> None:
        """Prepare the teacher's view of each sample from now on, as the extra `teacher_inputs`.

        Without that extra, the teacher gets the student's inputs.

        Args:
            teacher: The teacher's task, which knows its image size, for example.
            datasets: The run's datasets.
            clean_view: Whether it is to see the whole sample, without any augmentation.
        """
        if clean_view:
            raise UserError("this task has no view without augmentation", parameter="clean_view")

    def teacher_outputs(self, output: Any, others: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Pick what a student learns from the teacher's outputs, with one row for each sample."""
        prediction = split_outputs(self.raw_prediction(output), USUAL_NAMES).main
        if not torch.is_tensor(prediction):
            kind = type(prediction).__name__
            raise UserError(f"the teacher returns a {kind}; a student can learn only a tensor")
        return {"prediction": prediction}

    def teacher_target(
        self, outputs: Mapping[str, torch.Tensor], batch: Batch
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        """Turn `teacher_outputs` into a loss's target and extras, for the student's view."""
        return outputs["prediction"], {}

    # --- Called by `--evaluate`, `--inference` and `runner compare`

    def report(self) -> Report | None:
        """Create the `Report` that `--evaluate` fills for one validation set."""
        return None

    def comparison_images(self, prediction: Any, batch: Batch, row: int) -> dict[str, np.ndarray]:
        """Draw one sample for `runner compare`, which shows equal images of both models once."""
        return self.pictures(prediction, batch, row)

    def comparison_legend(self) -> np.ndarray | None:
        """Draw what the colours in those images mean."""
        return None

    @classmethod
    def resampler(cls, folder: Path) -> Callable[[np.ndarray], Mapping[str, np.ndarray]] | None:
        """Return a function that recomputes scores such as mAP on resamples, for `runner compare`.

        It reads what the report wrote into `folder`. It gets R×N counts of how often each of the N
        samples is drawn, and returns R values of each score.
        """
        return None

    def saved_predictions(self, folder: Path, dataset: Any) -> Callable[[Batch], Any]:
        """Return a function that reads a batch's prediction from `folder`, for `--predictions`."""
        raise UserError("this task cannot read predictions from files")

    def writer(self, stem: Path, dataset: Any, rendering: bool) -> Writer | None:
        """Create the `Writer` that saves predictions, or return None if no flag asks for output.

        Args:
            stem: The start of each output folder's path.
            dataset: The inference set.
            rendering: True under `--render_validation`, which always asks for output.
        """
        return None

    # --- Called by `runner predict`, and by a `Predictor` that gets a path, an array or an image

    #: The table that `runner predict` writes. A CSV file needs results of plain numbers and text.
    result_format: ClassVar[Literal["json", "csv"]] = "json"
    #: The name of the task's own command, if `runner predict` is to hand its arguments to that.
    predict_command: ClassVar[str | None] = None

    def read_input(self, *inputs: Any) -> Sample:
        """Turn one input into a `Sample`: a Pillow image, or from Python also a path or an array.

        A model of several inputs, such as two frames, gets them all.
        """
        raise UserError("this task has no `read_input`, so a predictor takes a batch of tensors")

    def to_result(self, prediction: Any, batch: Batch, row: int) -> dict[str, Any]:
        """Describe one sample's prediction in plain values. An array is saved as a .npy file."""
        own = map_tensors(lambda tensor: tensor[row].numpy(), prediction)
        return dict(own) if isinstance(own, Mapping) else {"prediction": own}

    def draw_result(self, image: Image.Image, result: Mapping[str, Any]) -> np.ndarray | None:
        """Draw a result on its image, as H×W×3 uint8. With None, only the table is written."""
        return None

    # --- Called by `runner export`

    #: How far an exported model's output may be from PyTorch's. None is 0.1 % of its maximum.
    export_tolerance: ClassVar[float | None] = None

    def example_samples(self, size: tuple[int, ...] | None) -> list[Sample]:
        """Return three samples of one shape to trace the model with, of `--size` if it is given.

        If there are none, the user has to name a dataset.
        """
        if size:
            return [Sample(torch.randn(size)) for _ in range(3)]
        items = next(iter(self.trial_items().values()), [])
        return [self.prepare(item, "validation") for item in items]

    def raw_prediction(self, output: Any) -> Any:
        """Return the prediction before post-processing such as NMS, to export and to check."""
        return self.prediction(output)

    #: Those `weight_options` that the exported graph applies, and that must not be applied again.
    options_in_graph: ClassVar[Sequence[str]] = ()

    def forward_exported(self, model: nn.Module, inputs: Any) -> Any:
        """Replace `forward` for an `OnnxModel`, which turns the inputs into the `raw_prediction`.

        A task that overrides `prediction` must override this too, to return what that expects.
        """
        if type(self).prediction is not Task.prediction:
            raise UserError(f"{type(self).__name__} has no forward_exported, so it cannot run ONNX")
        return model(*tensors_in(inputs))

    # --- Called by `runner check`

    #: The flags with which a loss is checked, above all a small model.
    trial_defaults: ClassVar[Mapping[str, Any]] = {}
    #: The advice to show when a model fails on the first size of `trial_items`.
    input_advice: ClassVar[str] = ""
    #: The advice to show when a model fails on the other sizes.
    size_advice: ClassVar[str] = ""

    def trial_items(self) -> dict[str, list[Any]]:
        """Generate dataset items to check a model with: three for each size, the easiest first.

        If there are none, the user has to name a dataset.
        """
        return {}

    def review_output(self, in_eval: Any, in_training: Any) -> None:
        """Raise `UserError` if `forward`'s outputs in eval and training mode look wrong."""

    def review_samples(self, samples: list[Sample]) -> None:
        """Raise `UserError` if a dataset's samples look wrong."""

    def dataset_trials(self) -> Mapping[str, Callable[[Any], str | None]]:
        """Return further checks of a dataset, by title.

        Each raises `UserError`, or returns a few words on what it saw, or None if it cannot judge.
        """
        return {}


def passes_targets(task: type[Task]) -> bool:
    """Tell whether a task has a `forward_with_target` that no subclass's `forward` supersedes."""
    return _is_in_force(task, "forward_with_target", unless=["forward"])


def may_require_target(task: type[Task]) -> bool:
    """Tell whether a model's required `target` or `labels` parameter asks for the ground truth."""
    is_input = task.has_two_inputs and _is_in_force(task, "has_two_inputs", ["forward_with_target"])
    return passes_targets(task) and not is_input


def takes_whole_batches(task: type[Task]) -> bool:
    """Tell whether a task has a `prepare_batch` that no subclass's `prepare` supersedes."""
    return _is_in_force(task, "prepare_batch", unless=["prepare", "read_sample"])


def _is_in_force(task: type[Task], method: str, unless: list[str]) -> bool:
    latest = next(base for base in task.__mro__ if {method, *unless} & vars(base).keys())
    return latest is not Task and method in vars(latest)


def _call_loss(loss: Any, output: Any, target: Any, extras: Mapping[str, Any]) -> Any:
    """Call a loss with the whole output. If it cannot read several, give it the main one."""
    parameters = named_parameters(getattr(loss, "forward", loss))
    try:
        return call_with_outputs(loss, parameters, output, target, extras)
    except Exception as error:  # A dict in place of a tensor raises nearly anything.
        main = main_output_after(error, parameters, output)
        return call_with_outputs(loss, parameters, main, target, extras)
