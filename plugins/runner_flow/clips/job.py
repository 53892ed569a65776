"""One job of `runner flow`: estimate the flow of each pair, and write its files."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice, repeat

import numpy as np
import torch

from runner import ProgressBar, UserError, read_ahead, threaded_map, warn
from runner_flow.clips.clip_inference import ClipInference
from runner_flow.clips.estimates import TimeEstimate
from runner_flow.clips.options import Options
from runner_flow.clips.output_dir import OutputDir
from runner_flow.clips.pairs import ClipPair, Pairing
from runner_flow.clips.parallelism import Parallelism, choose_parallelism
from runner_flow.clips.rendering import Entry, Renderer
from runner_flow.clips.sources import Source
from runner_flow.clips.warm_start import forward_project
from runner_flow.formats import exr, write_image
from runner_flow.formats.npy import write_array
from runner_flow.inference.estimator import FlowEstimator
from runner_flow.inference.occlusion import forward_backward_occlusion
from runner_flow.ops import warp
from runner_flow.viz.drawing import robust_max
from runner_flow.viz.errors import colour_epe

#: With an --fps outside the first two, as of a time-lapse, the video plays at the third.
_MIN_REAL_RATE, _MAX_REAL_RATE, _PLAYBACK_RATE = 0.01, 1000, 24.0


@dataclass(frozen=True)
class _PairTask:
    """A pair on its way from the decoder, through the model, to its files.

    Args:
        is_missing: Whether any of its files is still to be written.
        previous: The name of the pair before, if that one is in the same scene.
        results: What `ClipInference` has returned for it.
    """

    name: str
    pair: ClipPair
    is_missing: bool
    previous: str | None
    results: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """One clip's work: estimates and writes the flow of each unfinished frame pair."""

    source: Source
    pairing: Pairing
    estimator: FlowEstimator
    folder: OutputDir
    options: Options
    #: Whether to time the first pairs, and say how long the rest will take.
    announces_eta: bool = True

    @property
    def kinds(self) -> tuple[str, ...]:
        return self.options.kinds

    @cached_property
    def names(self) -> list[str]:
        """The stem of each pair's files."""
        if self.options.format == "jpg":  # Loaders of denseflow's files count on these numbers.
            return [f"{position:05d}" for position in self.positions]
        return [self.source.name(self.pairing.naming_frame(pair)) for pair in self.pairing.pairs]

    @property
    def positions(self) -> range:
        return range(len(self.pairing.pairs))

    def unfinished_pairs(self, kinds: Sequence[str]) -> list[str]:
        """Return the names of the frame pairs that still lack an output file of any of `kinds`."""
        return [name for name in self.names if not all(self.folder.has(k, name) for k in kinds)]

    @cached_property
    def parallelism(self) -> Parallelism:
        return choose_parallelism(self.estimator, self.source.size, len(self.names), self.options)

    @property
    def renderer(self) -> Renderer:
        frames_per_pair = self.pairing.numbers.step * (2 if self.pairing.mode == "disjoint" else 1)
        rate = self.source.rate / frames_per_pair
        timed_by: str | None = "time2" if self.pairing.mode == "reference" else "time1"
        if self.options.fps and not _MIN_REAL_RATE <= self.options.fps <= _MAX_REAL_RATE:
            rate, timed_by = _PLAYBACK_RATE, None
        size, aspect = self.source.size, self.source.pixel_aspect
        return Renderer(self.folder, size, aspect, rate, timed_by, self.parallelism.readers)

    def entries(self, positions: range) -> Generator[Entry, None, None]:
        """Write the missing files of the pairs at `positions`, and yield their index entries."""
        parallelism = self.parallelism
        # No two batches have the same first or second frames, so a cache would never be hit.
        caches = parallelism.readers and parallelism.batch_size == 1
        with (
            self.estimator.remembering_frames() if caches else nullcontext(),
            parallelism.dividing_cores(),
            closing(self._run_model(positions)) as tasks,
        ):
            yield from threaded_map(self._finish_pair, tasks, parallelism.writers)

    def check_count(self, num_pairs: int) -> None:
        """Warn if a damaged video has given fewer pairs than planned, or raise if it gave none."""
        planned, frames = len(self.positions), len(self.pairing.numbers)
        if num_pairs <= (1 if self.pairing.includes_last else 0):
            raise UserError("fewer than two of the frames could be decoded")
        if num_pairs < planned:
            lost = (planned - num_pairs) * (2 if self.pairing.mode == "disjoint" else 1)
            warn(f"only {frames - lost:,} of {frames:,} frames could be decoded")

    def colour_scale(self, entries: list[Entry]) -> float:
        """Choose the motion in pixels that gets full colour in the clip, ignoring scene cuts."""
        counted = [entry for entry in entries if not entry["scene_cut"]] or entries
        return self.renderer.colour_scale([entry["name"] for entry in counted])

    def render(
        self, entries: Iterable[Entry], positions: range, scale: float, images: bool, video: bool
    ) -> Iterator[Entry]:
        """Draw the pairs at `positions` as images, as a video or as both, and yield each entry."""
        frames: Iterable[np.ndarray | None] = repeat(None)
        if self.options.style == "arrows":
            pairs = self.pairing.read(self.source, positions, 0, with_following=False)
            frames = (pair.first.pixels for pair in pairs)
        return self.renderer.render(zip(entries, frames, strict=False), scale, images, video)

    def draw(
        self, entries: list[Entry], positions: range, scale: float, images: bool, video: bool
    ) -> None:
        """Run `render` with a progress bar."""
        with ProgressBar("Images", len(entries), unit="pair") as progress:
            for _ in self.render(entries, positions, scale, images, video):
                progress.advance()

    def _run_model(self, positions: range) -> Generator[_PairTask, None, None]:
        """Yield the pairs at `positions` in order, and run the model on the missing ones."""
        names, workers = self.names[positions.start : positions.stop], self.parallelism.workers
        missing = {*self.unfinished_pairs(self.kinds)}.intersection(names)
        needed = (*self.kinds, "past") if self.options.has_both_directions else self.kinds
        run_batch = partial(self._run_batch, ClipInference(self.estimator, needed))
        batches = read_ahead(self._read_batches(positions, missing), self.parallelism.readers)
        at_once = workers * self.parallelism.batch_size
        estimate = TimeEstimate(len(missing), at_once, len(self.positions))
        with (
            ProgressBar("Flow", len(names), len(names) - len(missing), "pair") as progress,
            closing(threaded_map(run_batch, batches, workers if workers > 1 else 0)) as finished,
        ):
            for batch in finished:
                for task in batch:
                    if task.is_missing:
                        progress.advance()
                    if self.announces_eta:
                        estimate.add(task.results.get("flow"))
                    yield task

    def _read_batches(self, positions: range, missing: set[str]) -> Iterator[list[_PairTask]]:
        """Decode the pairs. Finished ones stay in their batches, so a resumed job has the same."""
        earlier, batch_size = self.estimator.earlier_frames, self.parallelism.batch_size
        # Under a warm start, the next pair cannot run before this one's flow is written.
        with_following = earlier > 0 and not self.options.warm_start
        pairs = self.pairing.read(self.source, positions, earlier, with_following)
        batch, previous = [], None
        for pair, name in zip(pairs, islice(self.names, positions.start, None), strict=False):
            batch.append(_PairTask(name, pair, name in missing, None if pair.is_cut else previous))
            previous = None if pair.is_cut else name
            if len(batch) == batch_size:
                yield batch
                batch = []
        if batch:
            yield batch

    def _run_batch(self, inference: ClipInference, batch: list[_PairTask]) -> list[_PairTask]:
        """Add the model's results to a batch's missing pairs."""
        if not any(task.is_missing for task in batch):
            return batch
        if len(batch) > 1:
            results = inference.batch([task.pair for task in batch])
        else:
            previous = batch[0].previous if self.options.warm_start else None
            results = [inference(batch[0].pair, self._initial_flow(previous) if previous else None)]
        return [
            replace(task, results=own) if task.is_missing else task
            for task, own in zip(batch, results, strict=True)
        ]

    def _initial_flow(self, previous: str) -> np.ndarray:
        """Predict a pair's flow from the previous pair's file, which a resumed job has too."""
        flow = self.folder.read_flow(previous)
        return forward_project(flow) if self.pairing.mode == "consecutive" else np.nan_to_num(flow)

    def _finish_pair(self, task: _PairTask) -> Entry:
        if task.is_missing:
            self._write_pair(task.name, task.pair, task.results)
        return _entry(task.name, task.pair)

    def _write_pair(self, name: str, pair: ClipPair, results: dict[str, np.ndarray]) -> None:
        flow = results["flow"]
        if not np.isfinite(flow).all():
            warn("some of the flow is not finite, and is stored as unknown; check the weights")
        forward, path = torch.from_numpy(flow)[None], self.folder.path
        if "backward" in self.kinds:
            self.folder.write_as("backward", name, results["backward"])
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
            scale = robust_max(flow, results["own_error"])
            self.folder.scales.add({name: round(scale, 2)})
        if "past" in results:
            layers = {"forward": flow, "backward": results["past"]}
            exr.write_vectors(path("flow", name), layers, self.source.pixel_aspect)
        else:
            self.folder.write_flow(name, flow)


def _entry(name: str, pair: ClipPair) -> Entry:
    first, second = pair.first, pair.second
    times = [first.time, second.time]
    if first.time is not None and second.time is not None:
        # A high-speed camera's frames are too close together for rounding to microseconds.
        digits = 12 if 0 < abs(second.time - first.time) < 0.005 else 6
        times = [round(first.time, digits), round(second.time, digits)]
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
