"""The files that `runner predict` writes: a table of results, drawings and arrays."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image

from runner.errors import UserError
from runner.predict.inputs import Inputs
from runner.storage.files import atomic_write
from runner.storage.tables import write_table
from runner.vision.frames import Frame
from runner.vision.images import write_image
from runner.vision.mp4 import mp4_scale, mp4_writer

_FORMAT = 1
IMAGES, VIDEO, ARRAYS = "annotated", "annotated.mp4", "arrays"
#: Everything that the command may write into its folder.
NAMES = (
    *(f"predictions{p}.{e}" for p in ("", "-partial") for e in ("json", "csv")),
    IMAGES,
    VIDEO,
    ARRAYS,
)


class OutputFiles:
    """Writes each frame's drawing and arrays, and returns its row for the table."""

    def __init__(self, folder: Path, inputs: Inputs) -> None:
        self._folder, self._inputs = folder, inputs
        self._stems = None if inputs.is_video else _output_stems(inputs.names)
        self._add_to_video: Callable[[float, np.ndarray], None] | None = None
        self._first_time = 0.0

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as self._open_files:
            yield

    def add(self, frame: Frame, result: Mapping[str, Any], drawing: Any) -> dict[str, Any]:
        stem = self._stems[frame.number] if self._stems else f"{frame.number:06d}"
        row: dict[str, Any]
        if self._inputs.is_video:
            row = {"frame": frame.number, "time": round(frame.time or 0, 6)}
        else:
            row = {"file": self._inputs.names[frame.number]}
        if taken := row.keys() & result.keys():
            raise UserError(f"the task's `to_result` returns {min(taken)}, which names the input")
        for key, value in result.items():
            if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
                row[key] = f"{ARRAYS}/{stem}.{key}.npy"
                with atomic_write(self._folder / row[key]) as file:
                    np.save(file, np.asarray(value))
            else:
                row[key] = _plain(value)
        if drawing is not None and self._inputs.is_video:
            self._encode(frame.time or 0, np.asarray(drawing))
        elif drawing is not None:
            is_jpeg = stem.lower().endswith((".jpg", ".jpeg"))
            name = stem if is_jpeg else f"{stem}.jpg"
            write_image(self._folder / IMAGES / name, np.asarray(drawing))
        return row

    def _encode(self, time: float, image: np.ndarray) -> None:
        if self._add_to_video is None:
            rate = self._inputs.source.rate / self._inputs.numbers.step
            writer = mp4_writer(self._folder / VIDEO, rate)
            self._add_to_video, self._first_time = self._open_files.enter_context(writer), time
        if (scale := mp4_scale(*image.shape[:2])) < 1:
            size = int(image.shape[1] * scale), int(image.shape[0] * scale)
            image = np.asarray(Image.fromarray(image).resize(size))
        self._add_to_video(time - self._first_time, image)


def _output_stems(names: list[str]) -> list[str]:
    """Name each image's outputs: by its relative path, and with its number if that is ambiguous."""
    paths = [PurePosixPath(name) for name in names]
    stems = [path.name if path.is_absolute() or ".." in path.parts else str(path) for path in paths]
    # The drawing of a.png is a.png.jpg, and some file systems ignore case.
    if len({stem.casefold().removesuffix(".jpg") for stem in stems}) == len(stems):
        return stems
    return [f"{number:06d}-{path.name}" for number, path in enumerate(paths)]


def _plain(value: Any) -> Any:
    """Convert to what JSON can hold. Numbers that are not finite become None."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_results(path: Path, about: Mapping[str, Any], rows: Iterator[dict[str, Any]]) -> None:
    """Write the rows as CSV or JSON while they come, so that a long video needs no more memory."""
    if (first := next(rows, None)) is None:
        raise UserError("none of the frames could be decoded")
    if path.suffix == ".csv":
        write_table(path, _csv_rows(first, rows))
        return
    with atomic_write(path) as file:
        head = json.dumps({"format": _FORMAT, **about})
        file.write(f'{head[:-1]}, "results": [\n{json.dumps(first)}'.encode())
        for row in rows:
            file.write(f",\n{json.dumps(row)}".encode())
        file.write(b"\n]}\n")


def _csv_rows(first: dict[str, Any], rest: Iterable[dict[str, Any]]) -> Iterator[list[Any]]:
    yield [*first]
    for row in chain([first], rest):
        if row.keys() != first.keys():
            raise UserError(
                "the task's results differ in their keys, so they do not fit a CSV file"
            )
        yield [row[key] for key in first]
