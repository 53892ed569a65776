"""The detection task: its flags, augmentation, forward pass and outputs."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from PIL import Image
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
    at_least,
    between,
    check_readable,
    import_extra,
    notice,
    renamed,
    split_outputs,
    warn,
)
from runner_detect import coco_classes
from runner_detect.classes import SINGLE_CLASS, default_names, resolve_classes
from runner_detect.coco_eval import COCO_MAX_DETECTIONS, ImageResult
from runner_detect.datasets import ScatteredShapes, YoloDataset, default_validation_set
from runner_detect.datasets.yolo import has_validation_split
from runner_detect.distillation import best_candidates
from runner_detect.heads import CLASSES, decode_heads, select_detections, split_heads
from runner_detect.metrics import FITNESS_WEIGHTS, METRICS
from runner_detect.mistakes import find_mistakes
from runner_detect.report import DetectionReport
from runner_detect.resampling import load_resampler
from runner_detect.sampling import image_weights, require_labels
from runner_detect.targets import CLASS, AnnotatedImage, pad_objects, parse_item, unpad_objects
from runner_detect.transforms import Resize, Transforms, detections_in_image, to_original_pixels
from runner_detect.viz import (
    ClassColours,
    class_name,
    draw_batch,
    draw_detections,
    draw_mistakes,
    draw_objects,
    mistakes_legend,
    to_pil_image,
)
from runner_detect.writer import DetectionWriter

_STRIDE, _MAX_SIDE = 32, 4096
_SIDE = Rule(
    f"a multiple of {_STRIDE} up to {_MAX_SIDE}",
    lambda side: 0 < side <= _MAX_SIDE and side % _STRIDE == 0,
)
Side = Annotated[int, _SIDE]
Fraction = Annotated[float, between(0, 1)]
Weight = Annotated[float, between(0, 1e6)]


@renamed(
    least_score="score_threshold",
    shown_score="display_threshold",
    most_detections="max_detections",
    no_pictures="no_images",
)
class DetectTask(VisionTask):
    """Object detection: a box and a class for each object.

    Args:
        image_size: The side of the model's square input, in pixels.
        validation_image_size: The input size for validation and inference, if it differs.
        resize: letterbox keeps an image's aspect ratio and pads it with grey; stretch does not.
        single_class: Treat all objects as one class.
        hsv: The largest random changes of hue, saturation and value in training.
        flip: Flip half of the training images horizontally.
        translate: Shift training images by up to this fraction of the side.
        scale: Shrink or enlarge training images by up to this fraction.
        mosaic: The probability that a training sample is a mosaic of four images.
        multi_scale: Train each step at a random size, from 2/3 to 1.5 times --image_size.
        weighted_sampling: Sample images more often if their classes are rare or have a low AP.
        score_threshold: Drop detections whose score is at or below this.
        display_threshold: The minimum score for a detection to be drawn, to be listed by
            `runner predict`, and to count in precision, recall and F1.
        nms_iou: NMS drops a box if its IoU with a better box of its class is above this.
        max_detections: The maximum number of detections for one image.
        fitness_weights: The weights of precision, recall, mAP50, mAP and F1 in the fitness.
        no_images: With --inference, write only the JSON files, and no images with boxes.
        ap_detections: mAP50 and mAP count this many of an image's best detections of a class.
            COCO counts 100. The other metrics count all.
        output_key: The name of the list of maps among the model's outputs, unless that is maps.
        intensity_range: The stored values that become black and white, or auto to measure them on
            the data. Float, signed and 32-bit images always take auto.
        channel: Read only this channel of each image, counted from 0.
    """

    defaults: ClassVar[Mapping[str, Any]] = {
        "model": "YoloNano",
        "loss": "YoloLoss",
        "optimizer": "AdamW",
        "optimizer_lr": 2e-3,
        "scheduler": "BiasWarmup",
        "training_dataset": "YoloDataset",
        "validation_dataset": "YoloDataset",
        "inference_dataset": "YoloDataset",
        "metrics": tuple(METRICS),
        "batch_size": 16,
        "total_epochs": 100,
    }
    facts: ClassVar[Mapping[str, Any]] = {"num_classes": len(coco_classes.NAMES), "classes": None}
    strategy_defaults: ClassVar[Mapping[str, Any]] = {"distill_loss": "YoloDistillLoss"}
    teacher_flags = ("image_size", "output_key")
    metric_options = ("display_threshold", "fitness_weights", "single_class", "ap_detections")
    weight_options = (
        "image_size",
        "validation_image_size",
        "resize",
        "single_class",
        "output_key",
        "intensity_range",
        "channel",
    )
    options_in_graph = ("output_key",)
    prediction_options = ("score_threshold", "nms_iou", "max_detections", "display_threshold")
    trial_defaults: ClassVar[Mapping[str, Any]] = {"model": "YoloNano", "model_width": 0.25}
    #: Generated images, used when the user names no dataset and the default data is missing.
    synthetic_dataset = "runner_detect.ScatteredShapes"
    #: A validation set with the training set's root holds out the same fraction.
    source_parameters = ("root",)
    input_advice = "forward gets B×3×H×W images from 0 to 1, and returns a map for each scale."
    #: The side of a teacher's input, if there is one.
    _teacher_size: int | None = None

    def __init__(
        self,
        image_size: Side = 416,
        validation_image_size: Side | None = None,
        resize: Resize = "letterbox",
        single_class: bool = False,
        hsv: tuple[Fraction, Fraction, Fraction] = (0.015, 0.7, 0.4),
        flip: bool = True,
        translate: Annotated[float, between(0, 0.5)] = 0.1,
        scale: Annotated[float, between(0, 0.9)] = 0.5,
        mosaic: Fraction = 0.5,
        multi_scale: bool = False,
        weighted_sampling: bool = False,
        score_threshold: Fraction = 0.001,
        display_threshold: Fraction = 0.25,
        nms_iou: Fraction = 0.6,
        max_detections: Annotated[int, between(1, 10_000)] = 300,
        fitness_weights: tuple[Weight, Weight, Weight, Weight, Weight] = FITNESS_WEIGHTS,
        no_images: bool = False,
        ap_detections: Annotated[int, between(1, 10_000)] = COCO_MAX_DETECTIONS,
        output_key: str | None = None,
        intensity_range: IntensityRange | None = None,
        channel: Annotated[int, at_least(0)] | None = None,
    ) -> None:
        self.requested_reader = ImageReader(intensity_range, channel)
        if not any(fitness_weights):
            raise UserError("give one of them a weight above 0", parameter="fitness_weights")
        self._transforms = Transforms(resize, hsv, flip, translate, scale)
        self._size, self._eval_size = image_size, validation_image_size or image_size
        self._training_sizes: Sequence[int] = [image_size]
        if multi_scale:
            cells = image_size // _STRIDE
            smallest, largest = math.ceil(cells / 1.5), int(cells * 1.5)
            self._training_sizes = range(smallest * _STRIDE, largest * _STRIDE + 1, _STRIDE)
        self._single_class, self._mosaic, self._weighted = single_class, mosaic, weighted_sampling
        self._nms_settings = score_threshold, nms_iou, max_detections
        self._display_threshold, self._no_images = display_threshold, no_images
        self._ap_detections, self._output_key = ap_detections, output_key
        self._fitness_weights, self._colours = fitness_weights, ClassColours()
        #: The model's classes. Under --single_class, trained weights may still have several.
        self._classes: list[str] | None = None

    @property
    def _output_classes(self) -> list[str] | None:
        """The class names that predictions and targets refer to."""
        return SINGLE_CLASS if self._single_class else self._classes

    def learn_facts(
        self, datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
    ) -> dict[str, Any]:
        if any(slot.startswith("validation") for slot in datasets):
            import_extra("pycocotools", "detect")  # fail now, not after the first epoch
        elif isinstance(datasets.get("training_dataset"), YoloDataset):
            notice("To validate, hold images out with --training_dataset_validation_fraction 0.2")
        if not self._single_class:
            classes = resolve_classes(datasets, known, are_fixed)
        elif are_fixed:
            classes = resolve_classes({}, known, are_fixed) or SINGLE_CLASS
        else:
            classes = SINGLE_CLASS
        if self._weighted:
            require_labels(data for slot, data in datasets.items() if slot.startswith("training"))
        classes = self._classes = classes or default_names(self.facts["num_classes"])
        return {"num_classes": len(classes), "classes": classes}

    def held_out(self, training: Choice) -> Choice | None:
        return default_validation_set(training)

    def matching_settings(self, validation: Choice, training: Choice) -> Mapping[str, Any]:
        matching = super().matching_settings(validation, training)
        root = training.parameters.get("root")
        try:
            has_own_split = matching and isinstance(root, Path) and has_validation_split(root, 0)
        except UserError:
            return {}  # It is not a YOLO folder.
        return {} if has_own_split else matching

    def dataset_trials(self) -> Mapping[str, Callable[[Any], str | None]]:
        return {"images": check_readable}

    def trial_items(self) -> dict[str, list[Any]]:
        shapes = ScatteredShapes(slot="validation_dataset")
        return {str(self._eval_size): [shapes[index] for index in range(3)]}

    def example_samples(self, size: tuple[int, ...] | None) -> list[Sample]:
        if size and (len(size) > 2 or not all(map(_SIDE.holds, size))):
            raise UserError(
                f"--size: give a side, or a height and a width, each {_SIDE.description}"
            )
        height, width = (size[0], size[-1]) if size else (self._eval_size,) * 2
        (items,) = self.trial_items().values()
        samples = []
        for item in items:
            canvas, _, _ = self._transforms.for_evaluation(self._parse(item), max(height, width))
            samples.append(Sample(canvas[:, :height, :width].float()))
        return samples

    def prepare(self, item: Any, phase: str) -> Sample:
        """Turn a dataset item, `image` or `(image, objects)`, into a preprocessed `Sample`."""
        annotated = self._parse(item)
        if phase == "training":
            return self._training_sample([annotated], self._size)
        if phase == "inference":
            annotated = AnnotatedImage(annotated.image, None)
        canvas, objects, placement = self._transforms.for_evaluation(annotated, self._eval_size)
        sample = _make_sample(canvas, objects, placement=placement)
        if self._teacher_size:
            canvas, _, _ = self._transforms.for_evaluation(annotated, self._teacher_size)
            sample.extras["teacher_inputs"] = canvas.float()
        return sample

    def read_sample(self, dataset: Any, index: int, phase: str, step_seed: int) -> Sample:
        """Read and preprocess one sample. In training, it may be a mosaic of four images.

        `step_seed` picks the --multi_scale size, so that all samples of a step have the same size.
        """
        if phase != "training":
            return self.prepare(dataset[index], phase)
        indices = [index]
        if random.random() < self._mosaic:
            indices += random.choices(range(len(dataset)), k=3)
            random.shuffle(indices)
        items = [self._parse(dataset[i]) for i in indices]
        own = items[indices.index(index)]
        # In a mosaic with labels, the objects of an image without them would count as background.
        items = [each if (each.objects is None) == (own.objects is None) else own for each in items]
        size = random.Random(step_seed).choice(self._training_sizes)
        return self._training_sample(items, size)

    def _training_sample(self, items: Sequence[AnnotatedImage], size: int) -> Sample:
        rng_state = random.getstate()
        sample = _make_sample(*self._transforms.for_training(items, size))
        if self._teacher_size:
            random.setstate(rng_state)  # The same random numbers give the teacher the same view.
            canvas, _ = self._transforms.for_training(items, self._teacher_size, keep_colours=True)
            sample.extras["teacher_inputs"] = canvas.float()
        return sample

    def _parse(self, item: Any) -> AnnotatedImage:
        if not self._single_class:
            return parse_item(item, len(self._classes) if self._classes else None)
        annotated = parse_item(item, None)
        if annotated.objects is not None:
            annotated.objects[:, CLASS] = 0
        return annotated

    def sampling_weights(
        self, datasets: Sequence[Any], feedback: Mapping[str, Any]
    ) -> np.ndarray | None:
        return image_weights(datasets, feedback.get("AP50", {})) if self._weighted else None

    def forward(self, model: nn.Module, inputs: Tensor) -> Any:
        if inputs.ndim != 4 or inputs.shape[1] != 3 or any(n % _STRIDE for n in inputs.shape[2:]):
            shape = tuple(inputs.shape)
            raise UserError(f"images must be B×3×H×W, in multiples of {_STRIDE}, not {shape}")
        num_classes = len(self._classes) if self._classes else None
        maps = model(inputs / 255)
        others: Mapping[str, Any] = {}
        if self._output_key or hasattr(maps, "maps") or not isinstance(maps, tuple):
            maps, others = split_outputs(maps, ("maps",), self._output_key)
        heads = split_heads(model, maps, inputs.shape[2:], num_classes)
        output = {"heads": heads, "trains": model.training}
        return NamedOutputs(output, others) if others else output

    def forward_exported(self, model: nn.Module, inputs: Tensor) -> Any:
        return {"decoded": model(inputs), "trains": False}

    def raw_prediction(self, output: Mapping[str, Any]) -> Tensor:
        decoded: Tensor = (
            output["decoded"] if "decoded" in output else decode_heads(output["heads"])
        )
        if not self._single_class:
            return decoded
        return torch.cat([decoded[..., :5], decoded[..., CLASSES].amax(-1, keepdim=True)], -1)

    def prediction(self, output: Mapping[str, Any]) -> Tensor:
        if output["trains"]:  # skip NMS, which would take longer than a small model's step
            logits: Tensor = output["heads"][0]["logits"]
            return logits.new_zeros(len(logits), 0, 6)
        return select_detections(self.raw_prediction(output), *self._nms_settings)

    def compute_loss(
        self, loss: nn.Module, output: Any, target: Any, extras: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        if "heads" not in output:  # An exported model gives only boxes, which have no loss.
            return {}
        return super().compute_loss(loss, output["heads"], target, extras)

    def adapt_to_teacher(self, teacher: Self, datasets: Sequence[Any], clean_view: bool) -> None:
        super().adapt_to_teacher(teacher, datasets, clean_view)
        self._teacher_size = teacher._size

    def teacher_outputs(self, output: Any, others: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"candidates": best_candidates(self.raw_prediction(output))}

    def teacher_target(
        self, outputs: Mapping[str, Tensor], batch: Batch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        candidates, teacher_inputs = outputs["candidates"], batch.extras.get("teacher_inputs")
        zoom = 1 if teacher_inputs is None else batch.inputs.shape[-1] / teacher_inputs.shape[-1]
        return torch.cat([zoom * candidates[..., :4], candidates[..., 4:]], -1), {}

    def preview_images(self, prediction: Tensor, batch: Batch, row: int) -> dict[str, np.ndarray]:
        if batch.target is None:
            return {}
        if not prediction.shape[1]:  # a training step, which has no detections
            return {"batch": draw_batch(batch.inputs, batch.target, self._output_classes)}
        image, threshold = to_pil_image(batch.inputs[row]), self._display_threshold
        classes, colours = self._output_classes, ClassColours()
        truth = draw_objects(image, batch.target[row], classes, colours)
        drawn = draw_detections(image, prediction[row], classes, threshold, colours)
        return {"prediction": drawn, "truth": truth}

    def comparison_images(
        self, prediction: Tensor, batch: Batch, row: int
    ) -> dict[str, np.ndarray]:
        placement, rows = batch.extras["placement"][row].cpu(), prediction[row].cpu()
        left, top, width, height, *size = placement.tolist()
        inside = batch.inputs[row, :, top : top + height, left : left + width]
        parts = rows[rows[:, 4] > 0], unpad_objects(batch.target[row].cpu())
        result = ImageResult(*(to_original_pixels(each, placement).numpy() for each in parts))
        image, found = (
            to_pil_image(inside).resize(size),
            find_mistakes(result, self._display_threshold),
        )
        return {"mistakes": draw_mistakes(image, found, self._output_classes)}

    def comparison_legend(self) -> np.ndarray:
        return mistakes_legend()

    def to_result(self, prediction: Tensor, batch: Batch, row: int) -> dict[str, Any]:
        placement, rows = batch.extras["placement"][row], prediction[row]
        rows = detections_in_image(rows[rows[:, 4] >= self._display_threshold], placement)
        detections = [
            {
                "class": class_name(int(label), self._output_classes),
                "class_index": int(label),
                "score": round(score, 5),
                "box": [round(edge, 2) for edge in box],
            }
            for *box, score, label in rows.tolist()
        ]
        width, height = placement[4:].tolist()
        if self._transforms.resize == "stretch" and max(width, height) > 1.6 * min(width, height):
            warn(
                "these images are far from square, and are stretched as in training; "
                "--resize letterbox keeps their shape, and may find more"
            )
        return {"width": width, "height": height, "detections": detections}

    def draw_result(self, image: Image.Image, result: Mapping[str, Any]) -> np.ndarray:
        rows = [[*each["box"], each["score"], each["class_index"]] for each in result["detections"]]
        return draw_detections(image, torch.tensor(rows), self._output_classes, 0, self._colours)

    def report(self) -> Report:
        settings = self._display_threshold, self._fitness_weights
        return DetectionReport(self._output_classes, *settings, ap_detections=self._ap_detections)

    @classmethod
    def resampler(cls, folder: Path) -> Callable[[np.ndarray], Mapping[str, np.ndarray]] | None:
        return load_resampler(folder)

    def writer(self, stem: Path, dataset: Any, rendering: bool) -> Writer:
        classes, save_images = self._output_classes or [], not self._no_images
        return DetectionWriter(stem, dataset, classes, self._display_threshold, save_images)


def _make_sample(canvas: Tensor, objects: Tensor | None, **extras: Tensor) -> Sample:
    return Sample(canvas.float(), None if objects is None else pad_objects(objects), extras)
