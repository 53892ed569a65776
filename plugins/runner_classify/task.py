"""How the engine trains, scores and runs classifiers."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from runner import (
    Batch,
    Choice,
    Report,
    Rule,
    Sample,
    UserError,
    VisionTask,
    Writer,
    as_rgb,
    at_least,
    between,
    check_readable,
    notice,
)
from runner_classify import imagenet
from runner_classify.classes import resolve_classes
from runner_classify.datasets import ImageFolder, Shapes, default_validation_set
from runner_classify.report import ClassReport
from runner_classify.transforms import Crop, Interpolation, Transforms, tta_variants
from runner_classify.viz import draw_prediction
from runner_classify.writer import ClassWriter

_LONGEST_SIDE = 4096
Mean = Annotated[float, between(0, 1)]
Deviation = Annotated[float, Rule("above 0", lambda value: 0 < value < math.inf)]


class ClassifyTask(VisionTask):
    """One class for each picture.

    Args:
        image_size: The side of the square that the model sees.
        crop: In training: a random part, resized; the centre, shifted by up to an eighth into
            mirrored margins; or the centre alone.
        least_area: The smallest share of a picture that a resized crop covers.
        flip: Mirror half of the training pictures.
        lighting: The deviation of a random tint in training; 0.1 is usual.
        centre_share: The share of a picture's shorter side that its centre crop covers.
        interpolation: How pictures are resized.
        mean: What is taken from red, green and blue, on a scale of 0 to 1.
        std: What they are then divided by.
        tta: Outside training, average over 2 views (mirrored) or 10 (also shifted).
        top_classes: How many classes --inference lists for each picture.
    """

    defaults: ClassVar[Mapping[str, Any]] = {
        "model": "resnet18",
        "loss": "CrossEntropyLoss",
        "training_dataset": "ImageFolder",
        "validation_dataset": "ImageFolder",
        "inference_dataset": "ImageFolder",
        "metrics": ("top1", "top5", "confusion"),
        "batch_size": 32,
        "inference_batch_size": 32,
        "validation_frequency": 1,
    }
    facts: ClassVar[Mapping[str, Any]] = {"num_classes": len(imagenet.IDS), "classes": None}
    shared_options = ("image_size",)
    weight_options = ("image_size", "centre_share", "interpolation", "mean", "std")
    prediction_options = ("tta",)
    trial_defaults: ClassVar[Mapping[str, Any]] = {"model": "CifarResNet"}
    synthetic_dataset = "runner_classify.Shapes"
    source_parameters = ("root",)
    input_advice = "forward gets B×3×H×W normalised pictures, and returns B×num_classes logits."

    def __init__(
        self,
        image_size: Annotated[int, between(8, _LONGEST_SIDE)] = 224,
        crop: Crop = "resized",
        least_area: Annotated[float, between(0.001, 1)] = 0.08,
        flip: bool = True,
        lighting: Annotated[float, between(0, 10)] = 0.0,
        centre_share: Annotated[float, between(0.25, 1)] = 0.875,
        interpolation: Interpolation = "bilinear",
        mean: tuple[Mean, Mean, Mean] = imagenet.MEAN,
        std: tuple[Deviation, Deviation, Deviation] = imagenet.STD,
        tta: Literal["flip", "shifts"] | None = None,
        top_classes: Annotated[int, at_least(1)] = 5,
    ) -> None:
        self._transforms = Transforms(
            image_size, centre_share, interpolation, crop, least_area, flip, lighting
        )
        self._mean, self._std, self._tta, self._top_classes = mean, std, tta, top_classes
        self._classes: list[str] | None = None

    @classmethod
    def facts_of(cls, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """By the layer that has a usual name of a head, or else by the only linear one."""
        matrices = {n: w for n, w in weights.items() if n.endswith(".weight") and w.ndim == 2}
        usual = (f"{head}.weight" for head in ("fc", "head", "head.fc", "classifier"))
        only = [*matrices] if len(matrices) == 1 else []
        name = next((name for name in (*usual, *only) if name in matrices), None)
        return {"num_classes": len(matrices[name])} if name else {}

    def learn_facts(
        self, datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
    ) -> dict[str, Any]:
        classes = self._classes = resolve_classes(datasets, known, are_fixed)
        has_validation = any(slot.startswith("validation") for slot in datasets)
        if isinstance(datasets.get("training_dataset"), ImageFolder) and not has_validation:
            notice("To validate, hold some images out with --training_dataset_validation_share 0.2")
        return {"num_classes": len(classes), "classes": classes} if classes else {}

    def held_out(self, training: Choice) -> Choice | None:
        return default_validation_set(training)

    def dataset_trials(self) -> Mapping[str, Callable[[Any], str | None]]:
        return {"pictures": check_readable}

    def trial_items(self) -> dict[str, list[Any]]:
        shapes = Shapes(slot="validation_dataset")
        return {str(self._transforms.size): [shapes[index] for index in range(3)]}

    def example_samples(self, size: tuple[int, ...] | None) -> list[Sample]:
        if size and (len(size) > 2 or max(size) > _LONGEST_SIDE):
            raise UserError(f"--size: give a side, or a height and a width, up to {_LONGEST_SIDE}")
        height, width = (size[0], size[-1]) if size else (self._transforms.size,) * 2
        views, (items,) = (
            replace(self._transforms, size=max(height, width)),
            self.trial_items().values(),
        )
        return [
            Sample(views.for_evaluation(as_rgb(picture))[:, :height, :width])
            for picture, _ in items
        ]

    def prepare(self, item: Any, phase: str) -> Sample:
        """A dataset gives a picture, or a picture and the place of its class in `classes`."""
        picture, label = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
        view = (
            self._transforms.for_training
            if phase == "training"
            else self._transforms.for_evaluation
        )(as_rgb(picture))
        if label is None or phase == "inference":
            return Sample(view)
        try:
            number = operator.index(label)
        except TypeError:
            number = -1
        if number < 0 or (self._classes and number >= len(self._classes)):
            raise UserError(f"a label is a place in the dataset's `classes`, not {label!r:.80}")
        return Sample(view, torch.tensor(number))

    def forward(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """Logits. Over several views they are the logarithms of the mean probabilities."""
        if inputs.ndim != 4 or inputs.shape[1] != 3:
            raise UserError(f"a batch of pictures is B×3×H×W, not {tuple(inputs.shape)}")
        inputs = inputs if inputs.is_floating_point() else inputs.float()
        mean, std = (255 * inputs.new_tensor(v).view(3, 1, 1) for v in (self._mean, self._std))
        pictures = (inputs - mean) / std
        if model.training or not self._tta:
            return self._logits(model, pictures)
        each = [self._logits(model, view).float() for view in tta_variants(pictures, self._tta)]
        return torch.stack(each).log_softmax(2).logsumexp(0) - math.log(len(each))

    def _logits(self, model: nn.Module, pictures: Tensor) -> Tensor:
        logits = model(pictures)
        width = len(self._classes) if self._classes else None
        is_table = isinstance(logits, Tensor) and logits.ndim == 2
        if (
            not is_table
            or logits.shape[0] != pictures.shape[0]
            or width not in (None, logits.shape[1])
        ):
            got = (
                tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            )
            raise UserError(
                f"--model {type(model).__name__}: it returned {got}, not logits of "
                f"({len(pictures)}, {width or 'classes'}); a parameter `num_classes` gets the count"
            )
        return logits

    def preview_images(self, prediction: Tensor, batch: Batch, row: int) -> dict[str, np.ndarray]:
        truth = None if batch.target is None else int(batch.target[row])
        return {
            "prediction": draw_prediction(batch.inputs[row], prediction[row], truth, self._classes)
        }

    def report(self) -> Report:
        return ClassReport(self._classes)

    def writer(self, stem: Path, dataset: Any, rendering: bool) -> Writer:
        return ClassWriter(stem, dataset, self._classes, self._top_classes)
