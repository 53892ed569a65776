"""Draws the confusion matrix, and an image with its most likely classes."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner import ascii_label, draw_confusion_matrix
from runner_classify.imagenet import display_name

_PREVIEW_SIZE, _BAR_HEIGHT = 256, 28


def class_name(index: int, classes: Sequence[str] | None) -> str:
    """Return the display name of a class, or its index if there are no names."""
    return display_name(classes[index]) if classes else str(index)


def draw_confusion(
    counts: Mapping[tuple[int, int], int], classes: Sequence[str] | None
) -> np.ndarray:
    """Draw a confusion matrix as an RGB array, from `counts[true class, predicted class]`."""
    return draw_confusion_matrix(counts, lambda index: short_name(index, classes))


def draw_prediction(
    image: Tensor, logits: Tensor, target: int | None, classes: Sequence[str] | None
) -> np.ndarray:
    """Draw a 3×H×W image (0 to 255) beside bars of its top 5 classes. The true class is green."""
    pixels = image.clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()
    canvas = Image.new("RGB", (_PREVIEW_SIZE + 310, _PREVIEW_SIZE), "white")
    canvas.paste(Image.fromarray(pixels).resize((_PREVIEW_SIZE,) * 2, Image.Resampling.LANCZOS))
    draw, font, left = ImageDraw.Draw(canvas), ImageFont.load_default(19), _PREVIEW_SIZE + 8
    if target is not None:
        draw.text((left, 8), f"true: {short_name(target, classes)}", "black", font)
    best = logits.float().softmax(0).nan_to_num(0).topk(min(5, len(logits)))
    pairs = zip(best.values.tolist(), best.indices.tolist(), strict=True)
    for rank, (probability, index) in enumerate(pairs):
        top = 50 + rank * (_BAR_HEIGHT + 10)
        colour = "lightgreen" if index == target else "lightgray"
        draw.rectangle((left, top, left + 294 * probability, top + _BAR_HEIGHT), colour)
        draw.text(
            (left + 4, top + 2), f"{probability:.0%} {short_name(index, classes)}", "black", font
        )
    return np.asarray(canvas)


def short_name(index: int, classes: Sequence[str] | None) -> str:
    """Return a class's name in a form that can be drawn."""
    return ascii_label(class_name(index, classes), index)
