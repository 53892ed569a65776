"""index.json: what a folder of flow holds, and everything that it depends on."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

from runner import UserError, atomic_write
from runner_flow.clips.job import Job
from runner_flow.clips.output_dir import KINDS
from runner_flow.clips.sources import file_digest

FORMAT = 1
NAME = "index.json"
_MAKER = "runner flow"
_LARGEST_FILE = 2**30
_UNITS = {
    "flow": "pixels of the upright frame, from frame1 to frame2: u to the right, then v down",
    "time": "seconds",
}


@dataclass
class Index:
    """A job, as it was asked for and as far as it has got.

    Args:
        settings: The flags that the flow depends on, and the size of its tiles.
        drawing: The flags that only pictures and times depend on.
        outputs: The kinds of file that this job makes, for every pair once it is `complete`.
        written: Those and earlier jobs' kinds, which are all that a later job may delete.
        max_flow: The colour scale of the pictures that are there.
        pairs: Each has a `name` and a `fingerprint`, and the rest once all flow is known.
    """

    inputs: list[str]
    size: list[int]
    settings: dict[str, Any]
    weights: dict[str, Any]
    drawing: dict[str, Any]
    outputs: list[str]
    written: list[str]
    max_flow: float | None
    complete: bool
    pairs: list[dict[str, Any]]

    @property
    def names(self) -> list[str]:
        return [pair["name"] for pair in self.pairs]

    @property
    def fingerprints(self) -> dict[str, str]:
        return {pair["name"]: pair["fingerprint"] for pair in self.pairs}

    def write(self, root: Path) -> None:
        contents = {"made_by": _MAKER, "format": FORMAT, "units": _UNITS, **vars(self)}
        with atomic_write(root / NAME, durable=True) as file:
            for piece in json.JSONEncoder(indent=1).iterencode(contents):
                file.write(piece.encode())


def describe(
    job: Job,
    inputs: Sequence[Path],
    outputs: list[str],
    file_format: str,
    max_flow: float | None,
    fps: float | None,
) -> Index:
    predictor, source, numbers = job.estimator.predictor, job.source, job.numbers
    settings = {flag: v for flag, v in predictor.settings.items() if flag != "memory_budget"}
    settings |= {"start": numbers.start, "stride": numbers.step, "format": file_format}
    tile = job.estimator.tile_for(source.size)
    settings |= {"warm_start": job.warm_start, "tile": tile and [*tile]}
    file = predictor.weights_file
    weights = {
        "file": file and str(file.absolute()),
        "file_sha256": file and file_digest(file),
        "tensors_sha256": predictor.weights_sha256,
    }
    prints = (" ".join(both).encode() for both in pairwise(map(source.fingerprint, numbers)))
    pairs = [
        {"name": source.name(number), "fingerprint": hashlib.sha256(both).hexdigest()[:16]}
        for number, both in zip(numbers, prints, strict=False)
    ]
    return Index(
        inputs=[str(path.absolute()) for path in inputs],
        size=[*source.size],
        settings=settings,
        weights=weights,
        drawing={"max_flow": max_flow, "fps": fps},
        outputs=outputs,
        written=outputs,
        max_flow=None,
        complete=False,
        pairs=pairs,
    )


def read_index(root: Path) -> Index | None:
    path = root / NAME
    if not path.exists():
        return None
    foreign = UserError(
        f"--output {root}: its {NAME} is damaged, or not of runner flow; name another folder"
    )
    try:
        with path.open("rb") as file:
            contents = json.loads(file.read(_LARGEST_FILE))
        if contents["made_by"] != _MAKER:
            raise foreign
        if contents["format"] != FORMAT:
            raise UserError(f"{path}: its format is newer than this runner's ({FORMAT}); upgrade")
        index = Index(**{field.name: contents[field.name] for field in fields(Index)})
        if not _is_sound(index):
            raise foreign
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        raise foreign from None
    return index


def _is_sound(index: Index) -> bool:
    """Files are deleted by its names, so none may lead out of its folder."""
    parts = (index.settings, index.weights, index.drawing)
    return (
        all(isinstance(part, dict) for part in parts)
        and str(index.settings["format"]).isalnum()
        and {*index.written} <= {*KINDS}
        and all(Path(name).name == name for name in index.fingerprints)
    )
