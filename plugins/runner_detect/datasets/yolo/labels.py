"""Reads YOLO label files. A line is a class and a box or polygon, in fractions of the image."""

import math
import re
from pathlib import Path

import numpy as np

from runner import UserError
from runner_detect.text_files import read_lines

MAX_CLASSES = 100_000
IMAGE_FOLDERS = ("images", "jpegimages")
_MAX_FILE_SIZE = 2**24
#: How far a coordinate may be outside 0 to 1. Labelling tools let boxes cross the image's edge.
_MAX_OVERHANG = 0.1


def label_file(image: Path) -> Path | None:
    """Find an image's label file: labels/a.txt for images/a.jpg, or else a.txt beside the image.

    If the path has several images/ folders, the last one is replaced.
    """
    parts, folders = image.absolute().parent.parts, [image.parent]
    for index, part in enumerate(parts):
        if part.lower() in IMAGE_FOLDERS:
            folders[:-1] = [
                Path(*parts[:index], word, *parts[index + 1 :]) for word in ("labels", "Labels")
            ]
    files = (folder / f"{image.stem}{suffix}" for folder in folders for suffix in (".txt", ".TXT"))
    return next((file for file in files if file.is_file()), None)


def read_labels(
    path: Path | None, num_classes: int | None, has_keypoints: bool = False
) -> np.ndarray:
    """Read a label file as N×6 objects: box in fractions of the image, class, and crowd flag 0.

    Duplicate lines and empty boxes are dropped.
    """
    if path is None:
        return np.zeros((0, 6), np.float32)
    rows = []
    for number, line in read_lines(path, _MAX_FILE_SIZE):
        if line := line.partition("#")[0].strip():
            try:
                rows.append(_parse_line(line, num_classes, has_keypoints))
            except UserError as error:
                raise UserError(f"{path}, line {number}: {error}", parameter="root") from None
    objects = np.array(list(dict.fromkeys(rows)), np.float32).reshape(-1, 6)
    objects[:, :4] = objects[:, :4].clip(0, 1)
    return objects[(objects[:, 2:4] > objects[:, :2]).all(1)]


def _parse_line(line: str, num_classes: int | None, has_keypoints: bool) -> tuple[float, ...]:
    words = re.findall(r"[^\s;]+", line)
    if len(words) < 5 or words[0].endswith(","):
        words = re.findall(r"[^\s,]+", line)
    try:  # any remaining comma is a decimal comma
        label, *values = (float(word.replace(",", ".")) for word in words)
    except ValueError:
        label, values = math.nan, []
    if has_keypoints:
        values = values[:4]
    if len(values) < 4 or len(values) % 2 or not all(map(math.isfinite, (label, *values))):
        raise UserError(f"expected the numbers class, x, y, width and height, not {line[:80]!r}")
    limit = num_classes or MAX_CLASSES
    if label % 1 or not 0 <= label < limit:
        raise UserError(f"classes run from 0 to {limit - 1:,}, and this is {label:g}")
    if not -_MAX_OVERHANG <= min(values) <= max(values) <= 1 + _MAX_OVERHANG:
        raise UserError(f"expected fractions of the image, 0 to 1, not pixels: {line[:80]!r}")
    if len(values) > 4:  # a polygon
        xs, ys = values[::2], values[1::2]
        return min(xs), min(ys), max(xs), max(ys), label, 0
    x, y, width, height = values
    if min(width, height) < 0:
        raise UserError(f"a width or height is negative: {line[:80]!r}")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2, label, 0
