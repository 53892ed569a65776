"""A job's pictures and their video, in the scale that all pairs share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from runner_flow.clips.output_dir import Folder, is_written
from runner_flow.clips.threads import mapped
from runner_flow.formats import read_frame, write_image
from runner_flow.formats.mp4 import mp4_writer
from runner_flow.viz.colours import colour_flow
from runner_flow.viz.drawing import Captioner, common_scale, legend, reach

_MOST_PAINTERS = 4

#: What the index says of a pair.
Entry = dict[str, Any]


@dataclass(frozen=True)
class Painter:
    folder: Folder
    size: tuple[int, int]
    rate: float
    #: 0 does all in the calling thread.
    threads: int

    def scale_of(self, names: list[str]) -> float:
        reaches = mapped(lambda name: reach(self.folder.read_flow(name)), names, self._painters)
        return common_scale(reaches)

    def painted(
        self, entries: Iterable[Entry], scale: float, keep: bool, video: bool
    ) -> Iterator[Entry]:
        """Each entry, once it is drawn. Pictures that are there already must be of this scale."""
        write_image(self.folder.place("legend"), legend(scale))
        pictures = mapped(partial(_picture, self.folder, scale, keep), entries, self._painters)
        writer = mp4_writer(self.folder.place("video"), self.rate) if video else nullcontext()
        with closing(pictures), writer as add:
            encode = _Encoder(add, Captioner(self.size, scale), self.rate)
            yield from mapped(encode, pictures, self.threads)

    @property
    def _painters(self) -> int:
        return self.threads * min(torch.get_num_threads(), _MOST_PAINTERS)


def _picture(folder: Folder, scale: float, keep: bool, entry: Entry) -> tuple[Entry, np.ndarray]:
    path = folder.path("pictures", entry["name"])
    if keep and is_written(path):
        return entry, read_frame(path).transpose(1, 2, 0).astype(np.uint8)
    picture = colour_flow(folder.read_flow(entry["name"]), scale)
    if keep:
        write_image(path, picture)
    return entry, picture


class _Encoder:
    """Takes the pictures in order. Without `add` there is no video."""

    def __init__(
        self, add: Callable[[float, np.ndarray], None] | None, captioned: Captioner, rate: float
    ) -> None:
        self._add, self._captioned, self._rate = add, captioned, rate
        self._count, self._first_time = 0, 0.0

    def __call__(self, drawn: tuple[Entry, np.ndarray]) -> Entry:
        entry, picture = drawn
        time = self._count / self._rate if entry["time1"] is None else entry["time1"]
        self._first_time = self._first_time if self._count else time
        self._count += 1
        if self._add:
            self._add(time - self._first_time, self._captioned(picture))
        return entry
