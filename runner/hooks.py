"""The optional methods and attributes that a component may have, as one Protocol per kind.

A component inherits from none of these: it defines only the hooks that it needs. The values and
method bodies here are the defaults. A callback's hooks are the methods of `runner.Callback`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, cast

from runner.console import warn
from runner.errors import pluralize
from runner.introspection import signature_of

if TYPE_CHECKING:  # a bare --help must not import torch
    from torch import Tensor, device

    from runner.samples import Batch, Sample
    from runner.strategy import Models, Setup

Hooks = TypeVar("Hooks")


class ComponentHooks(Protocol):
    """Hooks that several kinds of component have."""

    #: The name of the task that choosing this model, loss, dataset or metric implies.
    task: str | None = None
    #: Other defaults for the task's flags, from a training set or a model, which wins. It may
    #: also be a function that takes a dict of the component's flags.
    task_defaults: Any = MappingProxyType({})


class ModelHooks(Protocol):
    """Hooks of a model."""

    #: The weights that `--pretrained` loads: `runner.Pretrained` by name, the default first. If a
    #: function builds the model, this may be a function of a dict of its flags.
    pretrained: Any = MappingProxyType({})
    #: Dataset metadata, such as `num_classes`, for weights that do not store it. It may also be a
    #: function of a dict of the model's flags.
    bare_facts: Any = MappingProxyType({})
    #: The parameters that name files which define the model. Checkpoints carry a copy of each.
    defining_files: Sequence[str] = ()
    #: Other defaults for `--loss` and its flags, such as {"loss": "MyLoss", "loss_gamma": 0.9}.
    #: With {"loss": None}, the model computes its own.
    loss_defaults: Mapping[str, Any] = MappingProxyType({})
    #: A static method that takes a dict of the model's flags, and returns the published weights
    #: that fit them, such as those of one size. It overrides `pretrained`.
    pretrained_for: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    #: Set it to False if other layers run for other sizes of input. `runner export --dynamic` then
    #: refuses at once.
    supports_dynamic_size: bool = True

    def translate_weights(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Rename the keys of another program's state dict before it is loaded."""
        return weights

    def load_hyper_parameters(self, values: Mapping[str, Any]) -> None:
        """Receive the `hyper_parameters` of a Lightning checkpoint, after its weights."""


class LossHooks(Protocol):
    """Hooks of a loss."""

    #: Set it to False on the class to train without ground truth. The target is then None, and a
    #: parameter of `forward` called `inputs` receives the model's inputs.
    needs_target: bool = True
    #: Names for the values, if `forward` returns a list as in flownet2-pytorch.
    loss_labels: Any = None

    def training_progressed(self, fraction: float) -> None:
        """Receive the fraction of the schedule that is done, before each training step."""


class DatasetHooks(Protocol):
    """Hooks of a dataset."""

    #: The parameters that get a flag only when the dataset is a training set.
    training_only: Sequence[str] = ()
    #: Labels for the data that it holds, such as "Sintel/cave_2". A run warns when it validates on
    #: data that the weights were trained on; "Sintel" overlaps "Sintel/cave_2".
    covers: Sequence[str] = ()
    #: The size of the published set. Scores on fewer samples are marked as partial.
    whole_length: int | None = None
    #: `collate_fn(items)` makes a batch from a list of the dataset's items, as in a DataLoader.
    collate_fn: Callable[[list[Any]], Any] | None = None
    #: A weight for each sample, or a method that returns them. Training then draws samples in
    #: proportion to them, with replacement.
    sampling_weights: Any = None

    def batch_maker(self, device: device) -> Callable[[list[int], list[int]], Sample] | None:
        """Return a function that generates whole training batches, in place of the workers.

        It gets a batch's indices and seeds, and returns one stacked `Sample`, as the task would
        have prepared it. It is not used when several training sets are mixed.
        """
        return None


