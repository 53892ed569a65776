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
from runner.samples import Phase
from runner.storage.files import atomic_write, write_text, writing_to

#: The version of the folder's layout and of the records in it.
FORMAT = 1


@dataclass(frozen=True)
class Rewind:
    """The step that a resumed run continues from. Whatever was logged after it is dropped."""

    step: int
    validates_again: bool

    def first_repeated(self, phase: str) -> int:
        return self.step if self.validates_again and phase != Phase.TRAINING else self.step + 1


class Records(Callback):
    """Writes args.txt, config.yaml, metrics.jsonl and result.json.

    Args:
        folder: Where they go.
        config: The run's config, for args.txt.
        stored_config: The same in plain values, for config.yaml.
        rewind: Set if the run is resumed in the same folder.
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
    """Yield the rows of metrics.jsonl, without the half line that a killed run may leave."""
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
    """A YAML dumper with one-line lists and no aliases, so that lines can be copied elsewhere."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> Any:
        flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)

    def represent_str(self, data: str) -> Any:
        # Only double quotes escape an odd line break such as U+0085, which would read as a space.
        style = None if data.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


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
    """Return the working directory's git commit, or "" without a repository or git."""
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _as_json(value: Any) -> Any:
    """Replace NaN and infinity by None, since JSON has neither."""
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
