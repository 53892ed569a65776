"""The `runner track` command."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch

from runner import (
    Frame,
    IntensityRange,
    ProgressBar,
    Url,
    UserError,
    at_least,
    between,
    import_extra,
    locked_output,
    notice,
    pluralize,
    read_ahead,
    select_frames,
    show_result,
    warn,
    writing_to,
)
from runner_flow.clips.sources import (
    FrameRate,
    Source,
    default_output,
    fit_reader,
    open_source,
    override_reader,
)
from runner_flow.datasets.video import Start, Stop, Stride
from runner_flow.inference.estimator import FlowEstimator
from runner_flow.tracking import outputs
from runner_flow.tracking.chains import PointTracker, ReferenceMapper
from runner_flow.tracking.links import DEFAULT_GAPS, linked_frames
from runner_flow.tracking.points import Points, grid_points, read_points

_MAX_ROWS = 100_000_000
#: To go backward through a clip, this many frames are decoded at a time.
_CHUNK = 16


def track(
    source: Path,
    *frames: Path,
    points: Path | None = None,
    grid: Annotated[int, at_least(1)] | None = None,
    stmap: bool = False,
    reference: Start | None = None,
    output: Path | None = None,
    model: str | None = None,
    weights: Path | Url | None = None,
    gaps: tuple[Annotated[int, between(1, 64)], ...] = DEFAULT_GAPS,
    start: Start = 0,
    stop: Stop | None = None,
    stride: Stride = 1,
    fps: FrameRate | None = None,
    intensity_range: IntensityRange | None = None,
    channel: Annotated[int, at_least(0)] | None = None,
    no_video: bool = False,
    overwrite: bool = False,
    **flags: Any,
) -> None:
    """Follow points through a clip, or map each of its frames to one reference frame.

    Args:
        source: A video, a stack, a folder of frames, or the first image.
        frames: The images that follow the first.
        points: A CSV file with the columns x and y, and optionally name. They are in pixels of the
            reference frame, from the centre of its top left pixel.
        grid: Track a point every this many pixels instead.
        stmap: Write an STMap for each frame, which warps the reference frame onto it.
        reference: The frame that the points are in. By default it is the first that is used.
        output: The output folder. By default work/<the source's name>-tracks.
        model: The flow model, as for `runner flow`. Its flags and the hardware's work too.
        weights: A checkpoint, or a run's folder.
        gaps: Match each frame with those this many frames before it, and with the reference frame.
            Each takes two passes of the model. A point that is hidden for fewer frames than the
            longest gap can be found again.
        start: The first frame, counted from 0.
        stop: The frame to stop before.
        stride: Use every n-th frame.
        fps: The frame rate of images or a stack, for the table and the video.
        intensity_range: The stored values that become black and white, or auto to measure them.
        channel: Use only this channel, counted from 0.
        no_video: Do not write an MP4.
        overwrite: Replace the tracks and STMaps that are in --output.
    """
    if points and grid:
        raise UserError("--points and --grid exclude each other")
    if not (points or grid or stmap):
        raise UserError("say what to track: --points FILE, --grid STEP or --stmap")
    if stmap:
        import_extra("OpenEXR", "exr")
    inputs, root = (source, *frames), output or default_output(source, "tracks")
    clip = open_source(inputs, fps)
    numbers = select_frames(clip.length, start, stop, stride, needed=2)
    reference = start if reference is None else reference
    if reference not in numbers:
        used = f"{numbers[0]} to {numbers[-1]}" + (f" in steps of {stride}" if stride > 1 else "")
        raise UserError(f"--reference {reference}: the frames that are used are {used}")
    chosen = read_points(points, clip.size) if points else None
    if grid:
        chosen = grid_points(clip.size, grid)
    if chosen and len(chosen.names) * len(numbers) > _MAX_ROWS:
        raise UserError(f"the table would be over the limit of {_MAX_ROWS:,} rows; track fewer")
    earlier = _earlier_files(root, [*inputs, points] if points else inputs, overwrite)

    flags |= {flag: value for flag, value in (("model", model), ("weights", weights)) if value}
    estimator = FlowEstimator(quiet=False, **flags)
    clip.reader = override_reader(estimator.reader, intensity_range, channel)
    fit_reader(clip)
    with locked_output(root):
        for path in earlier:
            with writing_to(path):
                path.unlink()
        stmaps = root / outputs.STMAPS if stmap else None
        tracked = _track(clip, numbers, reference, estimator, {1, *gaps}, chosen, stmaps)
        if chosen:
            outputs.write_tracks(root / outputs.TABLE, chosen.names, tracked)
            visible = tracked[max(tracked)].visible
            notice(
                f"{visible.sum():,} of {pluralize(len(visible), 'point')} are visible at the end"
            )
        if chosen and not no_video:
            outputs.write_video(root / outputs.VIDEO, clip, numbers, tracked)
    show_result(f"Results are in {root}")


def _earlier_files(root: Path, inputs: Sequence[Path], overwrite: bool) -> list[Path]:
    """List the results that are in the output folder, or raise UserError if they must stay."""
    stmaps = root / outputs.STMAPS
    results = [root / outputs.TABLE, root / outputs.VIDEO, stmaps]
    for path in inputs:
        if any(path.resolve().is_relative_to(result.resolve()) for result in results):
            raise UserError(f"--output {root}: its results would replace {path}; name another")
    files = [path for path in (*results[:2], *sorted(stmaps.glob("*.exr"))) if path.exists()]
    if files and not overwrite:
        raise UserError(f"{files[0]} already exists; add --overwrite, or name another --output")
    return files


def _track(
    clip: Source,
    numbers: range,
    reference: int,
    estimator: FlowEstimator,
    gaps: set[int],
    points: Points | None,
    stmaps: Path | None,
) -> dict[int, outputs.TrackedFrame]:
    """Chain the flow from the reference frame to both ends, and write any STMaps on the way."""
    positions = torch.from_numpy(points.positions) if points else torch.zeros(0, 2)
    position, tracked = numbers.index(reference), {}
    directions = clip.frames(numbers[position:]), _backward(clip, numbers[: position + 1])
    with ProgressBar("Tracking", len(numbers) + 1) as progress, estimator.remembering_frames():
        for frames in directions:
            tracker = PointTracker(positions, max(gaps))
            mapper = ReferenceMapper(clip.size, max(gaps)) if stmaps else None
            for frame, links in linked_frames(read_ahead(frames), estimator, gaps):
                found, _, visible = tracker.step(links)
                tracked[frame.number] = outputs.TrackedFrame(
                    frame.time, found.numpy(), visible.numpy()
                )
                if mapper and stmaps:
                    path = stmaps / f"{clip.name(frame.number)}.exr"
                    outputs.write_stmap(path, clip, mapper.step(links))
                progress.advance()
    if len(tracked) < len(numbers):
        warn(f"only {len(tracked):,} of {len(numbers):,} frames could be decoded")
    return tracked


def _backward(clip: Source, numbers: range) -> Iterator[Frame]:
    """Yield frames from the last to the first."""
    for stop in range(len(numbers), 0, -_CHUNK):
        yield from reversed(clip.seek(numbers[max(stop - _CHUNK, 0) : stop]))
