"""How the engine trains, scores and runs detectors."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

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
    between,
    check_readable,
    import_extra,
    notice,
)
from runner_detect import coco_classes
from runner_detect.classes import SINGLE_CLASS, default_names, resolve_classes
from runner_detect.coco_eval import COCO_MAX_DETECTIONS
from runner_detect.datasets import ScatteredShapes, YoloDataset, default_validation_set
from runner_detect.heads import CLASSES, decode_heads, select_detections, split_heads
from runner_detect.metrics import FITNESS_WEIGHTS, METRICS
from runner_detect.report import DetectionReport
from runner_detect.sampling import image_weights, require_labels
from runner_detect.targets import CLASS, AnnotatedImage, pad_objects, parse_item
from runner_detect.transforms import Resize, Transforms
from runner_detect.viz import draw_batch, draw_detections, draw_objects, to_pil_image
from runner_detect.writer import DetectionWriter

_STEP, _LONGEST_SIDE = 32, 4096
_SIDE = Rule(
    f"a multiple of {_STEP} up to {_LONGEST_SIDE}",
    lambda side: 0 < side <= _LONGEST_SIDE and side % _STEP == 0,
)
Side = Annotated[int, _SIDE]
Share = Annotated[float, between(0, 1)]
Weight = Annotated[float, between(0, 1e6)]


class DetectTask(VisionTask):
    """A box and a class for each object.

    Args:
        image_size: The side of the square that the model sees.
        validation_image_size: Another one for validation and inference.
        resize: Keep a picture's shape between grey margins, or stretch it.
        single_class: Take all objects for one class.
        hsv: In training, the largest turn of the hue, and changes of saturation and value.
        flip: Mirror half of the training pictures.
        translate: Shift them by up to this share of the side.
        scale: Shrink or enlarge them by up to this share.
        mosaic: The share of them that are tiled from four pictures.
        multi_scale: Give each step a size from two thirds to one and a half times --image_size.
        weighted_sampling: Draw pictures of rare classes more often, and of those with a low AP.
        least_score: Detections at or below this are dropped.
        shown_score: Those from this on are drawn, and count for precision, recall and F1.
        nms_iou: A box is dropped if a better one of its class overlaps it by more than this.
        most_detections: For one picture.
        fitness_weights: Those of precision, recall, mAP50, mAP and F1 in the fitness.
        no_pictures: Let --inference write only JSON.
        ap_detections: mAP50 and mAP count this many of a picture's best detections of a class.
            COCO counts 100. The other scores count all.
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
    metric_options = ("shown_score", "fitness_weights", "single_class", "ap_detections")
    weight_options = ("image_size", "validation_image_size", "resize", "single_class")
    prediction_options = ("least_score", "nms_iou", "most_detections")
    trial_defaults: ClassVar[Mapping[str, Any]] = {"model": "YoloNano", "model_width": 0.25}
    synthetic_dataset = "runner_detect.ScatteredShapes"
    input_advice = "forward gets B×3×H×W pictures from 0 to 1, and returns a map for each scale."

    def __init__(
        self,
        image_size: Side = 416,
        validation_image_size: Side | None = None,
        resize: Resize = "letterbox",
        single_class: bool = False,
        hsv: tuple[Share, Share, Share] = (0.015, 0.7, 0.4),
        flip: bool = True,
        translate: Annotated[float, between(0, 0.5)] = 0.1,
        scale: Annotated[float, between(0, 0.9)] = 0.5,
        mosaic: Share = 0.5,
        multi_scale: bool = False,
        weighted_sampling: bool = False,
        least_score: Share = 0.001,
        shown_score: Share = 0.25,
        nms_iou: Share = 0.6,
        most_detections: Annotated[int, between(1, 10_000)] = 300,
        fitness_weights: tuple[Weight, Weight, Weight, Weight, Weight] = FITNESS_WEIGHTS,
        no_pictures: bool = False,
        ap_detections: Annotated[int, between(1, 10_000)] = COCO_MAX_DETECTIONS,
    ) -> None:
        if not any(fitness_weights):
            raise UserError("give one of them a weight above 0", parameter="fitness_weights")
        self._transforms = Transforms(resize, hsv, flip, translate, scale)
        self._size, self._scored_size = image_size, validation_image_size or image_size
        steps = image_size // _STEP
        varied = range(math.ceil(steps / 1.5) * _STEP, int(steps * 1.5) * _STEP + 1, _STEP)
        self._sizes = varied if multi_scale else [image_size]
        self._single_class, self._mosaic, self._weighted = single_class, mosaic, weighted_sampling
        self._choice = least_score, nms_iou, most_detections
        self._shown_score, self._no_pictures = shown_score, no_pictures
        self._ap_detections = ap_detections
        #: The model's. Under --single_class, trained weights may well have more than one.
        self._classes: list[str] | None = None

    @property
    def _names(self) -> list[str] | None:
        return SINGLE_CLASS if self._single_class else self._classes

    def learn_facts(
        self, datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
    ) -> dict[str, Any]:
        if any(slot.startswith("validation") for slot in datasets):
            import_extra("pycocotools", "detect")  # now, and not after the first epoch
        elif isinstance(datasets.get("training_dataset"), YoloDataset):
            notice("To validate, hold pictures out with --training_dataset_validation_share 0.2")
        if not self._single_class:
            self._classes = resolve_classes(datasets, known, are_fixed)
        else:
            self._classes = (
                resolve_classes({}, known, True) if are_fixed else None
            ) or SINGLE_CLASS
        if self._weighted:
            require_labels(data for slot, data in datasets.items() if slot.startswith("training"))
        classes = self._classes = self._classes or default_names(self.facts["num_classes"])
        return {"num_classes": len(classes), "classes": classes}

    def held_out(self, training: Choice) -> Choice | None:
        return default_validation_set(training)

    def dataset_trials(self) -> Mapping[str, Callable[[Any], str | None]]:
        return {"pictures": check_readable}

    def trial_items(self) -> dict[str, list[Any]]:
        shapes = ScatteredShapes(slot="validation_dataset")
        return {str(self._scored_size): [shapes[index] for index in range(3)]}

    def example_samples(self, size: tuple[int, ...] | None) -> list[Sample]:
        if size and (len(size) > 2 or not all(map(_SIDE.holds, size))):
            raise UserError(
                f"--size: give a side, or a height and a width, each {_SIDE.description}"
            )
        height, width = (size[0], size[-1]) if size else (self._scored_size,) * 2
        (items,) = self.trial_items().values()
        views = [
            self._transforms.for_evaluation(self._scene(item), max(height, width))[0]
            for item in items
        ]
        return [Sample(view[:, :height, :width].float()) for view in views]

    def prepare(self, item: Any, phase: str) -> Sample:
        scene = self._scene(item)
        if phase == "training":
            return _sample(*self._transforms.for_training([scene], self._size))
        scene = AnnotatedImage(scene.picture, None) if phase == "inference" else scene
        canvas, objects, placement = self._transforms.for_evaluation(scene, self._scored_size)
        return _sample(canvas, objects, placement=placement)

    def read_sample(self, dataset: Any, index: int, phase: str, step_seed: int) -> Sample:
        if phase != "training":
            return self.prepare(dataset[index], phase)
        indices = [index]
        if random.random() < self._mosaic:
            indices += random.choices(range(len(dataset)), k=3)
            random.shuffle(indices)
        scenes = [self._scene(dataset[each]) for each in indices]
        return _sample(
            *self._transforms.for_training(scenes, random.Random(step_seed).choice(self._sizes))
        )

    def _scene(self, item: Any) -> AnnotatedImage:
        scene = parse_item(item, len(self._classes or ()) * (not self._single_class))
        if self._single_class and scene.objects is not None:
            scene.objects[:, CLASS] = 0
        return scene

    def sampling_weights(
        self, datasets: Sequence[Any], feedback: Mapping[str, Any]
    ) -> np.ndarray | None:
        return image_weights(datasets, feedback.get("AP50", {})) if self._weighted else None

    def forward(self, model: nn.Module, inputs: Tensor) -> dict[str, Any]:
        if inputs.ndim != 4 or inputs.shape[1] != 3 or any(n % _STEP for n in inputs.shape[2:]):
            raise UserError(
                f"a batch of pictures is B×3×H×W in multiples of {_STEP}, not {tuple(inputs.shape)}"
            )
        count = len(self._classes) if self._classes else None
        heads = split_heads(model, model(inputs / 255), inputs.shape[2:], count)
        return {"heads": heads, "trains": model.training}

    def raw_prediction(self, output: Mapping[str, Any]) -> Tensor:
        found = decode_heads(output["heads"])
        if not self._single_class:
            return found
        return torch.cat([found[..., :5], found[..., CLASSES].amax(-1, keepdim=True)], -1)

    def prediction(self, output: Mapping[str, Any]) -> Tensor:
        if output["trains"]:  # where suppression would take longer than a small model does
            logits: Tensor = output["heads"][0]["logits"]
            return logits.new_zeros(len(logits), 0, 6)
        return select_detections(self.raw_prediction(output), *self._choice)

    def compute_loss(
        self, loss: nn.Module, output: Any, target: Any, extras: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        return super().compute_loss(loss, output["heads"], target, extras)

    def preview_images(self, prediction: Tensor, batch: Batch, row: int) -> dict[str, np.ndarray]:
        if batch.target is None:
            return {}
        if not prediction.shape[1]:
            return {"batch": draw_batch(batch.inputs, batch.target, self._names)}
        picture = to_pil_image(batch.inputs[row])
        return {
            "prediction": draw_detections(picture, prediction[row], self._names, self._shown_score),
            "truth": draw_objects(picture, batch.target[row], self._names),
        }

    def report(self) -> Report:
        return DetectionReport(self._names, self._shown_score, ap_detections=self._ap_detections)

    def writer(self, stem: Path, dataset: Any, rendering: bool) -> Writer:
        names, draws = self._names or [], not self._no_pictures
        return DetectionWriter(stem, dataset, names, self._shown_score, draws)


def _sample(canvas: Tensor, objects: Tensor | None, **extras: Tensor) -> Sample:
    return Sample(canvas.float(), None if objects is None else pad_objects(objects), extras)
