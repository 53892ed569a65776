"""What the datasets' listings share: numbered files, and pairs of neighbours among them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from runner import UserError
from runner_flow.datasets.pairs import Pair, warn_of_incomplete
from runner_flow.datasets.roots import list_folder

Cameras = Literal["left", "right", "both"]
Directions = Literal["forward", "backward", "both"]
#: Each pair, or else a file that it lacks.
Listing = Iterator[Pair | Path]
STEPS = {"forward": (1,), "backward": (-1,), "both": (1, -1)}


def each_camera(cameras: Cameras) -> tuple[str, ...]:
    return ("left", "right") if cameras == "both" else (cameras,)


class Numbered(dict[int, Path]):
    """A folder's files whose whole name matches a pattern, by the number in its group.

    Args:
        names: The folder's, if they have been listed already.
    """

    def __init__(self, folder: Path, pattern: str, names: list[str] | None = None) -> None:
        names = list_folder(folder) if names is None else names
        matches = (re.fullmatch(pattern, name, re.IGNORECASE) for name in names)
        self._folder, self._matches = folder, [match for match in matches if match]
        super().__init__({int(match[1]): folder / match[0] for match in self._matches})

    def __missing__(self, number: int) -> Path:
        """Where it would be, going by another file's name."""
        for other in self._matches[:1]:
            digits = str(number).zfill(len(other[1]))
            return self._folder / (other[0][: other.start(1)] + digits + other[0][other.end(1) :])
        return self._folder


def neighbours(
    frames: Numbered,
    flows: Numbered | None,
    step: int = 1,
    has_spare_flow: bool = False,
    spans_scenes: bool = False,
) -> Listing:
    """Frame n with frame n + step.

    Args:
        flows: None where there is no ground truth.
        has_spare_flow: Whether the frame at the end has a flow file too, which leads nowhere.
        spans_scenes: Whether only a flow file tells that two frames belong together.
    """
    starts = set() if spans_scenes else {number for number in frames if number + step in frames}
    labelled = sorted(flows or ())[::step]
    for number in sorted(starts | {*(labelled[:-1] if has_spare_flow else labelled)}):
        needed = [(frames, number), (frames, number + step)]
        needed += [] if flows is None else [(flows, number)]
        lacking = [files[n] for files, n in needed if n not in files]
        yield lacking[0] if lacking else Pair(*(files[n] for files, n in needed))


def existing(pairs: Iterable[Pair]) -> Listing:
    """For a listing that works the files' names out."""
    for pair in pairs:
        yield next((path for path in pair if path and not path.is_file()), pair)


def whole_pairs(listing: Listing, sought: str, root: Path) -> list[Pair]:
    entries = list(listing)
    pairs = [entry for entry in entries if isinstance(entry, Pair)]
    if not pairs:
        raise UserError(f"found no pair like {sought} in {root}", parameter="root")
    warn_of_incomplete([entry for entry in entries if isinstance(entry, Path)])
    return pairs
