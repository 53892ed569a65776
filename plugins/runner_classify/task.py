"""The classification task: its flags, preprocessing, forward pass and outputs."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from runner import (
    Batch,
    Choice,
    ImageReader,
    IntensityRange,
    NamedOutputs,
    Report,
    Rule,
    Sample,
    UserError,
    VisionTask,
    Writer,
    as_rgb,
    at_least,
    between,
    call_model,
    check_readable,
    format_names,
    notice,
    renamed,
    split_outputs,
)
from runner_classify import imagenet
from runner_classify.classes import resolve_classes
from runner_classify.datasets import ImageFolder, Shapes, default_validation_set
from runner_classify.report import ClassReport
from runner_classify.transforms import Crop, Interpolation, Transforms, View, tta_variants
from runner_classify.viz import class_name, draw_prediction
from runner_classify.writer import ClassWriter

_MAX_SIDE = 4096
_LABEL_KEYS = ("label", "labels", "target")
Mean = Annotated[float, between(0, 1)]
Std = Annotated[float, Rule("above 0", lambda value: 0 < value < math.inf)]


@renamed(least_area="min_area", centre_share="crop_pct")
class ClassifyTask(VisionTask):
    """Image classification: one class for each image.

    Args:
        image_size: The side of the model's square input, in pixels.
        crop: The training crop. resized is a random resized crop; padded is the centre crop with
            reflection padding, shifted by up to an eighth; centre is the centre crop alone.
        min_area: The smallest fraction of an image's area that a random resized crop covers.
        flip: Flip half of the training images horizontally.
        lighting: The standard deviation of PCA colour noise in training; 0.1 is usual.
        crop_pct: The fraction of an image's shorter side that the centre crop covers.
        interpolation: The filter that resizes images.
        mean: The mean to subtract from red, green and blue, on a scale of 0 to 1.
        std: The standard deviation to divide red, green and blue by, on a scale of 0 to 1.
        tta: Test-time augmentation: average over 2 variants (flip) or 10 (shifts and flips).
        top_classes: How many classes --inference and `runner predict` list for each image.
        input_key: The key of the image in a dataset's dicts, unless it is image or img.
        output_key: The name of the logits among the model's outputs, unless that is logits.
        intensity_range: The stored values that become black and white, or auto to measure them on
            the data. Float, signed and 32-bit images always take auto.
        channel: Read only this channel of each image, counted from 0.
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
    strategy_defaults: ClassVar[Mapping[str, Any]] = {"distill_loss": "SoftTargetLoss"}
    teacher_flags = ("image_size", "crop_pct", "interpolation", "mean", "std", "output_key", "tta")
    shared_options = ("image_size",)
    weight_options = (
        "image_size",
        "crop_pct",
        "interpolation",
        "mean",
        "std",
        "output_key",
        "intensity_range",
        "channel",
    )
    options_in_graph = ("mean", "std", "output_key")
    prediction_options = ("tta", "top_classes")
    result_format = "csv"
    trial_defaults: ClassVar[Mapping[str, Any]] = {"model": "CifarResNet"}
    #: Generated images, used when the user names no dataset and the default data is missing.
    synthetic_dataset = "runner_classify.Shapes"
    #: A validation set with the same `root` as a training set gets that set's
    #: `validation_fraction`, so that the two share no images.
    source_parameters = ("root",)
    input_advice = "forward gets B×3×H×W normalised images, and returns B×num_classes logits."
    #: How a teacher's images are made, if there is one, and whether they are not augmented.
    _teacher_transforms: Transforms | None = None
    _has_clean_view = False

    def __init__(
        self,
        image_size: Annotated[int, between(8, _MAX_SIDE)] = 224,
        crop: Crop = "resized",
        min_area: Annotated[float, between(0.001, 1)] = 0.08,
        flip: bool = True,
        lighting: Annotated[float, between(0, 10)] = 0.0,
        crop_pct: Annotated[float, between(0.25, 1)] = 0.875,
        interpolation: Interpolation = "bilinear",
        mean: tuple[Mean, Mean, Mean] = imagenet.MEAN,
        std: tuple[Std, Std, Std] = imagenet.STD,
        tta: Literal["flip", "shifts"] | None = None,
        top_classes: Annotated[int, at_least(1)] = 5,
        input_key: str | None = None,
        output_key: str | None = None,
        intensity_range: IntensityRange | None = None,
        channel: Annotated[int, at_least(0)] | None = None,
    ) -> None:
        self.requested_reader = ImageReader(intensity_range, channel)
        self._input_key, self._output_key = input_key, output_key
        self._transforms = Transforms(
            image_size, crop_pct, interpolation, crop, min_area, flip, lighting
        )
        self._mean, self._std, self._tta, self._top_classes = mean, std, tta, top_classes
        self._classes: list[str] | None = None

    @classmethod
    def facts_of(cls, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Infer `num_classes` from a state dict's head (such as `fc`), or its only linear layer."""
        matrices = {n: w for n, w in weights.items() if n.endswith(".weight") and w.ndim == 2}
        heads = [f"{head}.weight" for head in ("fc", "head", "head.fc", "classifier")]
        if len(matrices) == 1:
            heads += matrices
        name = next((name for name in heads if name in matrices), None)
        return {"num_classes": len(matrices[name])} if name else {}

    def learn_facts(
        self, datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
    ) -> dict[str, Any]:
        classes = self._classes = resolve_classes(datasets, known, are_fixed)
        has_validation = any(slot.startswith("validation") for slot in datasets)
        if isinstance(datasets.get("training_dataset"), ImageFolder) and not has_validation:
            notice("To validate, hold images out with --training_dataset_validation_fraction 0.2")
        return {"num_classes": len(classes), "classes": classes} if classes else {}

    def held_out(self, training: Choice) -> Choice | None:
        return default_validation_set(training)

    def adapt_to_teacher(self, teacher: Self, datasets: Sequence[Any], clean_view: bool) -> None:
        self._teacher_transforms, self._has_clean_view = teacher._transforms, clean_view
        if not clean_view:  # Both must see the same part of an image.
            crop_pct = self._transforms.crop_pct
            self._teacher_transforms = replace(teacher._transforms, crop_pct=crop_pct)

    def dataset_trials(self) -> Mapping[str, Callable[[Any], str | None]]:
        return {"images": check_readable}

    def trial_items(self) -> dict[str, list[Any]]:
        shapes = Shapes(slot="validation_dataset")
        return {str(self._transforms.size): [shapes[index] for index in range(3)]}

    def example_samples(self, size: tuple[int, ...] | None) -> list[Sample]:
        if size and (len(size) > 2 or max(size) > _MAX_SIDE):
            raise UserError(f"--size: give a side, or a height and a width, up to {_MAX_SIDE}")
        height, width = (size[0], size[-1]) if size else (self._transforms.size,) * 2
        transform = replace(self._transforms, size=max(height, width)).for_evaluation
        (items,) = self.trial_items().values()
        return [Sample(transform(as_rgb(image))[:, :height, :width]) for image, _ in items]

    def prepare(self, item: Any, phase: str) -> Sample:
        """Turn a dataset item, `image` or `(image, class index)`, into a preprocessed `Sample`."""
        if isinstance(item, Mapping):
            item = self._from_dict(item)
        image, label = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
        image, transforms = as_rgb(image), self._transforms
        view = transforms.random_view(image) if phase == "training" else View()
        inputs, extras = transforms.apply(image, view), {}
        if phase == "training":
            inputs = transforms.add_lighting(inputs)
        if self._teacher_transforms:
            teacher_view = View() if self._has_clean_view else view
            extras["teacher_inputs"] = self._teacher_transforms.apply(image, teacher_view)
        if label is None or phase == "inference":
            return Sample(inputs, None, extras)
        try:
            index = operator.index(label)
        except TypeError:
            index = -1
        if index < 0 or (self._classes and index >= len(self._classes)):
            raise UserError(f"a label must be an index into `classes`, not {label!r:.80}")
        return Sample(inputs, torch.tensor(index), extras)

    def _from_dict(self, item: Mapping[str, Any]) -> tuple[Any, Any]:
        names = (self._input_key,) if self._input_key else ("image", "img")
        key = next((name for name in names if name in item), None)
        if key is None:
            entries = format_names(list(map(str, item)))
            raise UserError(
                f"name the entry that is the image; a sample has {entries}", "input_key"
            )
        return item[key], next((item[name] for name in _LABEL_KEYS if name in item), None)

    def forward(self, model: nn.Module, inputs: Tensor) -> Any:
        """Normalise the images and return logits. With --tta, return the log mean probabilities.

        If the model has other outputs, the logits are the main part of a `NamedOutputs`.
        """
        return self.forward_with_target(model, inputs, None)

    def forward_exported(self, model: nn.Module, inputs: Tensor) -> Any:
        if self._tta:
            raise UserError("--tta: for an ONNX file, give it to `runner export`")
        return model(inputs)

    def forward_with_target(self, model: nn.Module, inputs: Tensor, target: Any) -> Any:
        if inputs.ndim != 4 or inputs.shape[1] != 3:
            raise UserError(f"a batch of images must be B×3×H×W, not {tuple(inputs.shape)}")
        inputs = inputs if inputs.is_floating_point() else inputs.float()
        mean, std = (255 * inputs.new_tensor(v).view(3, 1, 1) for v in (self._mean, self._std))
        images = (inputs - mean) / std
        if model.training or not self._tta:
            logits, others = self._run(model, images, target)
        else:  # The other outputs are those of the first variant, which is the image itself.
            runs = [self._run(model, batch, target) for batch in tta_variants(images, self._tta)]
            stacked, others = torch.stack([each.main.float() for each in runs]), runs[0].others
            logits = stacked.log_softmax(2).logsumexp(0) - math.log(len(runs))
        return NamedOutputs(logits, others) if others else logits

    def _run(self, model: nn.Module, images: Tensor, target: Any) -> NamedOutputs:
        """Run the model, and check that its main output is B×classes logits."""
        outputs = split_outputs(call_model(model, images, target), ("logits",), self._output_key)
        logits, num_classes = outputs.main, len(self._classes) if self._classes else None
        if not isinstance(logits, Tensor):
            got = f"a {type(logits).__name__}"
        elif (
            logits.ndim != 2
            or logits.shape[0] != images.shape[0]
            or num_classes not in (None, logits.shape[1])
        ):
            got = str(tuple(logits.shape))
        else:
            return outputs
        raise UserError(
            f"--model {type(model).__name__}: it returned {got}, not logits of ({len(images)}, "
            f"{num_classes or 'classes'}); a parameter `num_classes` receives the class count"
        )

    def preview_images(self, prediction: Tensor, batch: Batch, row: int) -> dict[str, np.ndarray]:
        target = None if batch.target is None else int(batch.target[row])
        return {
            "prediction": draw_prediction(batch.inputs[row], prediction[row], target, self._classes)
        }

    def to_result(self, prediction: Tensor, batch: Batch, row: int) -> dict[str, Any]:
        best = prediction[row].softmax(0).topk(min(self._top_classes, prediction.shape[1]))
        result: dict[str, Any] = {}
        for rank, (probability, index) in enumerate(zip(*best, strict=True), start=1):
            result[f"class{rank}"] = class_name(int(index), self._classes)
            result[f"probability{rank}"] = round(float(probability), 6)
        return result

    def report(self) -> Report:
        return ClassReport(self._classes)

    def writer(self, stem: Path, dataset: Any, rendering: bool) -> Writer:
        return ClassWriter(stem, dataset, self._classes, self._top_classes)
