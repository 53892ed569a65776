"""A run's text records: args.txt, config.yaml, metrics.jsonl and result.json."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from runner.callbacks.base import Callback, RunInfo
from runner.callbacks.provenance import git_commit
from runner.components.text import to_text
from runner.config import files as config_files
from runner.samples import Phase
from runner.storage.files import atomic_write, write_text, writing_to

#: The version of the folder's layout and of the records in it.
FORMAT = 1


class Records(Callback):
    """Writes args.txt, config.yaml, metrics.jsonl and result.json."""

    def run_started(self, run: RunInfo) -> None:
        self._folder = run.folder
        self._metrics = run.folder / "metrics.jsonl"
        write_text(run.folder / "args.txt", _format_arguments(run.flags))
        write_text(run.folder / "config.yaml", format_config(run.config))
        if run.is_resumed:
            with atomic_write(self._metrics) as file:
                for row in read_metrics(self._metrics):
                    if row["step"] < run.first_new_step(row["phase"]):
                        file.write(json.dumps(row).encode() + b"\n")
        if Phase.TRAINING in run.phases and not run.flags["profile"]:
            self.scored(run.scores)

    def scalars_logged(
        self, phase: str, epoch: int, step: int, scalars: Mapping[str, float]
    ) -> None:
        place = {"phase": phase, "epoch": epoch, "step": step}
        row = place | {label: value for label, value in scalars.items() if label not in place}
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
        yield from filter(None, map(parse_row, lines))


def parse_row(line: str | bytes) -> dict[str, Any] | None:
    """Parse one line of metrics.jsonl, or return None if it is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    is_row = isinstance(row, dict) and "phase" in row and isinstance(row.get("step"), int)
    return row if is_row else None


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


def _format_arguments(flags: Mapping[str, Any]) -> str:
    lines = [f"{flag}: {to_text(value)}\n" for flag, value in flags.items()]
    if commit := git_commit():
        lines.append(f"git_hash: {commit}\n")
    return "".join(lines)


def _as_json(value: Any) -> Any:
    """Replace NaN and infinity by None, since JSON has neither."""
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
