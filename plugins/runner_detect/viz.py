"""Boxes on pictures, and bars of each class's score."""

import colorsys
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner import ascii_label
from runner_detect.coco_eval import ClassScores
from runner_detect.targets import CLASS, CROWD, unpad_objects

_SMALLEST_PREVIEW = 320
_MOST_TILES, _MOST_BARS = 16, 100
_NAME, _BAR, _LINE = 190, 300, 16


def class_name(number: int, classes: Sequence[str] | None) -> str:
    return classes[number] if classes else str(number)


def draw_detections(
    picture: Image.Image, found: Tensor, classes: Sequence[str] | None, least: float
) -> np.ndarray:
    """The best are drawn last, so that their labels can be read."""
    rows = [row for row in found.tolist()[::-1] if row[4] >= least and row[4] > 0]
    return _with_boxes(picture, [(r[:4], int(r[5]), f" {r[4]:.2f}") for r in rows], classes)


def draw_objects(picture: Image.Image, target: Tensor, classes: Sequence[str] | None) -> np.ndarray:
    rows = unpad_objects(target).tolist()
    boxes = [(row[:4], int(row[CLASS]), " (crowd)" * int(row[CROWD])) for row in rows]
    return _with_boxes(picture, boxes, classes)


def draw_batch(inputs: Tensor, targets: Tensor, classes: Sequence[str] | None) -> np.ndarray:
    pairs = zip(inputs[:_MOST_TILES], targets, strict=False)
    tiles = [draw_objects(to_pil_image(pixels), target, classes) for pixels, target in pairs]
    columns, (height, width, _) = math.ceil(math.sqrt(len(tiles))), tiles[0].shape
    rows = math.ceil(len(tiles) / columns)
    sheet = Image.new("RGB", (columns * (width + 4) - 4, rows * (height + 4) - 4), "white")
    for number, tile in enumerate(tiles):
        row, column = divmod(number, columns)
        sheet.paste(Image.fromarray(tile), (column * (width + 4), row * (height + 4)))
    return np.asarray(sheet)


def to_pil_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.byte().permute(1, 2, 0).cpu().numpy())


def _with_boxes(
    picture: Image.Image,
    boxes: Sequence[tuple[list[float], int, str]],
    classes: Sequence[str] | None,
) -> np.ndarray:
    zoom = max(_SMALLEST_PREVIEW // max(picture.size), 1)  # or the labels would hide it
    page = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
    line = max(round(max(page.size) / 400), 2)
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(6 * line)
    for box, number, remark in boxes:
        left, top, right, bottom = np.clip(np.multiply(box, zoom), 0, np.tile(page.size, 2) - 1)
        hue = number * 0.618 % 1  # by the golden ratio, neighbours differ most
        colour = tuple(
            round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.8 - number % 3 * 0.22, 1)
        )
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        text = ascii_label(class_name(number, classes), number) + remark
        width, height = pen.textlength(text, font) + 2 * line, 7 * line
        x, y = max(min(left, page.width - width), 0), max(top - height, 0)
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x + line, y + height / 2), text, "black", font, "lm")
    return np.asarray(page)


def draw_class_scores(
    scores: Mapping[int, ClassScores], classes: Sequence[str] | None
) -> np.ndarray:
    """Best first. Of many classes, those with the most objects."""
    common = sorted(scores, key=lambda number: -scores[number].objects)[:_MOST_BARS]
    page = Image.new("RGB", (_NAME + _BAR + 90, _LINE * (len(common) + 2)), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(12)
    pen.text((_NAME - 6, _LINE), "class (objects)", "dimgray", font, "rm")
    pen.text((_NAME, _LINE), "AP50 (light) and AP (dark), from 0 to 1", "dimgray", font, "lm")
    for row, number in enumerate(sorted(common, key=lambda n: -scores[n].AP50), start=2):
        each, top = scores[number], row * _LINE - 4
        name, middle = ascii_label(class_name(number, classes), number), top + _LINE // 2
        pen.text((_NAME - 6, middle), f"{name} ({each.objects})", "black", font, "rm")
        for share, colour in ((1, "whitesmoke"), (each.AP50, "lightskyblue"), (each.AP, "navy")):
            pen.rectangle((_NAME, top + 2, _NAME + _BAR * share, top + _LINE - 2), colour)
        pen.text((_NAME + _BAR + 6, middle), f"{each.AP50:.2f}  {each.AP:.2f}", "black", font, "lm")
    return np.asarray(page)
