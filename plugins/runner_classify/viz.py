"""Draws the confusion matrix, and an image with its most likely classes."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner import ascii_label
from runner_classify.imagenet import display_name

_MAX_CLASSES_SHOWN = 30
_CELL, _MARGIN = 30, 170
_DEEP_BLUE = np.array([8, 48, 107])
_PREVIEW_SIZE, _BAR_HEIGHT = 192, 20


def class_name(index: int, classes: Sequence[str] | None) -> str:
    """Return the display name of a class, or its index if there are no names."""
    return display_name(classes[index]) if classes else str(index)


def draw_confusion_matrix(
    counts: Mapping[tuple[int, int], int], classes: Sequence[str] | None
) -> np.ndarray:
    """Draw a confusion matrix as an RGB array, from `counts[true class, predicted class]`.

    A cell is shaded by its fraction of the row. With many classes, only the most confused appear.
    """
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    # Classes are picked in pairs, so that each appears with the class that it is confused with.
    cells = sorted(counts, key=lambda cell: (cell[0] == cell[1], -counts[cell], cell))
    present = list(dict.fromkeys(index for cell in cells for index in cell))
    shown = sorted(present[:_MAX_CLASSES_SHOWN])

    grid_size = _CELL * len(shown)
    font, small_font = ImageFont.load_default(13), ImageFont.load_default(11)
    headings = Image.new("RGB", (_MARGIN, grid_size), "white")  # rotated below
    canvas = Image.new("RGB", (_MARGIN + grid_size, _MARGIN + grid_size), "white")
    draw = ImageDraw.Draw(canvas)
    for row, true in enumerate(shown):
        name, middle = _label(true, classes), _CELL * row + _CELL // 2
        draw.text((_MARGIN - 6, _MARGIN + middle), name, "black", font, "rm")
        ImageDraw.Draw(headings).text((6, middle), name, "black", font, "lm")
        for column, predicted in enumerate(shown):
            count = counts.get((true, predicted), 0)
            fraction = count / max(totals[true], 1)
            x, y = _MARGIN + _CELL * column, _MARGIN + _CELL * row
            shade = tuple((255 + fraction * (_DEEP_BLUE - 255)).astype(int).tolist())
            draw.rectangle((x, y, x + _CELL, y + _CELL), shade, "gainsboro")
            if count:
                text = str(count) if count < 10_000 else f"{count // 1000}k"
                colour = "white" if fraction > 0.5 else "black"
                draw.text((x + _CELL // 2, y + _CELL // 2), text, colour, small_font, "mm")
    canvas.paste(headings.rotate(90, expand=True), (_MARGIN, 0))
    note = "rows: true\ncolumns: predicted"
    if len(shown) < len(present):
        note += f"\n\nthe {len(shown)} most confused\nof {len(present):,} classes"
    draw.text((6, 6), note, "dimgray", font)
    return np.asarray(canvas)


def draw_prediction(
    image: Tensor, logits: Tensor, target: int | None, classes: Sequence[str] | None
) -> np.ndarray:
    """Draw a 3×H×W image (0 to 255) beside bars of its top 5 classes. The true class is green."""
    pixels = image.clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()
    canvas = Image.new("RGB", (_PREVIEW_SIZE + 230, _PREVIEW_SIZE), "white")
    canvas.paste(Image.fromarray(pixels).resize((_PREVIEW_SIZE,) * 2, Image.Resampling.NEAREST))
    draw, font, left = ImageDraw.Draw(canvas), ImageFont.load_default(13), _PREVIEW_SIZE + 8
    if target is not None:
        draw.text((left, 8), f"true: {_label(target, classes)}", "black", font)
    best = logits.float().softmax(0).nan_to_num(0).topk(min(5, len(logits)))
    pairs = zip(best.values.tolist(), best.indices.tolist(), strict=True)
    for rank, (probability, index) in enumerate(pairs):
        top = 36 + rank * (_BAR_HEIGHT + 8)
        colour = "lightgreen" if index == target else "lightgray"
        draw.rectangle((left, top, left + 214 * probability, top + _BAR_HEIGHT), colour)
        draw.text((left + 4, top + 2), f"{probability:.0%} {_label(index, classes)}", "black", font)
    return np.asarray(canvas)


def _label(index: int, classes: Sequence[str] | None) -> str:
    return ascii_label(class_name(index, classes), index)
