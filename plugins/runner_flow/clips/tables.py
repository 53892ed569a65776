"""The CSV tables of `runner flow`: a summary of each pair, and its vectors on a grid."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from runner import ProgressBar, write_table
from runner_flow.clips.output_dir import OutputDir, is_written
from runner_flow.clips.rendering import Entry
from runner_flow.measurements import grid_vectors, summarise

_FROM_INDEX = ("name", "time1", "time2")
_LENGTHS = ("dominant_u", "dominant_v", "mean_speed", "p95_speed")


def write_summary(folder: OutputDir, entries: Sequence[Entry], pixel_size: float) -> None:
    """Write summary.csv, with a row for each pair."""

    def rows() -> Iterator[list[Any]]:
        yield [*_FROM_INDEX, "scene_cut", "rotation", "zoom", *_headings(_LENGTHS, entries[0])]
        with ProgressBar("Summary", len(entries), unit="pair") as progress:
            for entry in entries:
                motion = summarise(folder.read_flow(entry["name"]))
                lengths = (motion.u, motion.v, motion.mean_speed, motion.p95_speed)
                cells = _in_units(lengths, entry, pixel_size)
                cells[-2:] = [cell and abs(cell) for cell in cells[-2:]]  # Time may run backward.
                row = [*(entry[key] for key in _FROM_INDEX), int(entry["scene_cut"])]
                row += [_rounded(motion.rotation), _rounded(motion.zoom)]
                yield row + cells
                progress.advance()

    write_table(folder.location("summary"), rows())


def write_vectors(
    folder: OutputDir, entries: Sequence[Entry], step: int, pixel_size: float
) -> None:
    """Write the missing files of vectors/, with a row for each cell of `step`×`step` pixels."""
    with ProgressBar("Vectors", len(entries), unit="pair") as progress:
        for entry in entries:
            if not is_written(path := folder.path("vectors", entry["name"])):
                positions, vectors = grid_vectors(folder.read_flow(entry["name"]), step)
                cells = zip(
                    *(a.reshape(2, -1).T.tolist() for a in (positions, vectors)), strict=True
                )
                rows = [
                    [*(_rounded(n * pixel_size) for n in xy), *_in_units(uv, entry, pixel_size)]
                    for xy, uv in cells
                ]
                write_table(path, [["x", "y", *_headings("uv", entry)], *rows])
            progress.advance()


def _headings(names: Sequence[str], entry: Entry) -> list[str]:
    """Name the columns of `_in_units`."""
    return [*names] if entry["time1"] is None else [*names, *(f"{name}_per_s" for name in names)]


def _in_units(pixels: Sequence[float], entry: Entry, pixel_size: float) -> list[float | None]:
    """Convert lengths to the unit of `pixel_size`, and add them per second if there are times."""
    lengths = [length * pixel_size for length in pixels]
    if entry["time1"] is not None:
        seconds = entry["time2"] - entry["time1"] or math.nan
        lengths += [length / seconds for length in lengths]
    return [*map(_rounded, lengths)]


def _rounded(value: float) -> float | None:
    """Round to six digits. An unknown value becomes an empty cell."""
    return float(f"{value:.6g}") + 0.0 if math.isfinite(value) else None
