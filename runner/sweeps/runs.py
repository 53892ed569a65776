"""Finding runs, and reading what their records say."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from natsort import natsorted

from runner.callbacks.records import FORMAT
from runner.components.text import to_words
from runner.config.files import read_config
from runner.config.options import BOOKKEEPING
from runner.config.resolve import STAGES
from runner.errors import UserError
from runner.storage.files import read_text

_DEEPEST = 3
_MOST_RUNS = 10_000
_LARGEST_RESULT = 2**24
_OWN_FOLDERS = re.compile(r"previous|evaluation|inference|profile|train|validation\d*(-report)?")


@dataclass(frozen=True)
class Run:
    """Plain values only, since a sweep keeps them in its storage.

    Args:
        settings: As text. Those of a stage are named like "stage2.batch_size".
        scores: Of the validation that counts, as far as they are finite.
        main: The one that chose it.
        metrics: The names of those that the run asked for.
        steps: How many it has trained for, up to its last validation.
        data: For each set that was scored: its `settings`, and if known `samples` and `checksum`.
        higher_is_better: For the main score, if the run has recorded that.
    """

    name: str
    folder: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)
    main: str | None = None
    metrics: Sequence[str] = ()
    steps: int = 0
    data: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    higher_is_better: bool | None = None


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Each folder that is a run, and the runs below it."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if re.match(r"[\w+.-]{2,}:/", str(folder)) and not folder.exists():
            raise UserError(
                f"{str(folder).replace(':/', '://', 1)}: copy the runs to a folder first"
            )
        if not folder.is_dir():
            raise UserError(f"{folder}: {'name a folder' if folder.exists() else 'no such folder'}")
        is_empty = True
        for run in _runs_in(folder, _DEEPEST):
            is_empty = False
            found.setdefault(run.resolve(), run)
            if len(found) > _MOST_RUNS:
                raise UserError(f"{folder}: over the limit of {_MOST_RUNS:,} runs")
        if is_empty:
            raise UserError(f"{folder} holds no run, which has a config.yaml and an args.txt")
    return list(found.values())


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    is_run = (folder / "config.yaml").is_file() and any(
        (folder / name).exists() for name in ("args.txt", "result.json")
    )
    if is_run:
        yield folder
    if depth and os.access(folder, os.R_OK | os.X_OK):
        names = [entry.name for entry in os.scandir(folder) if entry.is_dir()]
        for name in natsorted(names):
            is_own = _OWN_FOLDERS.fullmatch(name) and (is_run or name == "previous")
            if not (is_own or name.startswith(".")) and os.access(folder / name, os.X_OK):
                yield from _runs_in(folder / name, depth - 1)


def read_run(folder: Path, name: str, last: bool = False) -> Run:
    """Its best validation counts, unless that is of the weights that it started from."""
    config = read_config(folder / "config.yaml", str(folder / "config.yaml"))
    settings, path = _settings(config), folder / "result.json"
    if not path.exists():
        return Run(name, str(folder), settings)
    try:
        result = json.loads(read_text(path, _LARGEST_RESULT))
        if result.get("format", FORMAT) > FORMAT:
            raise UserError(
                f"its format ({result['format']}) is newer than this runner's ({FORMAT})"
            )
        best = result.get("best")
        counted = best if best and best["step"] and not last else result
        scores = {str(k): float(v) for k, v in counted["metrics"].items() if v is not None}
        metrics = [each.rpartition(".")[2] for each in to_words(config.get("metrics") or [])]
        return Run(
            name,
            str(folder),
            settings,
            {label: score for label, score in scores.items() if math.isfinite(score)},
            str(result.get("main") or next(iter(counted["metrics"]), "")) or None,
            metrics,
            int(result.get("step", 0)),
            _data(config, result) if counted["metrics"] else {},
            bool(result["higher_is_better"]) if "higher_is_better" in result else None,
        )
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise UserError(f"{path}: it is damaged") from None


def _settings(config: Mapping[str, Any]) -> dict[str, str]:
    hidden = (*BOOKKEEPING, STAGES, "devices")
    settings = {flag: as_text(value) for flag, value in config.items() if flag not in hidden}
    # Which GPUs it had makes no difference, but how many does.
    devices = config.get("devices")
    settings["devices"] = (
        f"{len(devices)} of the GPUs" if isinstance(devices, list) else as_text(devices)
    )
    stages = config.get(STAGES)
    for number, stage in enumerate(stages if isinstance(stages, list) else (), start=1):
        settings |= {f"stage{number}.{flag}": as_text(value) for flag, value in stage.items()}
    return settings


def as_text(value: Any) -> str:
    """Alike for a value and for what config.yaml says of it."""
    words = [w.lower() if w.lower() in ("true", "false", "none") else w for w in to_words(value)]
    return " ".join(re.sub(r"^(-?\d)\.0(?=e[-+]\d+$)", r"\1", word) for word in words) or "[]"


def _data(config: Mapping[str, Any], result: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A run from before result.json had `data` tells only the size of its first set."""
    flags = dict(config)
    for stage in config.get(STAGES) or ():
        flags |= stage
    phase = "inference" if as_text(config.get("inference")).lower() == "true" else "validation"
    found: dict[str, dict[str, Any]] = {}
    for slot in flags:
        if (match := re.fullmatch(rf"{phase}_dataset(\d*)", slot)) and flags[slot]:
            own = {f: v for f, v in flags.items() if f == slot or f.startswith(f"{slot}_")}
            settings = {f.removeprefix(slot).lstrip("_"): as_text(v) for f, v in own.items()}
            known = {"samples": result.get("samples")} if not match[1] else {}
            known |= result.get("data", {}).get(phase + match[1], {})
            found[f"validation{match[1]}"] = {"settings": settings, **known}
    return found
