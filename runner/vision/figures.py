"""Figures that need only Pillow: a grid of captioned images, and a confusion matrix."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from runner.vision.images import as_rgb, to_ascii

_MAX_PAGE_WIDTH, _MIN_CELL_WIDTH = 2400, 256
_MAX_CLASSES_SHOWN = 24
_CELL, _DEEP_BLUE = 48, np.array([8, 48, 107])


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def image_grid(
    cells: Sequence[tuple[str, np.ndarray | None]],
    columns: int,
    title: str = "",
    legend: np.ndarray | None = None,
) -> np.ndarray:
    """Arrange H×W×3 uint8 images in rows on a white page, each below its caption.

    Args:
        cells: Each image with its caption, which may have several lines. None leaves a gap.
        columns: The number of images in a row.
        title: A line above them all.
        legend: An image to put below them all.
    """
    cells = [(caption, None if image is None else np.asarray(image)) for caption, image in cells]
    images = [image for _, image in cells if image is not None]
    columns = min(columns, len(cells))
    widest = max(image.shape[1] for image in images)
    width = min(max(widest, _MIN_CELL_WIDTH, 900 // columns), _MAX_PAGE_WIDTH // columns)
    size = max(min(columns * width // 70, width // 14), 16)
    gap, line, font = size // 2, round(1.3 * size), _font(size)
    page_width, usual = columns * (width + gap) + gap, np.median([*map(_aspect, images)])

    # The images of a row get one height, at which they fill the page's width.
    texts, placed, top = [], [], 2 * line if title else gap
    for row in (cells[start : start + columns] for start in range(0, len(cells), columns)):
        aspects = [usual if image is None else _aspect(image) for _, image in row]
        height = columns * width / (sum(aspects) + usual * (columns - len(row)))
        top += line * max(caption.count("\n") + 1 for caption, _ in row)
        left = gap
        for (caption, image), aspect in zip(row, aspects, strict=True):
            room = round(height * aspect)
            for number, text in enumerate(reversed(caption.split("\n")), start=1):
                texts.append(((left, top - number * line), _shorten(text, font, room)))
            if image is not None:
                placed.append((left, top, _fit(image, room, round(height))))
            left += room + gap
        top += round(height) + 2 * gap

    key = None if legend is None else _fit(legend, page_width - 2 * gap, 5 * line)
    page = Image.new("RGB", (page_width, top + (key.height + gap if key else 0)), "white")
    draw, heading = ImageDraw.Draw(page), _font(round(1.15 * size))
    draw.text((gap, gap), _shorten(title, heading, page_width - 2 * gap), "black", heading)
    for corner, text in texts:
        draw.text(corner, text, "black", font)
    for x, y, fitted in placed:
        page.paste(fitted, (x, y))
        # An outline, since flow at rest is as white as the page.
        draw.rectangle((x - 1, y - 1, x + fitted.width, y + fitted.height), outline="darkgray")
    if key:
        page.paste(key, (gap, top))
    return np.asarray(page)


def _aspect(image: np.ndarray) -> float:
    """Return width over height, within limits, so that a sliver does not set its row's size."""
    return float(np.clip(image.shape[1] / image.shape[0], 0.4, 6))


def _fit(pixels: np.ndarray, width: int, height: int) -> Image.Image:
    if pixels.dtype != np.uint8:  # TensorBoard takes floats from 0 to 1, so previews may be such.
        pixels = (255 * np.nan_to_num(pixels).clip(0, 1)).astype(np.uint8)
    image = as_rgb(pixels)
    scale = min(width / image.width, (height + 0.5) / image.height)
    size = max(round(image.width * scale), 1), max(min(round(image.height * scale), height), 1)
    return image.resize(size, Image.Resampling.NEAREST if scale >= 3 else Image.Resampling.LANCZOS)


def _shorten(text: str, font: Any, width: int) -> str:
    """Cut out the middle of a line that is too wide."""
    text = shown = to_ascii(text)[:400]
    keep = len(text) // 2
    while keep and font.getlength(shown) > width:
        keep -= 1
        shown = f"{text[:keep]}...{text[len(text) - keep :]}"
    return shown


def draw_confusion_matrix(
    counts: Mapping[tuple[int, int], int], name_of: Callable[[int], str]
) -> np.ndarray:
    """Draw `counts[true class, predicted class]`, each cell shaded by its fraction of the row.

    With many classes, only the most confused appear. A negative class, such as a background, is
    drawn last.
    """
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    # Classes are picked in pairs, so that each appears with the class that it is confused with.
    cells = sorted(counts, key=lambda cell: (cell[0] == cell[1], -counts[cell], cell))
    present = list(dict.fromkeys(index for cell in cells for index in cell))
    shown = sorted(present[:_MAX_CLASSES_SHOWN], key=lambda index: (index < 0, index))

    font, grid = _font(20), _CELL * len(shown)
    margin = 56 + math.ceil(max(font.getlength(name_of(index)) for index in shown))
    notes = ["Shaded by the fraction of the row"]
    if len(shown) < len(present):
        some, whole = (sum(index >= 0 for index in each) for each in (shown, present))
        notes.append(f"the {some} most confused of {whole:,} classes")
    side = margin + max(grid, 150) + 12
    page = Image.new("RGB", (max(side, 340), side + 32), "white")
    for title in ("true class", "predicted class"):
        strip = Image.new("RGB", (margin, side - margin), "white")
        is_left = title == "true class"
        for row, index in enumerate(shown):
            place, anchor = ((margin - 8), "rm") if is_left else (8, "lm")
            middle = _CELL * row + _CELL // 2
            ImageDraw.Draw(strip).text((place, middle), name_of(index), "black", font, anchor)
        if is_left:
            label = Image.new("RGB", (side - margin, 32), "white")
            ImageDraw.Draw(label).text((label.width // 2, 16), title, "black", font, "mm")
            strip.paste(label.rotate(90, expand=True), (4, 0))
            page.paste(strip, (0, margin))
        else:
            page.paste(strip.rotate(90, expand=True), (margin, 0))
            ImageDraw.Draw(page).text(((margin + side) // 2, 20), title, "black", font, "mm")
    draw = ImageDraw.Draw(page)
    for row, true in enumerate(shown):
        for column, predicted in enumerate(shown):
            count = counts.get((true, predicted), 0)
            fraction = count / max(totals[true], 1)
            x, y = margin + _CELL * column, margin + _CELL * row
            shade = tuple((255 + fraction * (_DEEP_BLUE - 255)).astype(int).tolist())
            draw.rectangle((x, y, x + _CELL, y + _CELL), shade, "gainsboro")
            if count:
                text = str(count) if count < 10_000 else f"{count // 1000}k"
                colour = "white" if fraction > 0.5 else "black"
                draw.text((x + _CELL // 2, y + _CELL // 2), text, colour, _font(17), "mm")
    draw.text((page.width - 12, side), "; ".join(notes), "dimgray", font, "ra")
    return np.asarray(page)
