"""Helpers that list a dataset's numbered files, and pair consecutive frames."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from runner import UserError, list_folder
from runner_flow.datasets.pairs import Pair, warn_incomplete_pairs

Cameras = Literal["left", "right", "both"]
Directions = Literal["forward", "backward", "both"]
#: Yields each complete pair, and the path of a missing file for each incomplete one.
Listing = Iterator[Pair | Path]
STEPS = {"forward": (1,), "backward": (-1,), "both": (1, -1)}


def each_camera(cameras: Cameras) -> tuple[str, ...]:
    """Return the stereo camera names for "left", "right" or "both"."""
    return ("left", "right") if cameras == "both" else (cameras,)


class NumberedFiles(dict[int, Path]):
    """A dict from frame number to file path. The regex `pattern` has one group, for the number.

    Args:
        names: The folder's file names, if they have been listed already.
    """

    def __init__(self, folder: Path, pattern: str, names: list[str] | None = None) -> None:
        names = list_folder(folder) if names is None else names
        matches = (re.fullmatch(pattern, name, re.IGNORECASE) for name in names)
        self._folder, self._matches = folder, [match for match in matches if match]
        super().__init__({int(match[1]): folder / match[0] for match in self._matches})

    def __missing__(self, number: int) -> Path:
        """Return the path that the absent file `number` would have, from another file's name."""
        if not self._matches:
            return self._folder
        other = self._matches[0]
        digits = str(number).zfill(len(other[1]))
        return self._folder / (other[0][: other.start(1)] + digits + other[0][other.end(1) :])


def consecutive_pairs(
    frames: NumberedFiles,
    flows: NumberedFiles | None,
    step: int = 1,
    has_spare_flow: bool = False,
    spans_scenes: bool = False,
) -> Listing:
    """Pair each frame n with frame n + step, and with flow file n.

    Args:
        flows: None if there is no ground truth.
        has_spare_flow: Whether the last frame has a flow file too, although no frame follows it.
        spans_scenes: Whether the folder mixes scenes, so that only a flow file marks a pair.
    """
    starts = set() if spans_scenes else {number for number in frames if number + step in frames}
    labelled = sorted(flows or ())[::step]
    if has_spare_flow:
        labelled = labelled[:-1]
    for number in sorted(starts | set(labelled)):
        needed = [(frames, number), (frames, number + step)]
        if flows is not None:
            needed.append((flows, number))
        missing = [files[n] for files, n in needed if n not in files]
        yield missing[0] if missing else Pair(*(files[n] for files, n in needed))


def check_exist(pairs: Iterable[Pair]) -> Listing:
    """Yield each pair if all of its files exist, or else the path of its first missing file."""
    for pair in pairs:
        yield next((path for path in pair if path and not path.is_file()), pair)


def complete_pairs(listing: Listing, expected: str, root: Path) -> list[Pair]:
    """Return a listing's complete pairs. Warn about incomplete ones, and raise if none is left."""
    entries = list(listing)
    pairs = [entry for entry in entries if isinstance(entry, Pair)]
    if not pairs:
        raise UserError(f"found no pair like {expected} in {root}", parameter="root")
    warn_incomplete_pairs([entry for entry in entries if isinstance(entry, Path)])
    return pairs
