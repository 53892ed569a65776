"""What the datasets' listings share: numbered files, and pairs of neighbours among them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from runner import UserError
from runner_flow.datasets.pairs import Pair, warn_of_incomplete
from runner_flow.datasets.roots import names_in

Cameras = Literal["left", "right", "both"]
Directions = Literal["forward", "backward", "both"]
STEPS = {"forward": (1,), "backward": (-1,), "both": (1, -1)}


def each_camera(cameras: Cameras) -> tuple[str, ...]:
    return ("left", "right") if cameras == "both" else (cameras,)


def numbered(folder: Path, pattern: str) -> dict[int, Path]:
    """The files whose whole name matches, by the number in the pattern's group."""
    matches = (re.fullmatch(pattern, name, re.IGNORECASE) for name in names_in(folder))
    return {int(match[1]): folder / match[0] for match in matches if match}


def neighbours(
    frames: Mapping[int, Path], flows: Mapping[int, Path] | None, step: int = 1
) -> Iterator[Pair]:
    """Frame n with frame n + step: for each flow or, where there is no truth, for each frame."""
    for number in sorted(frames if flows is None else flows):
        if number in frames and number + step in frames:  # a scene's last flow leads nowhere
            yield Pair(
                frames[number], frames[number + step], None if flows is None else flows[number]
            )


def found(pairs: Iterable[Pair], sought: str, root: Path) -> list[Pair]:
    if listed := list(pairs):
        return listed
    raise UserError(f"found no pair like {sought} in {root}", parameter="root")


def complete(pairs: Iterable[Pair], sought: str, root: Path) -> list[Pair]:
    """Those whose files all exist, for a listing that works the names out."""
    lacks = {pair: [path for path in pair if path and not path.is_file()] for pair in pairs}
    whole = found((pair for pair, paths in lacks.items() if not paths), sought, root)
    warn_of_incomplete([paths[0] for paths in lacks.values() if paths])
    return whole