class VisionDatasetHooks(Protocol):
    """Hooks of a dataset of images with classes, for classification or detection."""

    #: The class names, in the order of the labels. Every training and validation set needs them.
    classes: Sequence[Any] | None = None
    #: `renumber(mapping)` maps the labels to the run's classes, if their order differs. In
    #: classification it receives the run's class names; in detection, each label's new index.
    renumber: Callable[[Any], None] | None = None
    #: `file_name(index)` returns a sample's file, for messages and saved predictions.
    file_name: Callable[[int], Any] | None = None
    #: `use_reader(reader)` receives the `runner.ImageReader` for `--intensity_range` and
    #: `--channel`, to read the files with. A flow dataset may have this hook and the next too.
    use_reader: Callable[[Any], None] | None = None
    #: `source_file(index)` returns the path of a sample's image or video, to measure the range on.
    source_file: Callable[[int], Any] | None = None


class MetricHooks(Protocol):
    """Hooks of a metric, besides the methods of `runner.Metric`."""

    #: The direction of the score. With None, the metric has no best checkpoint.
    higher_is_better: bool | None = None

    #: `--evaluate` also gives each sample to a new instance, to find the worst. Set it to False if
    #: the metric is costly to build, or if `compute` has side effects such as writing a file.
    per_sample: bool = True

    def feedback(self) -> dict[str, Any]:
        """Return plain values that `Task.sampling_weights` receives after each validation."""
        return {}

    def draw_images(self) -> Mapping[str, Any]:
        """Return H×W×3 uint8 arrays by name, which TensorBoard shows for each validation."""
        return {}

    def draw_pictures(self) -> Mapping[str, Any]:
        """The old name of `draw_images`."""
        return {}


class SchedulerHooks(Protocol):
    """Hooks of a learning rate scheduler."""

    #: When it is stepped. By default after each epoch, as most of torch's schedulers are.
    unit: Literal["step", "epoch", "metric"] | None = None
    #: Whether the biases get a parameter group of their own, in which `biases` is True.
    separates_biases: bool = False

    def keep_place(self, state: dict[str, Any]) -> None:
        """Receive the old `state_dict` when a resumed run has changed the schedule's settings."""


class StrategyHooks(Protocol):
    """Hooks of a strategy, besides the methods of `runner.Strategy`."""

    #: Further `runner.Slot`s, such as a teacher or a second optimizer.
    slots: Sequence[Any] = ()
    #: Default values for the flags of those slots.
    slot_defaults: Mapping[str, Any] = {}
    #: Set it to False on the class to train on data without ground truth too.
    needs_target: bool = True
    #: The slot of a model whose dataset metadata, such as the classes, the run must share. Data
    #: without labels gets it from there.
    facts_from: str | None = None
    #: One of the `validation_scores` that replaces the main metric in this stage. Lower is better.
    stage_score: str | None = None
    #: Strategies with the same word here take over each other's `state_dict` between stages.
    state_family: str | None = None

    def set_up(self, setup: Setup) -> None:
        """Build and load what the strategy needs, before each stage."""

    def validation_scores(self, models: Models, batch: Batch) -> Mapping[str, Tensor]:
        """Return further batch means to record during validation."""
        return {}

    def publish(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Return tensors to validate and save in place of some of the model's `weights`."""
        return {}

    def best_among(self) -> Any:
        """Return a plain value, such as the sparsity. A change of it resets the best scores."""
        return None


def hooks_of(component: Any, protocol: type[Hooks]) -> Hooks:
    """Return a view of `component` that has the protocol's default for each hook it lacks.

    For example, `hooks_of(loss, LossHooks).needs_target`. If a method has a hook's name but the
    wrong number of parameters, the view warns and uses the default.
    """
    return cast(Hooks, _WithDefaults(component, protocol))


def needs_target(loss: Any) -> bool:
    """Tell whether a loss or its class needs ground truth. A model's own loss, None, may not."""
    return loss is not None and bool(hooks_of(loss, LossHooks).needs_target)


class _WithDefaults:
    def __init__(self, component: Any, protocol: type) -> None:
        self._component, self._protocol = component, protocol

    def __getattr__(self, name: str) -> Any:
        default = getattr(self._protocol, name)
        if not callable(default):
            return getattr(self._component, name, default)
        method = getattr(self._component, name, None)
        if callable(method):
            count = default.__code__.co_argcount - 1
            try:
                signature_of(method).bind(*range(count))
                return method
            except (TypeError, ValueError):
                warn(
                    f"{type(self._component).__name__}.{name} is never called: besides self, this "
                    f"hook must take {pluralize(count, 'argument')}"
                )
        return partial(default, None)
