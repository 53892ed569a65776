"""Draws boxes on images, and a bar chart of each class's AP."""

import colorsys
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner import ascii_label
from runner_detect.coco_eval import ClassScores
from runner_detect.targets import CLASS, CROWD, unpad_objects

_MIN_PREVIEW_SIZE = 320
_MAX_TILES, _MAX_BARS = 16, 100
_NAME_WIDTH, _BAR_WIDTH, _ROW_HEIGHT = 190, 300, 16


def class_name(label: int, classes: Sequence[str] | None) -> str:
    """Return the name of a class, or its index if there are no names."""
    return classes[label] if classes else str(label)


def draw_detections(
    image: Image.Image, detections: Tensor, classes: Sequence[str] | None, threshold: float
) -> np.ndarray:
    """Draw N×6 detections (box, score, class) that score `threshold` or more, the best on top."""
    boxes = [
        (box, int(label), f" {score:.2f}")
        for *box, score, label in reversed(detections.tolist())
        if score >= threshold and score > 0
    ]
    return _draw_boxes(image, boxes, classes)


def draw_objects(image: Image.Image, target: Tensor, classes: Sequence[str] | None) -> np.ndarray:
    """Draw an image's ground-truth boxes."""
    rows = unpad_objects(target).tolist()
    boxes = [(row[:4], int(row[CLASS]), " (crowd)" if row[CROWD] else "") for row in rows]
    return _draw_boxes(image, boxes, classes)


def draw_batch(inputs: Tensor, targets: Tensor, classes: Sequence[str] | None) -> np.ndarray:
    """Draw a batch's first images in a grid, with their ground-truth boxes."""
    pairs = zip(inputs[:_MAX_TILES], targets, strict=False)
    tiles = [draw_objects(to_pil_image(pixels), target, classes) for pixels, target in pairs]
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


def _draw_boxes(
    image: Image.Image,
    boxes: Sequence[tuple[list[float], int, str]],
    classes: Sequence[str] | None,
) -> np.ndarray:
    zoom = max(_MIN_PREVIEW_SIZE // max(image.size), 1)  # labels would hide a small image
    canvas = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    line = max(round(max(canvas.size) / 400), 2)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(6 * line)
    for box, label, suffix in boxes:
        left, top, right, bottom = np.clip(np.multiply(box, zoom), 0, np.tile(canvas.size, 2) - 1)
        colour = _class_colour(label)
        draw.rectangle((left, top, right, bottom), outline=colour, width=line)
        text = ascii_label(class_name(label, classes), label) + suffix
        width, height = draw.textlength(text, font) + 2 * line, 7 * line
        x, y = max(min(left, canvas.width - width), 0), max(top - height, 0)
        draw.rectangle((x, y, x + width, y + height), colour)
        draw.text((x + line, y + height / 2), text, "black", font, "lm")
    return np.asarray(canvas)


def _class_colour(label: int) -> tuple[int, ...]:
    hue = label * 0.618 % 1  # steps of the golden ratio keep neighbouring classes far apart
    saturation = 0.8 - label % 3 * 0.22
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, 1))


def draw_class_scores(
    by_class: Mapping[int, ClassScores], classes: Sequence[str] | None
) -> np.ndarray:
    """Draw a bar chart of AP50 and AP, best first, for the classes with the most objects."""
    shown = sorted(by_class, key=lambda label: -by_class[label].objects)[:_MAX_BARS]
    left, right = _NAME_WIDTH, _NAME_WIDTH + _BAR_WIDTH
    canvas = Image.new("RGB", (right + 90, _ROW_HEIGHT * (len(shown) + 2)), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(12)
    draw.text((left - 6, _ROW_HEIGHT), "class (objects)", "dimgray", font, "rm")
    draw.text((left, _ROW_HEIGHT), "AP50 (light) and AP (dark), from 0 to 1", "dimgray", font, "lm")
    for row, label in enumerate(sorted(shown, key=lambda label: -by_class[label].AP50), start=2):
        scores, top = by_class[label], row * _ROW_HEIGHT - 4
        name, middle = ascii_label(class_name(label, classes), label), top + _ROW_HEIGHT // 2
        draw.text((left - 6, middle), f"{name} ({scores.objects})", "black", font, "rm")
        bars = (1, "whitesmoke"), (scores.AP50, "lightskyblue"), (scores.AP, "navy")
        for value, colour in bars:
            end = left + _BAR_WIDTH * value
            draw.rectangle((left, top + 2, end, top + _ROW_HEIGHT - 2), colour)
        draw.text((right + 6, middle), f"{scores.AP50:.2f}  {scores.AP:.2f}", "black", font, "lm")
    return np.asarray(canvas)
