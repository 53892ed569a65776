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
from runner_flow.viz.arrows import draw_arrows
from runner_flow.viz.colours import colour_flow
from runner_flow.viz.drawing import Captioner, common_scale, robust_max

_MAX_THREADS = 4

#: One pair's entry in index.json.
Entry = dict[str, Any]


@dataclass(frozen=True)
class Renderer:
    """Renders the flow files of an output folder as colour-coded images and as a video."""

    folder: OutputDir
    size: tuple[int, int]
    pixel_aspect: float
    rate: float
    #: The key of the time at which the video shows a pair. With None, it plays at `rate`.
    timed_by: str | None
    #: With 0, everything runs in the calling thread.
    threads: int

    def colour_scale(self, names: list[str]) -> float:
        """Choose the motion in pixels that gets full colour, for all the pairs in `names`."""
        known = self.folder.scales.read()

        def scale_of(name: str) -> float:
            return known.get(name) or robust_max(self.folder.read_flow(name))

        return common_scale(threaded_map(scale_of, names, self._render_threads))

    def render(
        self,
        pairs: Iterable[tuple[Entry, np.ndarray | None]],
        scale: float,
        save_images: bool,
        video: bool,
    ) -> Iterator[Entry]:
        """Render each pair's flow as an image or a video frame, and yield its index.json entry.

        An entry comes with a frame to draw arrows on, or with None for colours. `scale` is the
        motion in pixels that gets full colour. Existing image files are reused, so they must have
        the same scale.
        """
        images = threaded_map(
            partial(_render_pair, self.folder, scale, save_images), pairs, self._render_threads
        )
        path = self.folder.location("video")
        writer = mp4_writer(path, self.rate, self.pixel_aspect) if video else nullcontext()
        with closing(images), writer as add:
            encode = _Encoder(add, Captioner(self.size, scale), self.rate, self.timed_by)
            yield from threaded_map(encode, images, self.threads)

    @property
    def _render_threads(self) -> int:
        return self.threads * min(torch.get_num_threads(), _MAX_THREADS)


def _render_pair(
    folder: OutputDir, scale: float, save_images: bool, pair: tuple[Entry, np.ndarray | None]
) -> tuple[Entry, np.ndarray]:
    """Return a pair's entry and the H×W×3 image of its flow, reusing a saved image if any."""
    entry, frame = pair
    path = folder.path("pictures", entry["name"])
    if save_images and is_written(path):
        return entry, read_frame(path).transpose(1, 2, 0).astype(np.uint8)
    flow = folder.read_flow(entry["name"])
    image = colour_flow(flow, scale) if frame is None else draw_arrows(frame, flow, scale)
    if save_images:
        write_image(path, image)
    return entry, image


class _Encoder:
    """Appends each image, with a legend, to the video by calling `add`, unless `add` is None."""

    def __init__(
        self,
        add: Callable[[float, np.ndarray], None] | None,
        add_legend: Captioner,
        rate: float,
        timed_by: str | None,
    ) -> None:
        self._add, self._add_legend, self._rate = add, add_legend, rate
        self._count, self._first_time, self._timed_by = 0, 0.0, timed_by

    def __call__(self, rendered: tuple[Entry, np.ndarray]) -> Entry:
        entry, image = rendered
        time = entry[self._timed_by] if self._timed_by else None
        if time is None:
            time = self._count / self._rate
        if not self._count:
            self._first_time = time
        self._count += 1
        if self._add:
            self._add(time - self._first_time, self._add_legend(image))
        return entry
