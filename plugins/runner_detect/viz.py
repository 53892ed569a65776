"""Draws boxes on images, and a bar chart of each class's AP."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor

from runner import ascii_label
from runner_detect.coco_eval import ClassScores
from runner_detect.mistakes import Mistakes
from runner_detect.targets import CLASS, CROWD, unpad_objects

_MIN_PREVIEW_SIZE = 320
_MAX_TILES, _MAX_BARS = 16, 100
_NAME_WIDTH, _BAR_WIDTH, _ROW_HEIGHT = 300, 500, 26
_HIT, _FALSE_ALARM, _MISS = "#00d0ff", "#ff2d2d", "#ffd600"
#: Saturated colours that stand out in photographs, and differ in hue or brightness.
_PALETTE = (
    *("#ff2d2d", "#00d0ff", "#ffd600", "#2bd94a", "#d633ff", "#ff8a00", "#1f4dff", "#ff7ac2"),
    *("#00ffc3", "#b6ff00", "#7a1fd1", "#a34a00", "#00807a", "#c2004f", "#ffffff", "#9db4ff"),
    *("#00661a", "#ffc9a3", "#808000", "#14147a"),
)


def class_name(label: int, classes: Sequence[str] | None) -> str:
    """Return the name of a class, or its index if there are no names."""
    return classes[label] if classes else str(label)


class ClassColours:
    """Gives each class a colour of its own, until all 20 are taken. A class keeps its colour."""

    def __init__(self) -> None:
        self._positions: dict[int, int] = {}

    def __call__(self, label: int) -> str:
        if label not in self._positions:
            order = [(label + step) % len(_PALETTE) for step in range(len(_PALETTE))]
            taken = {*self._positions.values()}
            self._positions[label] = next((each for each in order if each not in taken), order[0])
        return _PALETTE[self._positions[label]]


class Box(NamedTuple):
    """A box to draw: its left, top, right and bottom, its label and its style."""

    edges: Sequence[float]
    text: str
    colour: str
    is_dashed: bool = False


def short_name(label: int, classes: Sequence[str] | None) -> str:
    """Return a class's name in a form that can be drawn."""
    return ascii_label(class_name(label, classes), label)


def draw_detections(
    image: Image.Image,
    detections: Tensor,
    classes: Sequence[str] | None,
    threshold: float,
    colours: ClassColours | None = None,
) -> np.ndarray:
    """Draw N×6 detections (box, score, class), best first, that score `threshold` or more."""
    colours = colours or ClassColours()
    boxes = [
        Box(edges, f"{short_name(int(label), classes)} {score:.2f}", colours(int(label)))
        for *edges, score, label in detections.tolist()
        if score >= threshold and score > 0
    ]
    return draw_boxes(image, boxes)


def draw_objects(
    image: Image.Image,
    target: Tensor,
    classes: Sequence[str] | None,
    colours: ClassColours | None = None,
) -> np.ndarray:
    """Draw an image's ground-truth boxes."""
    colours, boxes = colours or ClassColours(), []
    for row in unpad_objects(target).tolist():
        name = short_name(int(row[CLASS]), classes)
        text = f"{name} (crowd)" if row[CROWD] else name
        boxes.append(Box(row[:4], text, colours(int(row[CLASS])), is_dashed=bool(row[CROWD])))
    return draw_boxes(image, boxes)


def draw_mistakes(image: Image.Image, found: Mistakes, classes: Sequence[str] | None) -> np.ndarray:
    """Draw an image's false alarms, misses and hits. Each class of a kind has one label."""
    boxes = []
    for rows, column, colour in (
        (found.false_alarms, 5, _FALSE_ALARM),
        (found.misses, CLASS, _MISS),
    ):
        counts = Counter(rows[:, column].tolist())
        for row in rows.tolist():
            name, count = short_name(int(row[column]), classes), counts.pop(row[column], 0)
            text = {0: "", 1: name}.get(count, f"{count} x {name}")
            boxes.append(Box(row[:4], text, colour, is_dashed=colour == _MISS))
    boxes += [Box(row[:4], "", _HIT) for row in found.hits.tolist()]
    return draw_boxes(image, boxes, height=640)


