"""Label files: on each line a class, and a box or an outline in shares of the picture."""

import math
import re
from pathlib import Path

import numpy as np

from runner import UserError
from runner_detect.text_files import read_lines

MAX_CLASSES = 100_000
IMAGE_FOLDERS = ("images", "jpegimages")
_MAX_FILE_SIZE = 2**24
#: Tools let a box hang a little over the picture's edge.
_OVERHANG = 0.1


def label_file(picture: Path) -> Path | None:
    """Under labels/ in place of the last images/, or else beside the picture."""
    parts, options = picture.absolute().parent.parts, [picture.parent]
    for place, part in enumerate(parts):
        if part.lower() in IMAGE_FOLDERS:
            options[:-1] = [
                Path(*parts[:place], word, *parts[place + 1 :]) for word in ("labels", "Labels")
            ]
    files = (
        folder / f"{picture.stem}{ending}" for folder in options for ending in (".txt", ".TXT")
    )
    return next((file for file in files if file.is_file()), None)


def read_labels(path: Path | None, classes: int | None, has_keypoints: bool = False) -> np.ndarray:
    """N×6, with boxes in shares. Repeated lines and boxes without an area are left out."""
    rows = []
    for number, line in read_lines(path, _MAX_FILE_SIZE) if path else ():
        if line := line.partition("#")[0].strip():
            try:
                rows.append(_row(line, classes, has_keypoints))
            except UserError as error:
                raise UserError(f"{path}, line {number}: {error}", parameter="root") from None
    objects = np.array([*dict.fromkeys(rows)], np.float32).reshape(-1, 6)
    objects[:, :4] = objects[:, :4].clip(0, 1)
    return objects[(objects[:, 2:4] > objects[:, :2]).all(1)]


def _row(line: str, classes: int | None, has_keypoints: bool) -> tuple[float, ...]:
    words = re.findall(r"[^\s;]+", line)
    if len(words) < 5 or words[0].endswith(","):
        words = re.findall(r"[^\s,]+", line)
    try:  # a comma that is left is a decimal one
        label, *values = (float(word.replace(",", ".")) for word in words)
    except ValueError:
        label, values = math.nan, []
    values = values[:4] if has_keypoints else values
    if len(values) < 4 or len(values) % 2 or not all(map(math.isfinite, (label, *values))):
        raise UserError(f"expected the numbers class, x, y, width and height, not {line[:80]!r}")
    if label % 1 or not 0 <= label < (classes or MAX_CLASSES):
        raise UserError(
            f"classes run from 0 to {(classes or MAX_CLASSES) - 1:,}, and this is {label:g}"
        )
    if not -_OVERHANG <= min(values) <= max(values) <= 1 + _OVERHANG:
        raise UserError(f"expected shares of the picture from 0 to 1, not pixels: {line[:80]!r}")
    if len(values) > 4:
        across, down = values[::2], values[1::2]
        return min(across), min(down), max(across), max(down), label, 0
    x, y, width, height = values
    if min(width, height) < 0:
        raise UserError(f"a width or height is negative: {line[:80]!r}")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2, label, 0
