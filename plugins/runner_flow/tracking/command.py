"""The `runner track` command."""

from collections.abc import Iterator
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
from runner_flow.clips.sequence_check import warn_if_uneven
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
from runner_flow.scene_cuts import is_scene_cut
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
        fps: The true frame rate, for the table and the video. It replaces any timestamps.
        intensity_range: The stored values that become black and white, or auto to measure them.
        channel: Use only this channel, counted from 0.
        no_video: Do not write an MP4.
        overwrite: Replace the tracks and STMaps of an earlier job in --output.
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
    warn_if_uneven(clip.paths)
    reference = start if reference is None else reference
    if reference not in numbers:
        used = f"{numbers[0]} to {numbers[-1]}" + (f" in steps of {stride}" if stride > 1 else "")
        raise UserError(f"--reference {reference}: the frames that are used are {used}")
    chosen = read_points(points, clip.size, reference) if points else None
    if grid:
        chosen = grid_points(clip.size, grid)
    if chosen and len(chosen.names) * len(numbers) > _MAX_ROWS:
        raise UserError(f"the table would be over the limit of {_MAX_ROWS:,} rows; track fewer")
    stmap_names = [f"{clip.name(number)}.exr" for number in numbers] if stmap else []
    given = [*inputs, points] if points else inputs
    earlier = outputs.files_to_replace(root, given, stmap_names, overwrite)

    flags |= {flag: value for flag, value in (("model", model), ("weights", weights)) if value}
    estimator = FlowEstimator(quiet=False, **flags)
    clip.reader = override_reader(estimator.reader, intensity_range, channel)
    fit_reader(clip)
    with locked_output(root):
        for path in earlier:
            with writing_to(path):
                path.unlink()
        outputs.record_stmaps(root, stmap_names)
        stmaps = root / outputs.STMAPS if stmap else None
        tracked = _track(clip, numbers, reference, estimator, {1, *gaps}, chosen, stmaps)
        if chosen:
            outputs.write_tracks(root / outputs.TABLE, chosen.names, tracked)
            visible = tracked[max(tracked)].visible
            notice(f"Visible at the end: {visible.sum():,} of {pluralize(len(visible), 'point')}")
        if chosen and not no_video:
            outputs.write_video(root / outputs.VIDEO, clip, numbers, tracked)
    show_result(f"Results are in {root}")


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
    position, tracked, cuts = numbers.index(reference), {}, []
    directions = clip.frames(numbers[position:]), _backward(clip, numbers[: position + 1])
    with ProgressBar("Tracking", len(numbers) + 1) as progress, estimator.remembering_frames():
        for frames in directions:
            tracker = PointTracker(positions, max(gaps))
            mapper = ReferenceMapper(clip.size, max(gaps)) if stmaps else None
            previous = None
            for frame, links in linked_frames(read_ahead(frames), estimator, gaps):
                if previous and is_scene_cut(previous.pixels, frame.pixels):
                    cuts.append(max(previous.number, frame.number))
                previous = frame
                found, _, visible = tracker.step(links)
                tracked[frame.number] = outputs.TrackedFrame(
                    frame.time, found.numpy(), visible.numpy()
                )
                if mapper and stmaps:
                    path = stmaps / f"{clip.name(frame.number)}.exr"
                    outputs.write_stmap(path, clip, mapper.step(links))
                progress.advance()
    if cuts:
        warn(f"a new scene may begin at frame {min(cuts)}; tracks across a cut mean nothing")
    if len(tracked) < len(numbers):
        warn(f"only {len(tracked):,} of {len(numbers):,} frames could be decoded")
    return tracked


def _backward(clip: Source, numbers: range) -> Iterator[Frame]:
    """Yield frames from the last to the first."""
    for stop in range(len(numbers), 0, -_CHUNK):
        yield from reversed(clip.seek(numbers[max(stop - _CHUNK, 0) : stop]))
