"""index.json: a record of what an output folder holds, and of the settings that produced it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from runner import Predictor, UserError, atomic_write
from runner_flow.clips.job import Job
from runner_flow.clips.output_dir import KINDS
from runner_flow.clips.sources import file_digest

FORMAT = 1
NAME = "index.json"
_MADE_BY = "runner flow"
_MAX_BYTES = 2**30
#: What an index that lacks these settings was made with.
_NEWER_SETTINGS = {
    "pairs": "consecutive",
    "channel": None,
    "intensity_range": None,
    "measured_range": None,
}
_digests: WeakKeyDictionary[Predictor, str] = WeakKeyDictionary()
_UNITS = {
    "flow": "pixels of the upright frame, from frame1 to frame2: u to the right, then v down",
    "confidence": "the expected error of the flow, in pixels",
    "time": "seconds",
}


@dataclass
class Index:
    """The contents of index.json: a job's settings and progress. Field names are its JSON keys.

    Args:
        settings: The flags that the flow depends on, the tile size and the `measured_range`.
        drawing: The flags that only affect images, timestamps and tables.
        outputs: The kinds of file that this job writes. All of them exist once it is `complete`.
        written: The kinds of file that this and earlier jobs wrote. Only these may be deleted.
        max_flow: The motion in pixels that has full colour in the existing images.
        pairs: A `name` and a `fingerprint` for each pair. More keys are added when the job ends.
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

    @property
    def scales(self) -> dict[str, float]:
        """The colour scales that single pairs would have, where a finished job recorded them."""
        return {pair["name"]: pair["max_flow"] for pair in self.pairs if "max_flow" in pair}

    def write(self, root: Path) -> None:
        contents = {"made_by": _MADE_BY, "format": FORMAT, "units": _UNITS, **vars(self)}
        with atomic_write(root / NAME, durable=True) as file:
            for piece in json.JSONEncoder(indent=1).iterencode(contents):
                file.write(piece.encode())


def build_index(job: Job, inputs: Sequence[Path]) -> Index:
    """Build the index of a job that has not started yet."""
    predictor, source = job.estimator.predictor, job.source
    options, pairing = job.options, job.pairing
    settings = {flag: v for flag, v in predictor.settings.items() if flag != "memory_budget"}
    settings |= {"start": options.start, "stride": options.stride, "format": options.format}
    tile, requested = job.estimator.tile_for(source.size), source.reader.intensity_range
    settings |= {
        "warm_start": options.warm_start,
        "tile": tile and [*tile],
        "pairs": pairing.mode,
        "reference": pairing.reference if pairing.mode == "reference" else None,
        "bound": options.bound if options.format == "jpg" else None,
        "channel": source.reader.channel,
        "intensity_range": [*requested] if isinstance(requested, tuple) else requested,
    }
    file = predictor.weights_file
    weights = {
        "file": file and str(file.absolute()),
        "file_sha256": file and _weights_digest(file, predictor),
        "tensors_sha256": predictor.weights_sha256,
    }
    fingerprint = lru_cache(2)(source.fingerprint)
    pairs = []
    for name, numbers in zip(job.names, pairing.pairs, strict=True):
        both = " ".join(map(fingerprint, numbers)).encode()
        pairs.append({"name": name, "fingerprint": hashlib.sha256(both).hexdigest()[:16]})
    outputs = options.outputs(len(pairs))
    return Index(
        inputs=[str(path.absolute()) for path in inputs],
        size=[*source.size],
        settings=settings,
        weights=weights,
        drawing=options.drawing,
        outputs=outputs,
        written=outputs,
        max_flow=None,
        complete=False,
        pairs=pairs,
    )


def _weights_digest(file: Path, predictor: Predictor) -> str:
    """Hash a predictor's weights file, only once for all its clips."""
    if predictor not in _digests:
        _digests[predictor] = file_digest(file)
    return _digests[predictor]


def read_index(root: Path) -> Index | None:
    """Read a folder's index, or return None if it has none. A damaged one raises UserError."""
    path = root / NAME
    if not path.exists():
        return None
    invalid = UserError(
        f"--output {root}: its {NAME} is damaged, or not from runner flow; name another folder"
    )
    try:
        with path.open("rb") as file:
            contents = json.loads(file.read(_MAX_BYTES))
        if contents["made_by"] != _MADE_BY:
            raise invalid
        if contents["format"] != FORMAT:
            raise UserError(f"{path}: its format is newer than this runner's ({FORMAT}); upgrade")
        index = Index(**{field.name: contents[field.name] for field in fields(Index)})
        index.settings = _NEWER_SETTINGS | index.settings
        if not _is_valid(index):
            raise invalid
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        raise invalid from None
    return index


def _is_valid(index: Index) -> bool:
    """Return whether an index is well formed and names no file outside the output folder.

    A later job deletes the files that the index names.
    """
    parts = (index.settings, index.weights, index.drawing)
    return (
        all(isinstance(part, dict) for part in parts)
        and str(index.settings["format"]).isalnum()
        and [*map(type, index.settings["measured_range"] or (0.0, 1.0, ""))] == [float, float, str]
        and {*index.written} <= {*KINDS}
        and all(isinstance(scale, int | float) for scale in index.scales.values())
        and all(Path(name).name == name for name in index.fingerprints)
    )
