"""One job of `runner flow`: first each pair's flow, then pictures in the scale that they share."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from runner import UserError, notice, warn
from runner_flow.clips.continuity import carried_forward, is_scene_cut
from runner_flow.clips.costs import as_duration
from runner_flow.clips.folder import Folder, is_written
from runner_flow.clips.sources import Frame, Source
from runner_flow.colours import colour_flow
from runner_flow.drawing import Captioner, common_scale, legend, reach
from runner_flow.estimator import FlowEstimator
from runner_flow.formats import read_frame, write_flow, write_picture
from runner_flow.formats.mp4 import write_mp4
from runner_flow.occlusion import fails_round_trip
from runner_flow.ops import warp
from runner_flow.progress import Progress

#: A first pair that is quicker than this is timed again, since much of that was warming up.
_SECONDS_WORTH_REPEATING = 2
#: Drawing, compressing and encoding a pair, in units of the time that colouring it takes.
_DRAWING_PER_COLOURING = 2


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

    def estimate(self) -> list[dict[str, Any]]:
        """Write what is missing, and return the index's entry for every pair."""
        entries: list[dict[str, Any]] = []
        missing, is_timed = {*self.lacking(self.kinds)}, False
        with Progress("Flow", len(self.numbers) - 1, len(missing)) as progress:
            for first, second in pairwise(self.source.frames(self.numbers)):
                is_cut = is_scene_cut(first.pixels, second.pixels)
                if first.name in missing:
                    is_warm = self.warm_start and entries and not entries[-1]["scene_cut"]
                    # From the file, so that a job that was killed starts from the very same.
                    before = entries[-1]["name"] if is_warm and not is_cut else None
                    started = time.perf_counter()
                    self._write_pair(first, second, before)
                    if not is_timed and len(missing) > 1:
                        self._foretell(first, second, before, started, len(missing) - 1)
                    is_timed = True
                    progress.advance()
                entries.append(_entry(first, second, is_cut))
        if not entries:
            raise UserError("fewer than two of the frames could be decoded")
        if len(entries) < len(self.numbers) - 1:
            warn(f"only {len(entries) + 1:,} of {len(self.numbers):,} frames could be decoded")
        return entries

    def colour_scale(self, entries: list[dict[str, Any]]) -> float:
        """The flow across a cut means nothing, so it has no say."""
        counted = [entry for entry in entries if not entry["scene_cut"]] or entries
        return common_scale(reach(self.folder.read_flow(entry["name"])) for entry in counted)

    def draw(self, entries: list[dict[str, Any]], scale: float, keep: bool, video: bool) -> None:
        """Pictures that are there already must be of this scale."""
        write_picture(self.folder.place("legend"), legend(scale))
        captioned, rate = Captioner(self.source.size, scale), self.source.rate / self.numbers.step
        first_time = entries[0]["time1"] or 0
        frames = (
            (number / rate if entry["time1"] is None else entry["time1"] - first_time, picture)
            for number, (entry, picture) in enumerate(self._pictures(entries, scale, keep))
        )
        if video:
            write_mp4(
                self.folder.place("video"), ((at, captioned(each)) for at, each in frames), rate
            )
        for _ in frames:
            pass

    def _pictures(
        self, entries: list[dict[str, Any]], scale: float, keep: bool
    ) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        with Progress("Pictures", len(entries)) as progress:
            for entry in entries:
                path = self.folder.path("pictures", entry["name"])
                if keep and is_written(path):
                    picture = read_frame(path).transpose(1, 2, 0).astype(np.uint8)
                else:
                    picture = colour_flow(self.folder.read_flow(entry["name"]), scale)
                    if keep:
                        write_picture(path, picture)
                yield entry, picture
                progress.advance()

    def _write_pair(self, first: Frame, second: Frame, before: str | None) -> None:
        start = None if before is None else carried_forward(self.folder.read_flow(before))
        flow = self.estimator.between(first.pixels, second.pixels, start)
        if not np.isfinite(flow).all():
            warn("some of the flow is not finite, and is stored as unknown; look at the weights")
        forward, path = torch.from_numpy(flow)[None], self.folder.path
        if {"backward", "occlusion"} & {*self.kinds}:
            backward = self.estimator.between(second.pixels, first.pixels)
        if "backward" in self.kinds:
            write_flow(path("backward", first.name), backward)
        if "occlusion" in self.kinds:
            hidden = fails_round_trip(forward, torch.from_numpy(backward)[None])[0, 0]
            write_picture(path("occlusion", first.name), 255 * hidden.byte().numpy())
        if "warped" in self.kinds:
            warped = warp(torch.from_numpy(second.pixels)[None].float(), forward)[0]
            write_picture(
                path("warped", first.name), warped.round().byte().permute(1, 2, 0).numpy()
            )
        self.folder.write_flow(first.name, flow)

    def _foretell(
        self, first: Frame, second: Frame, before: str | None, started: float, left: int
    ) -> None:
        if time.perf_counter() - started < _SECONDS_WORTH_REPEATING and left > 20:
            started = time.perf_counter()
            self._write_pair(first, second, before)
        written = time.perf_counter()
        colour_flow(self.folder.read_flow(first.name))
        drawing = _DRAWING_PER_COLOURING * (time.perf_counter() - written) * len(self.numbers)
        notice(
            f"Time: about {as_duration((written - started) * left + drawing)} for the rest, going "
            "by the first pair. If it is stopped, the same command goes on"
        )


def _entry(first: Frame, second: Frame, is_cut: bool) -> dict[str, Any]:
    times = [None if frame.time is None else round(frame.time, 6) for frame in (first, second)]
    return {
        **{"name": first.name, "frame1": first.label, "frame2": second.label},
        **{"time1": times[0], "time2": times[1], "scene_cut": is_cut},
    }
