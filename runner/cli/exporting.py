"""`runner export`."""

from pathlib import Path
from typing import Annotated, Any

from runner.components.text import Url
from runner.components.values import at_least
from runner.config.config import COMMAND_LINE, Layer
from runner.errors import UserError
from runner.export import check_extension, export_model


def export(
    file: Path,
    *,
    weights: Path | Url | None = None,
    size: tuple[Annotated[int, at_least(1)], ...] | None = None,
    overwrite: bool = False,
    **flags: Any,
) -> None:
    """Write a model as ONNX, checked with onnxruntime, or as safetensors.

    Args:
        file: What to write: NAME.onnx, NAME.safetensors, or Darknet's NAME.weights.
        weights: A checkpoint, or a run's folder. A run's other flags for the model and its weights
            work too: --model, --model_iterations, --pretrained and so on.
        size: Of the inputs that the ONNX file takes. For flow a height and a width, by default
            384 512. For a classifier or a detector by default its --image_size. For other tasks one
            input's shape, by default that of the run's data.
        overwrite: Replace the file if it is there.
    """
    check_extension(file, [Layer(COMMAND_LINE, flags)])
    if file.exists() and not overwrite:
        raise UserError(f"{file} is there already; add --overwrite to replace it")
    if size and file.suffix.lower() != ".onnx":
        raise UserError("--size is for ONNX; the other formats hold weights, which fit any size")
    if not (weights or {"model", "resume", "config"} & {*flags}):
        raise UserError("say which model to export, with --weights or --model")
    if weights:
        flags["weights"] = str(weights)
    export_model(file, [Layer(COMMAND_LINE, flags)], size)
