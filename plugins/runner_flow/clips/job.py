"""One job of `runner flow`: each pair's flow, and the files that come of it."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from runner import UserError, notice, warn
from runner_flow.clips.estimates import as_duration
from runner_flow.clips.output_dir import Folder, is_written
from runner_flow.clips.rendering import Entry, Painter
from runner_flow.clips.sources import Frame, Source
from runner_flow.clips.temporal import carried_forward, is_scene_cut
from runner_flow.clips.threads import mapped, read_ahead
from runner_flow.formats import write_flow, write_image
from runner_flow.inference.estimator import FlowEstimator
from runner_flow.inference.occlusion import fails_round_trip
from runner_flow.ops import warp
from runner_flow.progress import Progress
from runner_flow.viz.colours import colour_flow

#: A first pair that is quicker than this is timed again, since much of that was warming up.
_SECONDS_WORTH_REPEATING = 2
#: Drawing, compressing and encoding a pair, in units of the time that colouring it takes.
_DRAWING_PER_COLOURING = 3
_MOST_PIXELS_OVERLAPPED = 4_000_000


@dataclass(frozen=True)
class Job:
    """`kinds` are what each pair gets: flow, and any of backward, occlusion and warped."""

    source: Source
    numbers: range
    estimator: FlowEstimator
    folder: Folder
    kinds: tuple[str, ...]
    warm_start: bool

    def lacking(self, kinds: Sequence[str]) -> list[str]:
        """The names of the pairs that lack a file of these kinds."""
        names = map(self.source.name, self.numbers[:-1])
        return [n for n in names if not all(is_written(self.folder.path(k, n)) for k in kinds)]

    @property
    def threads(self) -> int:
        """For each kind of work beside the model. Huge or tiled frames leave no memory for it."""
        size = self.source.size
        return int(math.prod(size) <= _MOST_PIXELS_OVERLAPPED and not self.estimator.tile_for(size))

    @property
    def painter(self) -> Painter:
        rate = self.source.rate / self.numbers.step
        return Painter(self.folder, self.source.size, rate, self.threads)

    def entries(self) -> Generator[Entry, None, None]:
        """Write what is missing, and give each pair's entry as soon as its files are there."""
        count = 0
        # A warm start is read from the last pair's file.
        writers = 0 if self.warm_start else self.threads
        with self.estimator.remembering_frames() if self.threads else nullcontext():
            for entry in mapped(lambda finish: finish(), self._estimated(), writers):
                count += 1
                yield entry
        if not count:
            raise UserError("fewer than two of the frames could be decoded")
        if count < len(self.numbers) - 1:
            warn(f"only {count + 1:,} of {len(self.numbers):,} frames could be decoded")

    def estimate(self) -> list[Entry]:
        return list(self.entries())

    def colour_scale(self, entries: list[Entry]) -> float:
        """The flow across a cut means nothing, so it has no say."""
        counted = [entry for entry in entries if not entry["scene_cut"]] or entries
        return self.painter.scale_of([entry["name"] for entry in counted])

    def draw(self, entries: list[Entry], scale: float, keep: bool, video: bool) -> None:
        with Progress("Pictures", len(entries)) as progress:
            for _ in self.painter.painted(entries, scale, keep, video):
                progress.advance()

    def _estimated(self) -> Iterator[Callable[[], Entry]]:
        """For each pair, once the model is through with it, what does the rest."""
        missing, is_timed, last = {*self.lacking(self.kinds)}, False, None
        pairs = (
            (first, second, is_scene_cut(first.pixels, second.pixels))
            for first, second in pairwise(self.source.frames(self.numbers))
        )
        with Progress("Flow", len(self.numbers) - 1, len(missing)) as progress:
            for first, second, is_cut in read_ahead(pairs, self.threads):
                flows = []
                if first.name in missing:
                    # From the file, so that a job that was killed starts from the very same.
                    before = last if self.warm_start and not is_cut else None
                    if is_timed or len(missing) == 1:
                        flows = self._flows(first, second, before)
                    else:
                        self._write_and_foretell(first, second, before, len(missing) - 1)
                    is_timed = True
                    progress.advance()
                last = None if is_cut else first.name
                yield partial(self._finished, first, second, is_cut, flows)

    def _flows(self, first: Frame, second: Frame, before: str | None) -> list[np.ndarray]:
        """Forward, and if it is needed backward."""
        start = None if before is None else carried_forward(self.folder.read_flow(before))
        flows = [self.estimator.between(first.pixels, second.pixels, start)]
        if {"backward", "occlusion"} & {*self.kinds}:
            flows.append(self.estimator.between(second.pixels, first.pixels))
        return flows

    def _finished(
        self, first: Frame, second: Frame, is_cut: bool, flows: list[np.ndarray]
    ) -> Entry:
        if flows:
            self._write_pair(first, second, flows)
        return _entry(first, second, is_cut)

    def _write_pair(self, first: Frame, second: Frame, flows: list[np.ndarray]) -> None:
        flow, backward = flows[0], flows[-1]
        if not np.isfinite(flow).all():
            warn("some of the flow is not finite, and is stored as unknown; look at the weights")
        forward, path = torch.from_numpy(flow)[None], self.folder.path
        if "backward" in self.kinds:
            write_flow(path("backward", first.name), backward)
        if "occlusion" in self.kinds:
            hidden = fails_round_trip(forward, torch.from_numpy(backward)[None])[0, 0]
            write_image(path("occlusion", first.name), 255 * hidden.byte().numpy())
        if "warped" in self.kinds:
            warped = warp(torch.from_numpy(second.pixels)[None].float(), forward)[0]
            write_image(path("warped", first.name), warped.round().byte().permute(1, 2, 0).numpy())
        self.folder.write_flow(first.name, flow)

    def _write_and_foretell(
        self, first: Frame, second: Frame, before: str | None, left: int
    ) -> None:
        for _ in range(2):
            started = time.perf_counter()
            self._write_pair(first, second, self._flows(first, second, before))
            if time.perf_counter() - started >= _SECONDS_WORTH_REPEATING or left <= 20:
                break
        written = time.perf_counter()
        colour_flow(self.folder.read_flow(first.name))
        drawing = _DRAWING_PER_COLOURING * (time.perf_counter() - written) * len(self.numbers)
        notice(
            f"Time: about {as_duration((written - started) * left + drawing)} for the rest, going "
            "by the first pair. If it is stopped, the same command goes on"
        )


def _entry(first: Frame, second: Frame, is_cut: bool) -> Entry:
    times = [None if frame.time is None else round(frame.time, 6) for frame in (first, second)]
    return {
        **{"name": first.name, "frame1": first.label, "frame2": second.label},
        **{"time1": times[0], "time2": times[1], "scene_cut": is_cut},
    }
