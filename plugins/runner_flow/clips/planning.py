"""Turn a clip and the flags of `runner flow` into a `Job` and its index."""

from collections.abc import Sequence
from pathlib import Path

from runner import UserError, select_frames, warn
from runner_flow.clips.index import Index, build_index
from runner_flow.clips.job import Job
from runner_flow.clips.options import Options
from runner_flow.clips.output_dir import OutputDir
from runner_flow.clips.pairs import Pairing
from runner_flow.clips.resume import choose_intensity_range
from runner_flow.clips.sequence_check import warn_if_uneven
from runner_flow.clips.sources import Source, override_reader
from runner_flow.inference.estimator import FlowEstimator


def choose_pairs(clip: Source, options: Options) -> Pairing:
    """Apply the flags that select and pair frames. Raise UserError if they leave nothing to do."""
    reference = options.start if options.reference is None else options.reference
    needed = 2 if reference == options.start else 1
    numbers = select_frames(clip.length, options.start, options.stop, options.stride, needed)
    if reference >= clip.length:
        raise UserError(f"--reference {reference}: the frames are 0 to {clip.length - 1}")
    if options.pairs == "disjoint" and len(numbers) % 2:
        warn(f"the last of {len(numbers):,} frames has no partner; check that none is missing")
    if options.pairs != "disjoint":
        warn_if_uneven(clip.paths)
    pairing = Pairing(numbers, options.pairs, reference, options.has_both_directions)
    options.outputs(len(pairing.pairs))  # It raises if there are none.
    return pairing


def plan_job(
    inputs: Sequence[Path],
    clip: Source,
    pairing: Pairing,
    estimator: FlowEstimator,
    root: Path,
    options: Options,
    rank: int = 0,
) -> tuple[Job, Index]:
    """Build a clip's job and its index. Nothing is written yet."""
    clip.reader = override_reader(estimator.reader, options.intensity_range, options.channel)
    folder = OutputDir(root, options.format, clip.size, options.bound, rank)
    job = Job(clip, pairing, estimator, folder, options)
    index = build_index(job, inputs)
    choose_intensity_range(job, index)
    return job, index
