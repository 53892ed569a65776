"""A run's text records: args.txt, config.yaml, metrics.jsonl and result.json."""

import json
import math
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from runner.callbacks.base import Callback, Record
from runner.components.signature import REQUIRED
from runner.components.text import to_text
from runner.config import files as config_files
from runner.config.config import Config
from runner.storage.files import atomic_write, write_text, writing_to

#: The version of the folder's layout and of the records in it.
FORMAT = 1


@dataclass(frozen=True)
class Rewind:
    """The point that a resumed run goes on from. What was logged after it is to be done again."""

    step: int
    validates_again: bool

    def first_repeated(self, phase: str) -> int:
        return self.step if self.validates_again and phase != "training" else self.step + 1


class Records(Callback):
    """Writes the records into `folder`.

    Args:
        folder: Where they go.
        config: The run's config, for args.txt.
        stored_config: The same in plain values, for config.yaml.
        rewind: For a run that goes on in place.
    """

    def __init__(
        self, folder: Path, config: Config, stored_config: Mapping[str, Any], rewind: Rewind | None
    ) -> None:
        self._folder = folder
        self._metrics = folder / "metrics.jsonl"
        write_text(folder / "args.txt", _format_arguments(config))
        write_text(folder / "config.yaml", format_config(stored_config))
        if rewind:
            with atomic_write(self._metrics) as file:
                for row in read_metrics(self._metrics):
                    if row["step"] < rewind.first_repeated(row["phase"]):
                        file.write(json.dumps(row).encode() + b"\n")

    def logged(self, record: Record) -> None:
        place = {"phase": record.phase, "epoch": record.epoch, "step": record.step}
        row = place | {label: v for label, v in record.values.items() if label not in place}
        with writing_to(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_as_json(row)) + "\n")

    def scored(self, result: Mapping[str, Any]) -> None:
        text = json.dumps(_as_json({"format": FORMAT, **result}), indent=2)
        write_text(self._folder / "result.json", text + "\n")


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of metrics.jsonl, without the half line that a killed run may leave."""
    if not path.exists():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and "phase" in row and isinstance(row.get("step"), int):
                yield row


class _Dumper(yaml.SafeDumper):
    """Lists of values on one line, and no aliases: people copy lines out of this file."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> Any:
        flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)


_Dumper.add_representer(list, _Dumper.represent_list)


def format_config(stored_config: Mapping[str, Any]) -> str:
    contents = {"format": config_files.FORMAT, **stored_config}
    return yaml.dump(contents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def _format_arguments(config: Config) -> str:
    lines = [
        f"{flag}: {to_text(setting.value)}\n"
        for flag, setting in config.settings.items()
        if setting.value is not REQUIRED
    ]
    if commit := _git_hash():
        lines.append(f"git_hash: {commit}\n")
    return "".join(lines)


def _git_hash() -> str:
    """The commit of the working directory, if that is in a repository and git is installed."""
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
