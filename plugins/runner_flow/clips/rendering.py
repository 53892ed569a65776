"""Render a job's flow files as images and as a video, in one colour scale."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from runner import mp4_writer, threaded_map
from runner_flow.clips.output_dir import OutputDir, is_written
from runner_flow.formats import read_frame, write_image
from runner_flow.viz.colours import colour_flow
from runner_flow.viz.drawing import Captioner, common_scale, legend, robust_max

_MAX_THREADS = 4

#: One pair's entry in index.json.
Entry = dict[str, Any]


@dataclass(frozen=True)
class Renderer:
    """Renders the flow files of an output folder as colour-coded images and as a video."""

    folder: OutputDir
    size: tuple[int, int]
    rate: float
    #: With 0, everything runs in the calling thread.
    threads: int

    def colour_scale(self, names: list[str]) -> float:
        """Choose the motion in pixels that gets full colour, for all the pairs in `names`."""
        known = self.folder.scales.read()

        def scale_of(name: str) -> float:
            return known.get(name) or robust_max(self.folder.read_flow(name))

        return common_scale(threaded_map(scale_of, names, self._render_threads))

    def render(
        self, entries: Iterable[Entry], scale: float, save_images: bool, video: bool
    ) -> Iterator[Entry]:
        """Render each pair's flow as an image or a video frame, and yield its index.json entry.

        `scale` is the motion in pixels that gets full colour. Existing image files are reused, so
        they must have the same scale.
        """
        write_image(self.folder.location("legend"), legend(scale))
        images = threaded_map(
            partial(_render_pair, self.folder, scale, save_images), entries, self._render_threads
        )
        writer = mp4_writer(self.folder.location("video"), self.rate) if video else nullcontext()
        with closing(images), writer as add:
            encode = _Encoder(add, Captioner(self.size, scale), self.rate)
            yield from threaded_map(encode, images, self.threads)

    @property
    def _render_threads(self) -> int:
        return self.threads * min(torch.get_num_threads(), _MAX_THREADS)


def _render_pair(
    folder: OutputDir, scale: float, save_images: bool, entry: Entry
) -> tuple[Entry, np.ndarray]:
    """Return `entry` and its pair's H×W×3 colour-coded flow image, reusing a saved image if any."""
    path = folder.path("pictures", entry["name"])
    if save_images and is_written(path):
        return entry, read_frame(path).transpose(1, 2, 0).astype(np.uint8)
    image = colour_flow(folder.read_flow(entry["name"]), scale)
    if save_images:
        write_image(path, image)
    return entry, image


class _Encoder:
    """Appends each image, with a legend, to the video by calling `add`, unless `add` is None."""

    def __init__(
        self, add: Callable[[float, np.ndarray], None] | None, add_legend: Captioner, rate: float
    ) -> None:
        self._add, self._add_legend, self._rate = add, add_legend, rate
        self._count, self._first_time = 0, 0.0

    def __call__(self, rendered: tuple[Entry, np.ndarray]) -> Entry:
        entry, image = rendered
        time = self._count / self._rate if entry["time1"] is None else entry["time1"]
        if not self._count:
            self._first_time = time
        self._count += 1
        if self._add:
            self._add(time - self._first_time, self._add_legend(image))
        return entry
