"""One job of `runner flow`: estimate the flow of each pair, and write its files."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from runner import ProgressBar, UserError, notice, read_ahead, threaded_map, warn
from runner_flow.clips.estimates import format_duration
from runner_flow.clips.output_dir import OutputDir, is_written
from runner_flow.clips.pairs import ClipInference, ClipPair, clip_pairs, with_following
from runner_flow.clips.rendering import Entry, Renderer
from runner_flow.clips.sources import Source
from runner_flow.clips.warm_start import forward_project
from runner_flow.formats import write_flow, write_image
from runner_flow.formats.npy import write_array
from runner_flow.inference.estimator import FlowEstimator
from runner_flow.inference.occlusion import forward_backward_occlusion
from runner_flow.ops import warp
from runner_flow.viz.colours import colour_flow
from runner_flow.viz.drawing import confident_part, robust_max
from runner_flow.viz.errors import colour_epe

#: If the first pair takes fewer seconds than this, it is timed again, since warm-up dominates.
_RETIME_BELOW_SECONDS = 2
#: The time to colour, compress and encode a pair, as a multiple of the time to colour it.
_RENDER_TIME_FACTOR = 3
#: Larger frames are processed without background threads.
_MAX_THREADED_PIXELS = 4_000_000


@dataclass(frozen=True)
class Job:
    """One run of `runner flow`: estimates and writes the flow of each unfinished frame pair.

    `numbers` are the indices of the frames to use. `kinds` lists what is written for each pair:
    flow, and any of backward, occlusion, warped, confidence and confidence_images.
    """

    source: Source
    numbers: range
    estimator: FlowEstimator
    folder: OutputDir
    kinds: tuple[str, ...]
    warm_start: bool

    def unfinished_pairs(self, kinds: Sequence[str]) -> list[str]:
        """Return the names of the frame pairs that still lack an output file of any of `kinds`."""
        names = map(self.source.name, self.numbers[:-1])
        return [n for n in names if not all(is_written(self.folder.path(k, n)) for k in kinds)]

    @property
    def threads(self) -> int:
        """The number of background threads per stage (reading, writing, encoding): 1 or 0."""
        size = self.source.size
        if math.prod(size) > _MAX_THREADED_PIXELS or self.estimator.tile_for(size):
            return 0  # there is no memory for extra frames
        return 1

    @property
    def renderer(self) -> Renderer:
        rate = self.source.rate / self.numbers.step
        return Renderer(self.folder, self.source.size, rate, self.threads)

    def entries(self) -> Generator[Entry, None, None]:
        """Write the missing output files, and yield each finished pair's index.json entry."""
        count = 0
        # A warm start reads the previous pair's file, so writing cannot run in the background.
        writers = 0 if self.warm_start else self.threads
        with self.estimator.remembering_frames() if self.threads else nullcontext():
            for entry in threaded_map(lambda finish: finish(), self._run_model(), writers):
                count += 1
                yield entry
        if not count:
            raise UserError("fewer than two of the frames could be decoded")
        if count < len(self.numbers) - 1:
            warn(f"only {count + 1:,} of {len(self.numbers):,} frames could be decoded")

    def estimate(self) -> list[Entry]:
        """Write all missing output files, and return the index.json entries of all pairs."""
        return list(self.entries())

    def colour_scale(self, entries: list[Entry]) -> float:
        """Choose the motion in pixels that gets full colour in the clip, ignoring scene cuts."""
        counted = [entry for entry in entries if not entry["scene_cut"]] or entries
        return self.renderer.colour_scale([entry["name"] for entry in counted])

    def draw(self, entries: list[Entry], scale: float, save_images: bool, video: bool) -> None:
        """Render the flow of all pairs as colour-coded images, as a video, or as both."""
        with ProgressBar("Images", len(entries), unit="pair") as progress:
            for _ in self.renderer.render(entries, scale, save_images, video):
                progress.advance()

    def _run_model(self) -> Iterator[Callable[[], Entry]]:
        """Run the model on each pair, and yield a function that writes the pair's files."""
        missing = set(self.unfinished_pairs(self.kinds))
        is_timed, previous = False, None
        inference = ClipInference(self.estimator, self.kinds)
        pairs = clip_pairs(self.source.frames(self.numbers), self.estimator.earlier_frames)
        # Under a warm start, the next pair cannot run before this one's flow is written.
        if self.estimator.earlier_frames and not self.warm_start:
            pairs = with_following(pairs)
        total = len(self.numbers) - 1
        with ProgressBar("Flow", total, total - len(missing), "pair") as progress:
            for pair in read_ahead(pairs, self.threads):
                results = {}
                name = self.source.name(pair.first.number)
                if name in missing:
                    start = None
                    if self.warm_start and previous and not pair.is_cut:
                        # It is read from disk, so a resumed job gets the same values.
                        start = forward_project(self.folder.read_flow(previous))
                    if is_timed or len(missing) == 1:
                        results = inference(pair, start)
                    else:
                        self._write_and_announce_eta(inference, pair, start, len(missing) - 1)
                    is_timed = True
                    progress.advance()
                previous = None if pair.is_cut else name
                yield partial(self._finish_pair, pair, results)

    def _finish_pair(self, pair: ClipPair, results: dict[str, np.ndarray]) -> Entry:
        if results:
            self._write_pair(pair, results)
        return _entry(self.source.name(pair.first.number), pair)

    def _write_pair(self, pair: ClipPair, results: dict[str, np.ndarray]) -> None:
        flow, name = results["flow"], self.source.name(pair.first.number)
        if not np.isfinite(flow).all():
            warn("some of the flow is not finite, and is stored as unknown; check the weights")
        forward, path = torch.from_numpy(flow)[None], self.folder.path
        if "backward" in self.kinds:
            write_flow(path("backward", name), results["backward"])
        if "occlusion" in self.kinds:
            backward = torch.from_numpy(results["backward"])[None]
            occluded = forward_backward_occlusion(forward, backward)[0, 0]
            write_image(path("occlusion", name), 255 * occluded.byte().numpy())
        if "warped" in self.kinds:
            warped = warp(torch.from_numpy(pair.second.pixels)[None].float(), forward)[0]
            write_image(path("warped", name), warped.round().byte().permute(1, 2, 0).numpy())
        if "confidence" in self.kinds:
            write_array(path("confidence", name), results["confidence"])
        if "confidence_images" in self.kinds:
            write_image(path("confidence_images", name), colour_epe(results["confidence"]))
        if "own_error" in results:
            scale = robust_max(confident_part(flow, results["own_error"]))
            self.folder.scales.add({name: round(scale, 2)})
        self.folder.write_flow(name, flow)

    def _write_and_announce_eta(
        self, inference: ClipInference, pair: ClipPair, start: np.ndarray | None, remaining: int
    ) -> None:
        """Process the first pair, and announce how long the remaining pairs will take."""
        for _ in range(2):
            started = time.perf_counter()
            self._write_pair(pair, inference(pair, start))
            if time.perf_counter() - started >= _RETIME_BELOW_SECONDS or remaining <= 20:
                break
        written = time.perf_counter()
        colour_flow(self.folder.read_flow(self.source.name(pair.first.number)))
        rendering = _RENDER_TIME_FACTOR * (time.perf_counter() - written) * len(self.numbers)
        per_pair = (written - started) / (2 if inference.is_ahead else 1)
        duration = format_duration(per_pair * remaining + rendering)
        notice(
            f"Time: about {duration} for the rest, judging by the first pair. "
            "If it is stopped, the same command resumes it"
        )


def _entry(name: str, pair: ClipPair) -> Entry:
    first, second = pair.first, pair.second
    times = [None if frame.time is None else round(frame.time, 6) for frame in (first, second)]
    labels = [str(f.path.absolute()) if f.path else f.number for f in (first, second)]
    return {
        "name": name,
        "frame1": labels[0],
        "frame2": labels[1],
        "time1": times[0],
        "time2": times[1],
        "scene_cut": pair.is_cut,
        "duplicate": pair.is_duplicate,
    }
