"""The optical flow task: how the engine trains, evaluates and runs flow models."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from runner import (
    Batch,
    Choice,
    ImageReader,
    IntensityRange,
    OnnxModel,
    Report,
    Rule,
    Sample,
    UserError,
    VisionTask,
    Writer,
    at_least,
    between,
    hooks_of,
    is_stream,
    warn,
)
from runner_flow import checks, compat
from runner_flow.confidence import expected_error_in
from runner_flow.cropping import crop_window
from runner_flow.datasets import default_dataset
from runner_flow.datasets.defaults import held_out_dataset, matching_split
from runner_flow.datasets.pairs import PairFiles
from runner_flow.distillation import clean_view_extras, to_student_view
from runner_flow.earlier_frames import (
    earlier_frames_of,
    notice_no_earlier_frames,
    with_earlier_frames,
)
from runner_flow.evaluation.report import FlowReport
from runner_flow.evaluation.saved_predictions import SavedFlow
from runner_flow.evaluation.writer import FlowWriter
from runner_flow.formats.arrays import as_frame_pair
from runner_flow.hooks import FlowDatasetHooks, FlowLossHooks
from runner_flow.inference.pipeline import Budget, InferencePipeline, Scale
from runner_flow.items import CleanView, read_item
from runner_flow.label_check import check_labels
from runner_flow.model_call import ModelCall, truth_arguments
from runner_flow.models import recognise_model
from runner_flow.predictions import Predictions
from runner_flow.viz.errors import error_legend
from runner_flow.viz.previews import output_previews, previews

Side = Annotated[int, Rule("at least 1 or -1 for the whole", lambda n: n >= 1 or n == -1)]
InputRange = Annotated[tuple[float, float], Rule("the lower first", lambda ends: ends[0] < ends[1])]
OutputName = Annotated[str, Rule("of letters, digits and underscores", str.isidentifier)]
_MAX_PREVIEW_WIDTH, _MAX_COMPARISON_WIDTH = 512, 1280
_DEFAULT_EXPORT_SIZE = (384, 512)


class FlowTask(VisionTask):
    """Optical flow between two frames.

    Args:
        crop_size: Height and width of the random training crops.
        rgb_max: The value that models divide colours by. Frames run from 0 to 255.
        inference_size: Height and width of a centre crop for inference; -1 -1 is the full frame.
        save_flow: Write a .flo file for each pair of the inference set.
        inference_visualize: Write a colour-coded image for each pair of the inference set.
        submission: Write the inference set's flow in the format of the Sintel, KITTI or Spring
            benchmark server.
        worst_pairs: How many of the pairs with the highest EPE --evaluate saves as images.
        inference_scale: Outside training, resize frames by this factor for the model. The flow
            still has the frames' size, and is in their pixels.
        memory_budget: Outside training, stay within this many GB. Correlations are then computed on
            demand, or the model runs on tiles. auto is 4 on a CPU, and most of a GPU's memory.
        input_range: The values of black and white that the model wants, such as 0 1 or -1 1. By
            default its own expected_input_range, or else 0 255.
        output_key: The name of the flow among the model's outputs, unless that is flow.
        save_outputs: Write these other outputs of the model for the inference set, as .npy files
            and as images.
        confidence: Write each pixel's expected error for the inference set, and score it under
            --evaluate. A model without a confidence of its own is also run backward, to derive one.
        intensity_range: The stored values that become black and white, or auto to measure them on
            the data. Float, signed and 32-bit images always take auto.
        channel: Read only this channel of each image, counted from 0.
    """

    defaults: ClassVar[Mapping[str, Any]] = {
        "model": "FlowNet2",
        "loss": "L1Loss",
        "optimizer": "Adam",
        "training_dataset": "MpiSintelFinal",
        "validation_dataset": "MpiSintelClean",
        "inference_dataset": "MpiSintelClean",
        "metrics": ("EPE", "zero_flow_EPE"),
    }
    strategy_defaults: ClassVar[Mapping[str, Any]] = {"distill_loss": "FlowDistillLoss"}
    teacher_flags = ("rgb_max", "input_range", "output_key", "inference_scale", "memory_budget")
    teacher_options: ClassVar[Mapping[str, Any]] = {"confidence": True, "memory_budget": "auto"}
    shared_options = ("rgb_max", "crop_size")
    weight_options = ("rgb_max", "input_range", "output_key", "intensity_range", "channel")
    prediction_options = ("inference_scale", "memory_budget")
    options_in_graph = ("rgb_max", "input_range", "output_key")
    has_two_inputs = True
    predict_command = "flow"
    export_tolerance = 1e-2
    #: Whether the model has returned a list of iterations. In eval mode it may return one flow.
    _has_iterations = False
    #: How many frames before the pair the model wants.
    _earlier_frames = 0
    #: How many a teacher wants, and whether it sees whole frames without augmentation.
    _teacher_frames = 0
    _has_clean_view = False
    trial_defaults: ClassVar[Mapping[str, Any]] = {"model": "TinyFlow"}
    input_advice = (
        "forward gets one tensor of B×3×2×H×W frames (colour, then frame) or two of B×3×H×W, "
        "and H and W are multiples of the class's size_multiple (64 if it has none)."
    )
    size_advice = (
        "Declare the sizes that it takes, and frames are padded to them: size_multiple = 32 for "
        "five halvings, smallest_size = 128 for the smallest side."
    )

    def __init__(
        self,
        crop_size: tuple[Side, Side] = (256, 256),
        rgb_max: Annotated[float, Rule("above 0", lambda value: 0 < value < math.inf)] = 255.0,
        inference_size: tuple[Side, Side] = (-1, -1),
        save_flow: bool = False,
        inference_visualize: bool = False,
        submission: bool = False,
        worst_pairs: Annotated[int, between(0, 100)] = 5,
        inference_scale: Scale = 1.0,
        memory_budget: Budget | None = None,
        input_range: InputRange | None = None,
        output_key: str | None = None,
        save_outputs: tuple[OutputName, ...] = (),
        confidence: bool = False,
        intensity_range: IntensityRange | None = None,
        channel: Annotated[int, at_least(0)] | None = None,
    ) -> None:
        self.requested_reader = ImageReader(intensity_range, channel)
        call = ModelCall(input_range, output_key)
        self.inference = InferencePipeline(inference_scale, memory_budget, call)
        self._save_outputs, self._confidence = save_outputs, confidence
        if submission and tuple(inference_size) != (-1, -1):
            raise UserError("a submission needs whole frames", parameter="inference_size")
        self._submission, self._worst_pairs = submission, worst_pairs
        self._crops = {"training": crop_size, "validation": (-1, -1), "inference": inference_size}
        self._save_flow = save_flow
        self._visualize = inference_visualize

    @property
    def fitting(self) -> InferencePipeline:
        """Alias of `inference`, under its old name: the task's `InferencePipeline`."""
        return self.inference

    @fitting.setter
    def fitting(self, pipeline: InferencePipeline) -> None:
        self.inference = pipeline

    @classmethod
    def recognise(cls, weights: Mapping[str, Tensor]) -> Choice | None:
        return recognise_model(weights)

    def fallback_dataset(self, slot: str, named: Mapping[str, Choice]) -> Choice | None:
        return default_dataset(slot, named)

    def held_out(self, training: Choice) -> Choice | None:
        return held_out_dataset(training)

    def matching_settings(self, validation: Choice, training: Choice) -> Mapping[str, Any]:
        return matching_split(validation, training)

    def check_dataset(self, dataset: Any, phase: str) -> None:
        if self._submission and phase == "inference":
            _check_submission(dataset)
        if isinstance(dataset, PairFiles):
            for path, size in dataset.check_headers():
                if not dataset.resizes:
                    crop_window(size, self._crops[phase], phase, str(path))
        elif phase != "inference" and not is_stream(dataset):
            compat.warn_if_flow_is_zero(dataset, phase)

    def adapt_to_model(self, model: nn.Module, datasets: Sequence[Any]) -> None:
        if isinstance(model, OnnxModel):
            self.inference.call = ModelCall()  # The graph has its own input range and output.
        self._earlier_frames = earlier_frames_of(model)
        _ask_for_earlier_frames(datasets, self._earlier_frames)

    def adapt_to_teacher(self, teacher: Self, datasets: Sequence[Any], clean_view: bool) -> None:
        self._teacher_frames, self._has_clean_view = teacher._earlier_frames, clean_view
        if self._teacher_frames > self._earlier_frames:
            _ask_for_earlier_frames(datasets, self._teacher_frames)

    def teacher_outputs(self, output: Any, others: Mapping[str, Any]) -> dict[str, Tensor]:
        flow = self.prediction(output)
        error = expected_error_in(others, flow)
        return {"flow": flow, "error": torch.zeros_like(flow[:, :1]) if error is None else error}

    def teacher_target(
        self, outputs: Mapping[str, Tensor], batch: Batch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        flow, error = outputs["flow"], outputs["error"]
        if (transforms := batch.extras.get("teacher_transforms")) is not None:
            flow, error = to_student_view(flow, error, transforms, batch.inputs.shape[-2:])
        return flow, {"teacher_error": error}

    def trial_items(self) -> dict[str, list[Any]]:
        return checks.generated_items()

    def example_samples(self, size: tuple[int, ...] | None) -> list[Sample]:
        pairs = checks.generated_frames(size or _DEFAULT_EXPORT_SIZE)
        return [Sample(with_earlier_frames(frames, self._earlier_frames)) for frames in pairs]

    def review_output(self, in_eval: Any, in_training: Any) -> None:
        checks.check_units(*in_eval, *in_training)

    def review_samples(self, samples: list[Sample]) -> None:
        checks.check_samples(samples)

    def dataset_trials(self) -> Mapping[str, Callable[[Any], str | None]]:
        return {"labels": partial(check_labels, task=self)}

    def prepare(self, item: Any, phase: str) -> Sample:
        """Validate and crop a dataset's item, and return it as a `Sample`.

        An item is frames, (frames, flow) or (frames, flow, valid), and the flow may be None.
        The frames may also be two images, as in (image1, image2, flow), and the item a dict with
        these names. Unknown flow becomes zero, and false in the `valid` mask.
        """
        if compat.is_old_item(item):
            item = compat.unwrap_old_item(item, phase)
        frames, flow, valid = read_item(item, max(self._earlier_frames, self._teacher_frames))
        size = (frames.shape[2], frames.shape[3])
        rows, columns = crop_window(size, self._crops[phase], phase, "the frame")
        teacher_extras = self._teacher_extras(item, frames, rows, columns)
        frames = with_earlier_frames(frames[..., rows, columns].float(), self._earlier_frames)
        if flow is None:
            return Sample(frames, None, teacher_extras)
        flow = flow[:, rows, columns].float()
        known = flow.isfinite().all(0)
        if valid is not None:
            known &= valid[rows, columns].bool()
        extras = {n: t[..., rows, columns] for n, t in getattr(item, "extras", {}).items()}
        if self._earlier_frames and phase == "training":  # in every sample, so that they stack
            past = extras.get("past_target", torch.full_like(flow, torch.nan))
            extras["past_valid"] = past.isfinite().all(0)
            extras["past_target"] = past.masked_fill(~extras["past_valid"], 0)
        elif self._teacher_frames:
            extras.pop("past_target", None)
        extras = {"valid": known, **extras, **teacher_extras}
        return Sample(frames, flow.masked_fill(~known, 0), extras)

    def _teacher_extras(
        self, item: Any, frames: Tensor, rows: slice, columns: slice
    ) -> dict[str, Tensor]:
        """Return a teacher's view of an item, if it differs from the student's."""
        if self._has_clean_view:
            view = getattr(item, "clean", None) or CleanView(frames, torch.eye(3).expand(2, 3, 3))
            view = view._replace(frames=with_earlier_frames(view.frames, self._teacher_frames))
            return clean_view_extras(view, rows.start, columns.start)
        if self._teacher_frames > self._earlier_frames:
            crop = frames[..., rows, columns].float()
            return {"teacher_inputs": with_earlier_frames(crop, self._teacher_frames)}
        return {}

    def forward(self, model: nn.Module, inputs: Tensor | tuple[Tensor, Tensor]) -> Any:
        """Return the final flow at the frames' size, and all predictions if there are several.

        `inputs` is the frames, or the frames and an initial flow for a model that takes `start`.
        If the model has other outputs, the two are the main part of a `NamedOutputs`.
        """
        frames, start = (inputs, None) if isinstance(inputs, Tensor) else inputs
        if model.training:
            outputs = self.inference.call.run(model, frames, start)
        elif self._confidence:
            outputs = self.inference.run_with_confidence(model, frames, start)
        else:
            outputs = self.inference.run_with_others(model, frames, start)
        return outputs if outputs.others else outputs.main

    def forward_with_target(
        self, model: nn.Module, inputs: Any, target: Any, extras: Mapping[str, Tensor] | None = None
    ) -> Any:
        truth = truth_arguments(model, target, (extras or {}).get("valid"))
        if not (model.training and "target" in truth):
            return self.forward(model, inputs)
        return self.inference.call.run(model, inputs, **truth)

    def forward_exported(self, model: nn.Module, inputs: Any) -> Any:
        return self.forward(model, inputs)  # A dynamic graph needs padding, like any model.

    def prediction(self, output: tuple[Tensor, Predictions | None]) -> Tensor:
        return output[0]

    def compute_loss(
        self, loss: nn.Module, output: Any, target: Any, extras: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        flow, predictions = output
        call = partial(super().compute_loss, loss, extras=extras)
        if predictions is not None and compat.is_old_loss(loss):
            name = type(loss).__name__
            return compat.call_old_loss(call, name, flow, predictions, target)
        if predictions is not None and predictions.were_reversed:
            self._has_iterations = True
        if self._has_iterations and _may_read_iterations(loss):
            with suppress(TypeError, AttributeError):  # It fails so if it wants one tensor.
                return call(_iterations(flow, predictions), target)
        wants_all = predictions is not None and hooks_of(loss, FlowLossHooks).reads_all_predictions
        return call(predictions if wants_all else flow, target)

    def sample_file(self, dataset: Any, index: int) -> Any:
        frame_paths = hooks_of(dataset, FlowDatasetHooks).frame_paths
        return frame_paths(index)[0] if frame_paths else None

    def preview_images(self, prediction: Tensor, batch: Batch, row: int) -> dict[str, np.ndarray]:
        images = previews(prediction, batch, row, _MAX_PREVIEW_WIDTH)
        others = output_previews(batch, row, _MAX_PREVIEW_WIDTH)
        return images | {name: image for name, image in others.items() if name not in images}

    def comparison_images(
        self, prediction: Tensor, batch: Batch, row: int
    ) -> dict[str, np.ndarray]:
        return previews(prediction, batch, row, _MAX_COMPARISON_WIDTH)

    def comparison_legend(self) -> np.ndarray:
        return error_legend("the longest true vector", 1400, 180)

    def read_input(self, *inputs: Any) -> Sample:
        if len(inputs) != 2:
            raise UserError("a flow model takes two frames, as in predictor(first, second)")
        return Sample(
            torch.from_numpy(
                np.stack(as_frame_pair(*inputs, reader=self.image_reader), axis=1)
            ).float()
        )

    def to_result(self, prediction: Tensor, batch: Batch, row: int) -> dict[str, Any]:
        others = {name: value[row].numpy() for name, value in batch.outputs.items()}
        others.pop("flow", None)  # With --output_key, another output is the flow.
        return {"flow": prediction[row].contiguous().numpy()} | others

    def report(self) -> Report:
        return FlowReport(self._worst_pairs)

    def saved_predictions(self, folder: Path, dataset: Any) -> Callable[[Batch], Tensor]:
        return SavedFlow(folder, dataset)

    def writer(self, stem: Path, dataset: Any, rendering: bool) -> Writer | None:
        outputs = (self._save_flow or rendering, self._visualize, self._submission)
        if not (any(outputs) or self._save_outputs or self._confidence):
            return None
        return FlowWriter(stem, dataset, *outputs, self._save_outputs, self._confidence)

    def unused_options(self, phases: tuple[str, ...]) -> list[str]:
        writes_files = self._save_flow or self._visualize or self._submission or self._save_outputs
        if phases == ("inference",) and not (writes_files or self._confidence):
            return ["no flow is written without --save_flow or --inference_visualize"]
        given = {
            "save_flow": self._save_flow,
            "inference_visualize": self._visualize,
            "submission": self._submission,
            "save_outputs": self._save_outputs,
            "confidence": self._confidence and "validation" not in phases,
            "inference_size": self._crops["inference"] != (-1, -1),
        }
        return [
            f"--{flag} has no effect without --inference or --render_validation"
            for flag, is_given in given.items()
            if is_given and "inference" not in phases
        ]


def _ask_for_earlier_frames(datasets: Sequence[Any], count: int) -> None:
    for dataset in datasets:
        if use_earlier_frames := hooks_of(dataset, FlowDatasetHooks).use_earlier_frames:
            use_earlier_frames(count)
        elif count:
            notice_no_earlier_frames(dataset)


def _may_read_iterations(loss: Any) -> bool:
    """Tell whether a loss may have been written for a list of flows, as RAFT's was."""
    is_ours = any(base.__module__.startswith("runner_flow.") for base in type(loss).__mro__)
    return not (is_ours or hasattr(loss, "reads_all_predictions"))


def _iterations(flow: Tensor, predictions: Predictions | None) -> list[Tensor]:
    """List the flows at the frames' size, with the final one last."""
    if predictions is None:
        return [flow]
    numbers = reversed(range(len(predictions)))
    return [predictions.at_full_size(number, *flow.shape[-2:]) for number in numbers]


def _check_submission(dataset: Any) -> None:
    if hooks_of(dataset, FlowDatasetHooks).submission_name is None:
        raise UserError("only Sintel, KITTI and Spring have a server", parameter="submission")
    if isinstance(dataset, PairFiles) and dataset.truth_path(0):
        warn("--submission: this data has ground truth; a server wants flow for the test folder")
