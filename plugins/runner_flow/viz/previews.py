"""Preview images of one pair: its first frame, the prediction, the ground truth and the error."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner import Batch
from runner_flow.model_call import holds_flow, is_map
from runner_flow.viz.colours import colour_error, colour_flow, longest_vector

_CAPTION_HEIGHT = 22
_MIN_CELL_WIDTH = 320
_MAX_CHANNELS = 4


def previews(
    prediction: Tensor, batch: Batch, row: int, max_width: int, max_error: float | None = None
) -> dict[str, np.ndarray]:
    """Render one sample of a batch as named H×W×3 images, at most `max_width` pixels wide."""
    step = math.ceil(prediction.shape[-1] / max_width)

    def subsample(tensor: Tensor) -> np.ndarray:
        return tensor[row, ..., ::step, ::step].cpu().numpy()

    frame = subsample(batch.inputs[:, :, 0]).transpose(1, 2, 0).clip(0, 255).astype(np.uint8)
    flow = subsample(prediction)
    if batch.target is None:
        return {"frame": frame, "prediction": colour_flow(flow)}
    truth = np.where(subsample(batch.extras["valid"]), subsample(batch.target), np.nan)
    radius = longest_vector(truth) or 1  # one scale for all three, and for every epoch
    return {
        "frame": frame,
        "prediction": colour_flow(flow, radius),
        "truth": colour_flow(truth, radius),
        "error": colour_error(np.hypot(*(flow - truth)), max_error or radius),
    }


def output_previews(batch: Batch, row: int, max_width: int) -> dict[str, np.ndarray]:
    """Render those of a model's other outputs that are maps of a few channels."""
    step = math.ceil(batch.inputs.shape[-1] / max_width)
    return {
        name: colour_output(name, value[row, ..., ::step, ::step].cpu().numpy())
        for name, value in batch.outputs.items()
        if is_map(value, batch.inputs) and (value.ndim == 3 or value.shape[1] <= _MAX_CHANNELS)
    }


def colour_output(name: str, value: np.ndarray) -> np.ndarray:
    """Render an H×W or C×H×W output: a flow in its colours, anything else as a heat map.

    The heat map shows the channels' mean, from its lowest value to its highest.
    """
    if holds_flow(name, value[None]):
        return colour_flow(value)
    mean = value.reshape(-1, *value.shape[-2:]).mean(0, dtype=np.float32)
    known = mean[np.isfinite(mean)]
    low, high = (known.min(), known.max()) if known.size else (0, 1)
    return colour_error(mean - low, float(high - low))


def image_grid(images: Mapping[str, np.ndarray]) -> np.ndarray:
    """Arrange images of one size in a grid of two columns, each below its caption."""
    height, width, _ = next(iter(images.values())).shape
    height, width = height + _CAPTION_HEIGHT, max(width, _MIN_CELL_WIDTH)
    page = Image.new("RGB", (2 * width, math.ceil(len(images) / 2) * height))
    for number, (caption, image) in enumerate(images.items()):
        cell = Image.new("RGB", (width, height), (32, 32, 32))
        ImageDraw.Draw(cell).text((4, 3), caption, "white", ImageFont.load_default(14))
        cell.paste(Image.fromarray(image), (0, _CAPTION_HEIGHT))
        page.paste(cell, (number % 2 * width, number // 2 * height))
    return np.asarray(page)