def mistakes_legend() -> np.ndarray:
    """Draw what the colours of `draw_mistakes` mean."""
    page = Image.new("RGB", (2400, 70), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(34)
    kinds = {"false alarm": _FALSE_ALARM, "missed": _MISS, "found": _HIT}
    for left, (text, colour) in zip((10, 330, 590), kinds.items(), strict=True):
        _draw_outline(draw, [left, 10, left + 70, 60], Box((), "", colour, colour == _MISS), 5)
        draw.text((left + 88, 35), text, "black", font, "lm")
    return np.asarray(page)


def draw_batch(inputs: Tensor, targets: Tensor, classes: Sequence[str] | None) -> np.ndarray:
    """Draw a batch's first images in a grid, with their ground-truth boxes."""
    pairs = zip(inputs[:_MAX_TILES], targets, strict=False)
    colours = ClassColours()
    tiles = [draw_objects(to_pil_image(each), target, classes, colours) for each, target in pairs]
    height, width, _ = tiles[0].shape
    columns = math.ceil(math.sqrt(len(tiles)))
    rows = math.ceil(len(tiles) / columns)
    grid = Image.new("RGB", (columns * (width + 4) - 4, rows * (height + 4) - 4), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        grid.paste(Image.fromarray(tile), (column * (width + 4), row * (height + 4)))
    return np.asarray(grid)


def to_pil_image(pixels: Tensor) -> Image.Image:
    """Convert a 3×H×W tensor with values from 0 to 255 to a Pillow image."""
    return Image.fromarray(pixels.byte().permute(1, 2, 0).cpu().numpy())


def draw_boxes(image: Image.Image, boxes: Sequence[Box], height: int | None = None) -> np.ndarray:
    """Draw boxes with their labels. No label covers another; an earlier box chooses first.

    With a `height`, images of any size get that height and labels of one size.
    """
    if height:
        zoom, size = min(height / image.height, 6 * height / image.width), height // 28
        canvas = image.resize([max(round(zoom * side), 1) for side in image.size])
    else:
        zoom = max(_MIN_PREVIEW_SIZE // max(image.size), 1)  # labels would hide a small image
        canvas = image.resize([zoom * side for side in image.size], Image.Resampling.NEAREST)
        size = max(round(max(canvas.size) / 42), 12)
    draw, font, line = ImageDraw.Draw(canvas), ImageFont.load_default(size), max(size // 6, 2)
    limits = np.tile(canvas.size, 2) - 1
    edges = [np.clip(np.multiply(box.edges, zoom), 0, limits).round().tolist() for box in boxes]
    for box, corners in reversed([*zip(boxes, edges, strict=True)]):
        _draw_outline(draw, corners, box, line)
    taken: list[Sequence[float]] = []
    for box, corners in zip(boxes, edges, strict=True):
        width = draw.textlength(box.text, font) + 2 * line
        if box.text and (place := _free_place(corners, width, size + line, canvas.size, taken)):
            taken.append(place)
            draw.rectangle(place, box.colour)
            is_dark = ImageColor.getcolor(box.colour, "L") < 120  # type: ignore[operator]
            anchor = (place[0] + line, (place[1] + place[3]) / 2)
            draw.text(anchor, box.text, "white" if is_dark else "black", font, "lm")
    return np.asarray(canvas)


def _draw_outline(draw: ImageDraw.ImageDraw, corners: list[float], box: Box, line: int) -> None:
    left, top, right, bottom = corners
    if not box.is_dashed:
        return draw.rectangle(corners, outline=box.colour, width=line)
    for x in np.arange(left, right, 5 * line):
        for y in (top, bottom):
            draw.line((x, y, min(x + 3 * line, right), y), box.colour, line)
    for y in np.arange(top, bottom, 5 * line):
        for x in (left, right):
            draw.line((x, y, x, min(y + 3 * line, bottom)), box.colour, line)


def _free_place(
    corners: list[float],
    width: float,
    height: float,
    canvas: tuple[int, int],
    taken: Sequence[Sequence[float]],
) -> Sequence[float] | None:
    """Find room for a label at its box's top or bottom edge. In a crowd there may be none."""
    left, top, _, bottom = corners
    x = max(min(left, canvas[0] - width), 0)
    for y in (top - height, top, bottom, bottom - height, top + height):
        is_covered = any(
            x < other[2] and other[0] < x + width and y < other[3] and other[1] < y + height
            for other in taken
        )
        if 0 <= y <= canvas[1] - height and not is_covered:
            return x, y, x + width, y + height
    return None


def draw_class_scores(
    by_class: Mapping[int, ClassScores], classes: Sequence[str] | None
) -> np.ndarray:
    """Draw a bar chart of AP50 and AP, best first, for the classes with the most objects."""
    shown = sorted(by_class, key=lambda label: -by_class[label].objects)[:_MAX_BARS]
    left, right = _NAME_WIDTH, _NAME_WIDTH + _BAR_WIDTH
    canvas = Image.new("RGB", (right + 130, _ROW_HEIGHT * (len(shown) + 2)), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(19)
    draw.text((left - 6, _ROW_HEIGHT), "class (objects)", "dimgray", font, "rm")
    draw.text((left, _ROW_HEIGHT), "AP50 (light) and AP (dark), from 0 to 1", "dimgray", font, "lm")
    for row, label in enumerate(sorted(shown, key=lambda label: -by_class[label].AP50), start=2):
        scores, top = by_class[label], row * _ROW_HEIGHT - 4
        name, middle = short_name(label, classes), top + _ROW_HEIGHT // 2
        draw.text((left - 6, middle), f"{name} ({scores.objects})", "black", font, "rm")
        bars = (1, "whitesmoke"), (scores.AP50, "lightskyblue"), (scores.AP, "navy")
        for value, colour in bars:
            end = left + _BAR_WIDTH * value
            draw.rectangle((left, top + 3, end, top + _ROW_HEIGHT - 3), colour)
        draw.text((right + 6, middle), f"{scores.AP50:.2f}  {scores.AP:.2f}", "black", font, "lm")
    return np.asarray(canvas)
