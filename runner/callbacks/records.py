"""A run's text records: args.txt, config.yaml, metrics.jsonl and result.json."""

import json
import math
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from runner.callbacks.base import Callback, Record
from runner.components.signature import REQUIRED
from runner.components.text import to_text
from runner.config.config import Config
from runner.files import write_text, writing_to

#: The version of the folder's layout and of the records in it.
FORMAT = 1


class Records(Callback):
    """Writes the records into `folder`.

    Args:
        folder: Where they go.
        config: The run's config, for args.txt.
        stored_config: The same in plain values, for config.yaml.
        kept_until: The step that a resumed run goes on from. Later lines of metrics.jsonl are
            dropped, since those steps are about to be taken again.
        validates_again: Whether the validation at that very step is to be repeated too.
    """

    def __init__(
        self,
        folder: Path,
        config: Config,
        stored_config: Mapping[str, Any],
        kept_until: int | None,
        validates_again: bool,
    ) -> None:
        self._folder = folder
        self._metrics = folder / "metrics.jsonl"
        write_text(folder / "args.txt", _format_arguments(config))
        write_text(folder / "config.yaml", format_config(stored_config))
        if kept_until is not None and self._metrics.exists():
            self._cut_back(kept_until, validates_again)

    def logged(self, record: Record) -> None:
        place = {"phase": record.phase, "epoch": record.epoch, "step": record.step}
        with writing_to(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_as_json(record.values | place, first=place)) + "\n")

    def scored(self, last: dict[str, Any], best: dict[str, Any]) -> None:
        result = {"format": FORMAT, "metrics": {}, "samples": 0, **last, "best": best or None}
        write_text(self._folder / "result.json", json.dumps(_as_json(result), indent=2) + "\n")

    def _cut_back(self, step: int, validates_again: bool) -> None:
        kept = []
        for line in self._metrics.read_text(encoding="utf-8", errors="replace").splitlines():
            try:
                row = json.loads(line)
                repeated = validates_again and row["step"] == step and row["phase"] != "training"
                if row["step"] <= step and not repeated:
                    kept.append(line + "\n")
            except (ValueError, KeyError, TypeError):  # half a line, from a killed run
                continue
        write_text(self._metrics, "".join(kept))


def format_config(stored_config: Mapping[str, Any]) -> str:
    body = yaml.safe_dump(
        dict(stored_config), sort_keys=False, default_flow_style=None, allow_unicode=True
    )
    return f"# runner config, format {FORMAT}\n{body}"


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


def _as_json(value: Any, first: Mapping[str, Any] | None = None) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in {**(first or {}), **value}.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
