"""One pair as pictures: its frame, the prediction, the truth and the error."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner import Batch
from runner_flow.viz.colours import colour_error, colour_flow, longest_vector

_CAPTION_HEIGHT = 22
_NARROWEST_CELL = 320


def previews(
    prediction: Tensor, batch: Batch, row: int, widest: int, worst_error: float | None = None
) -> dict[str, np.ndarray]:
    step = math.ceil(prediction.shape[-1] / widest)

    def thinned(tensor: Tensor) -> np.ndarray:
        return tensor[row, ..., ::step, ::step].cpu().numpy()

    frame = thinned(batch.inputs[:, :, 0]).transpose(1, 2, 0).clip(0, 255).astype(np.uint8)
    flow = thinned(prediction)
    if batch.target is None:
        return {"frame": frame, "prediction": colour_flow(flow)}
    truth = np.where(thinned(batch.extras["valid"]), thinned(batch.target), np.nan)
    radius = longest_vector(truth) or 1  # one scale for all three, and for every epoch
    return {
        "frame": frame,
        "prediction": colour_flow(flow, radius),
        "truth": colour_flow(truth, radius),
        "error": colour_error(np.hypot(*(flow - truth)), worst_error or radius),
    }


def sheet(pictures: Mapping[str, np.ndarray]) -> np.ndarray:
    """Pictures of one size in two columns, each under its caption."""
    height, width, _ = next(iter(pictures.values())).shape
    height, width = height + _CAPTION_HEIGHT, max(width, _NARROWEST_CELL)
    page = Image.new("RGB", (2 * width, math.ceil(len(pictures) / 2) * height))
    for number, (caption, picture) in enumerate(pictures.items()):
        cell = Image.new("RGB", (width, height), (32, 32, 32))
        ImageDraw.Draw(cell).text((4, 3), caption, "white", ImageFont.load_default(14))
        cell.paste(Image.fromarray(picture), (0, _CAPTION_HEIGHT))
        page.paste(cell, (number % 2 * width, number // 2 * height))
    return np.asarray(page)
