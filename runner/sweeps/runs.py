"""Finding run folders, and reading their settings and scores."""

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
from runner.components.lookup import candidates
from runner.components.signature import aliases_of
from runner.components.text import to_words
from runner.config.files import read_config
from runner.config.options import BOOKKEEPING
from runner.config.resolve import STAGES
from runner.config.slots import kind_chosen_by
from runner.errors import UserError
from runner.storage.files import read_text

_MAX_DEPTH = 3
_MAX_RUNS = 10_000
_MAX_RESULT_BYTES = 2**24
_RUN_SUBFOLDERS = re.compile(r"evaluation|inference|profile|train|validation\d*(-report)?")


@dataclass(frozen=True)
class Run:
    """The settings and scores of a run. A sweep stores these fields, so they are plain values."""

    name: str
    folder: str = ""
    #: The flags' values as text. Those of a stage are named like "stage2.batch_size".
    settings: Mapping[str, str] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)  # only finite values
    main: str | None = None  # the score that chose the best validation
    metrics: Sequence[str] = ()  # the names in --metrics
    steps: int = 0  # training steps up to the last validation
    #: For each scored dataset: its `settings` and, if they are known, `samples` and `checksum`.
    data: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    higher_is_better: bool | None = None  # for the main score, if the run has recorded it


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Return the run folders among `folders` and their subfolders, up to three levels down."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if re.match(r"[\w+.-]{2,}:/", str(folder)) and not folder.exists():
            url = str(folder).replace(":/", "://", 1)
            raise UserError(f"{url}: copy the runs to a folder first")
        if not folder.is_dir():
            raise UserError(f"{folder}: {'name a folder' if folder.exists() else 'no such folder'}")
        run = None
        for run in _walk_runs(folder, _MAX_DEPTH):
            found.setdefault(run.resolve(), run)
            if len(found) > _MAX_RUNS:
                raise UserError(f"{folder}: over the limit of {_MAX_RUNS:,} runs")
        if run is None:
            raise UserError(f"{folder} holds no run, which has a config.yaml and an args.txt")
    return list(found.values())


def _walk_runs(folder: Path, depth: int) -> Iterator[Path]:
    has_records = any((folder / name).exists() for name in ("args.txt", "result.json"))
    if is_run := has_records and (folder / "config.yaml").is_file():
        yield folder
    if depth and os.access(folder, os.R_OK | os.X_OK):
        for name in natsorted(entry.name for entry in os.scandir(folder) if entry.is_dir()):
            is_part_of_run = name == "previous" or (is_run and _RUN_SUBFOLDERS.fullmatch(name))
            if not (is_part_of_run or name.startswith(".")) and os.access(folder / name, os.X_OK):
                yield from _walk_runs(folder / name, depth - 1)


def read_run(folder: Path, name: str, last: bool = False) -> Run:
    """Read a run's settings and best scores; its last scores if `last` or the best is at step 0."""
    config = _respell(read_config(folder / "config.yaml", str(folder / "config.yaml")), {})
    settings, path = _settings_as_text(config), folder / "result.json"
    if not path.exists():
        return Run(name, str(folder), settings)
    try:
        result = json.loads(read_text(path, _MAX_RESULT_BYTES))
        if (version := result.get("format", FORMAT)) > FORMAT:
            raise UserError(f"its format ({version}) is newer than this runner's ({FORMAT})")
        best = result.get("best")
        metrics = (best if best and best["step"] and not last else result)["metrics"]
        scores = {str(label): float(v) for label, v in metrics.items() if v is not None}
        return Run(
            name,
            str(folder),
            settings,
            {label: score for label, score in scores.items() if math.isfinite(score)},
            str(result.get("main") or next(iter(metrics), "")) or None,
            [each.rpartition(".")[2] for each in to_words(config.get("metrics") or [])],
            int(result.get("step", 0)),
            _scored_datasets(config, result) if metrics else {},
            bool(result["higher_is_better"]) if "higher_is_better" in result else None,
        )
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise UserError(f"{path}: it is damaged") from None


def as_text(value: Any) -> str:
    """Format a flag's value as text, equal for the command line and for config.yaml."""
    words = [w.lower() if w.lower() in ("true", "false", "none") else w for w in to_words(value)]
    return " ".join(re.sub(r"^(-?\d)\.0(?=e[-+]\d+$)", r"\1", word) for word in words) or "[]"


def format_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{flag} {as_text(value)}" for flag, value in values.items())


def _respell(config: dict[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Replace old flag names by current ones, to make runs of different releases comparable."""
    aliases = dict(aliases)
    for flag, name in config.items():
        if isinstance(name, str) and (kind := kind_chosen_by(flag)):
            for component in candidates(kind, name):
                aliases |= aliases_of(component.factory, "" if kind == "task" else f"{flag}_")
    if isinstance(config.get(STAGES), list):
        config[STAGES] = [_respell(stage, aliases) for stage in config[STAGES]]
    return {aliases.get(flag, flag): value for flag, value in config.items()}


def _settings_as_text(config: Mapping[str, Any]) -> dict[str, str]:
    hidden = (*BOOKKEEPING, STAGES, "devices")
    settings = {flag: as_text(value) for flag, value in config.items() if flag not in hidden}
    gpus = config.get("devices")  # it matters how many GPUs a run had, but not which
    settings["devices"] = f"{len(gpus)} of the GPUs" if isinstance(gpus, list) else as_text(gpus)
    if isinstance(config.get(STAGES), list):
        for number, stage in enumerate(config[STAGES], start=1):
            settings |= {f"stage{number}.{flag}": as_text(value) for flag, value in stage.items()}
    return settings


def _scored_datasets(config: Mapping[str, Any], result: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the datasets that a run was scored on, for `Run.data`."""
    flags = dict(config)
    for stage in config.get(STAGES) or ():
        flags |= stage
    phase = "inference" if as_text(config.get("inference")) == "true" else "validation"
    found = {}
    for slot in flags:
        if (match := re.fullmatch(rf"{phase}_dataset(\d*)", slot)) and flags[slot]:
            own = {f: v for f, v in flags.items() if f == slot or f.startswith(f"{slot}_")}
            settings = {f.removeprefix(slot).lstrip("_"): as_text(v) for f, v in own.items()}
            # An older result.json has no `data`, but only its first dataset's size.
            known = {} if match[1] else {"samples": result.get("samples")}
            known |= result.get("data", {}).get(phase + match[1], {})
            found[f"validation{match[1]}"] = {"settings": settings, **known}
    return found
