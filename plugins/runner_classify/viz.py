"""The confusion matrix, and a picture with its likeliest classes."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner import ascii_label
from runner_classify.imagenet import display_name

_MOST_CLASSES_SHOWN = 30
_CELL, _MARGIN = 30, 170
_DEEP_BLUE = np.array([8, 48, 107])
_PREVIEW, _LINE = 192, 20


def class_name(number: int, classes: Sequence[str] | None) -> str:
    return display_name(classes[number]) if classes else str(number)


def draw_confusion_matrix(
    counts: Mapping[tuple[int, int], int], classes: Sequence[str] | None
) -> np.ndarray:
    """A row for each true class, shaded by shares of the row. Of many, the most confused."""
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    # Whole pairs, or a class might be shown without the one that it is taken for.
    cells = sorted(counts, key=lambda cell: (cell[0] == cell[1], -counts[cell], cell))
    present = list(dict.fromkeys(number for cell in cells for number in cell))
    shown = sorted(present[:_MOST_CLASSES_SHOWN])

    grid, font = _CELL * len(shown), ImageFont.load_default(13)
    headings = Image.new("RGB", (_MARGIN, grid), "white")  # to be turned on its side
    page = Image.new("RGB", (_MARGIN + grid, _MARGIN + grid), "white")
    pen, small = ImageDraw.Draw(page), ImageFont.load_default(11)
    for row, true in enumerate(shown):
        name, middle = _short(true, classes), _CELL * row + _CELL // 2
        pen.text((_MARGIN - 6, _MARGIN + middle), name, "black", font, "rm")
        ImageDraw.Draw(headings).text((6, middle), name, "black", font, "lm")
        for column, predicted in enumerate(shown):
            count = counts.get((true, predicted), 0)
            share, (x, y) = (
                count / max(totals[true], 1),
                (_MARGIN + _CELL * n for n in (column, row)),
            )
            shade = tuple((255 + share * (_DEEP_BLUE - 255)).astype(int).tolist())
            pen.rectangle((x, y, x + _CELL, y + _CELL), shade, "gainsboro")
            if count:
                text = str(count) if count < 10_000 else f"{count // 1000}k"
                ink = "white" if share > 0.5 else "black"
                pen.text((x + _CELL // 2, y + _CELL // 2), text, ink, small, "mm")
    page.paste(headings.rotate(90, expand=True), (_MARGIN, 0))
    note = "rows: true\ncolumns: predicted"
    if len(shown) < len(present):
        note += f"\n\nthe {len(shown)} most confused\nof {len(present):,} classes"
    pen.text((6, 6), note, "dimgray", font)
    return np.asarray(page)


def draw_prediction(
    picture: Tensor, logits: Tensor, truth: int | None, classes: Sequence[str] | None
) -> np.ndarray:
    """3×H×W from 0 to 255 beside bars of its probabilities. The true class's is green."""
    pixels = picture.clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()
    page, font = Image.new("RGB", (_PREVIEW + 230, _PREVIEW), "white"), ImageFont.load_default(13)
    page.paste(Image.fromarray(pixels).resize((_PREVIEW, _PREVIEW), Image.Resampling.NEAREST))
    pen, left = ImageDraw.Draw(page), _PREVIEW + 8
    if truth is not None:
        pen.text((left, 8), f"true: {_short(truth, classes)}", "black", font)
    chances, numbers = logits.float().softmax(0).nan_to_num(0).topk(min(5, len(logits)))
    for place, (chance, number) in enumerate(zip(chances.tolist(), numbers.tolist(), strict=True)):
        top = 36 + place * (_LINE + 8)
        colour = "lightgreen" if number == truth else "lightgray"
        pen.rectangle((left, top, left + 214 * chance, top + _LINE), colour)
        pen.text((left + 4, top + 2), f"{chance:.0%} {_short(number, classes)}", "black", font)
    return np.asarray(page)


def _short(number: int, classes: Sequence[str] | None) -> str:
    return ascii_label(class_name(number, classes), number)
