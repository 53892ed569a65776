"""The files of `runner track`: the table, the video with trails, and STMaps."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner import (
    ProgressBar,
    UserError,
    atomic_write,
    list_folder,
    mp4_scale,
    mp4_writer,
    write_table,
)
from runner_flow.clips.sources import Source
from runner_flow.formats.exr import write_channels
from runner_flow.tracking.chains import Tracks
from runner_flow.viz.trails import TRAIL_LENGTH, draw_trails

TABLE, VIDEO, STMAPS = "tracks.csv", "tracks.mp4", "stmap"
_STMAP_RECORD = ".stmaps"
#: The video of a time-lapse or of a high-speed camera plays at the nearer of these rates.
_MIN_RATE, _MAX_RATE = 5, 240


class TrackedFrame(NamedTuple):
    """A frame's time in seconds if it has one, its N×2 positions, and which of them are visible."""

    time: float | None
    positions: np.ndarray
    visible: np.ndarray


def files_to_replace(
    root: Path, inputs: Sequence[Path], stmap_names: Sequence[str], overwrite: bool
) -> list[Path]:
    """List an earlier job's results in the output folder. Raise UserError if they must stay."""
    results = [root / TABLE, root / VIDEO, root / STMAPS]
    for path in inputs:
        if any(path.resolve().is_relative_to(result.resolve()) for result in results):
            raise UserError(f"--output {root}: its results would replace {path}; name another")
    record = root / _STMAP_RECORD
    recorded = {*record.read_bytes().split(b"\0")} if record.exists() else set()
    present = [root / STMAPS / name for name in list_folder(root / STMAPS)]
    own = [path for path in present if os.fsencode(path.name) in recorded]
    if foreign := {*stmap_names} & {path.name for path in {*present} - {*own}}:
        raise UserError(
            f"--output {root}: it holds {STMAPS}/{min(foreign)}, which is not from an earlier job; "
            "name another folder"
        )
    files = [path for path in (*results[:2], *own) if path.exists()]
    if files and not overwrite:
        raise UserError(f"{files[0]} already exists; add --overwrite, or name another --output")
    return files


def record_stmaps(root: Path, names: Sequence[str]) -> None:
    """Note which STMaps a job is going to write. Only those may be deleted later."""
    if not names:
        (root / _STMAP_RECORD).unlink(missing_ok=True)
        return
    with atomic_write(root / _STMAP_RECORD) as file:
        file.write(b"\0".join(map(os.fsencode, names)))


def write_tracks(path: Path, names: Sequence[str], tracked: Mapping[int, TrackedFrame]) -> None:
    """Write a row for each point in each frame."""

    def rows() -> Iterator[Sequence[Any]]:
        yield ("frame", "time", "point", "x", "y", "visible")
        for number in sorted(tracked):
            time, positions, visible = tracked[number]
            seconds = None if time is None else float(f"{time:.9g}")
            for name, (x, y), is_seen in zip(names, positions.tolist(), visible, strict=True):
                yield number, seconds, name, round(x, 3), round(y, 3), int(is_seen)

    write_table(path, rows())


def write_video(
    path: Path, source: Source, numbers: range, tracked: Mapping[int, TrackedFrame]
) -> None:
    """Write the frames with the points and their trails."""
    rate = source.rate / numbers.step
    played = min(max(rate, _MIN_RATE), _MAX_RATE)
    size = [max(int(side * mp4_scale(*source.size)), 1) for side in source.size]
    start = tracked[numbers[0]].time or 0
    with (
        mp4_writer(path, played, source.pixel_aspect) as add,
        ProgressBar("Video", len(tracked)) as progress,
    ):
        for index, frame in enumerate(source.frames(numbers[: len(tracked)])):
            latest = [tracked[n] for n in numbers[max(index - TRAIL_LENGTH, 0) : index + 1]]
            _, positions, visible = zip(*latest, strict=True)
            image = draw_trails(frame.pixels, np.stack(positions), np.stack(visible))
            time = index / rate if frame.time is None else frame.time - start
            add(time * rate / played, np.asarray(image.resize((size[1], size[0]))))
            progress.advance()


def write_stmap(path: Path, source: Source, in_reference: Tracks) -> None:
    """Write where each pixel is in the reference frame, as Nuke's STMap node reads it.

    Red and green run from 0 to 1, from the bottom left corner. Alpha is 0 where the reference frame
    does not show the pixel.
    """
    height, width = source.size
    x, y = in_reference.positions.T.reshape(2, height, width).numpy()
    channels = {"R": (x + 0.5) / width, "G": 1 - (y + 0.5) / height, "B": np.zeros_like(x)}
    channels["A"] = in_reference.visible.reshape(height, width).numpy()
    write_channels(path, channels, source.pixel_aspect)
