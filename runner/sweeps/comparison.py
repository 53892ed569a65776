"""Comparing runs: a table of the settings that differ and of the scores, averaged over seeds."""

import math
import re
import shutil
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colorama import Style
from natsort import natsorted

from runner.callbacks.screen import format_value
from runner.config.slots import slot_of
from runner.console import console
from runner.errors import UserError, format_names, nearest, pluralize
from runner.storage.files import write_text
from runner.storage.tables import write_table
from runner.sweeps.axes import json_key
from runner.sweeps.runs import Run

_MAX_CELL_WIDTH = 40


@dataclass(frozen=True)
class Score:
    """One run's score, or the mean and the sample standard deviation of several."""

    mean: float
    std: float | None = None

    def __str__(self) -> str:
        return " ± ".join(format_value("", x) for x in (self.mean, self.std) if x is not None)


class Table:
    """A table that is built column by column, for the screen, CSV or Markdown."""

    def __init__(self) -> None:
        self._columns: list[list[Any]] = []  # each starts with its title

    def add_column(self, title: str, cells: Iterable[str | int | Score | None]) -> None:
        self._columns.append([title, *cells])

    def show(self) -> None:
        """Print the table, transposed if it is too wide for the terminal and that helps."""
        columns = [[title, *map(_shorten, cells)] for title, *cells in self._text_columns()]
        lines = _align(columns)
        if max(map(len, lines)) >= shutil.get_terminal_size((160, 0)).columns:
            transposed = _align(list(zip(*columns, strict=True)))
            lines = min(lines, transposed, key=lambda each: max(map(len, each)))
        console.print(lines[0], Style.BRIGHT)
        for line in lines[1:]:
            console.print(line)

    def write_csv(self, path: Path) -> None:
        """Write the table at full precision, with standard deviations in their own columns."""
        columns = []
        for title, *cells in self._columns:
            columns.append([title, *map(_csv_value, cells)])
            stds = [cell.std if isinstance(cell, Score) else None for cell in cells]
            if any(std is not None for std in stds):
                columns.append([f"{title} sd", *stds])
        write_table(path, zip(*columns, strict=True))

    def write_markdown(self, path: Path, notes: Sequence[str]) -> None:
        columns = [[title, "---", *cells] for title, *cells in self._text_columns()]
        lines = [f"| {' | '.join(map(_escape, row))} |" for row in zip(*columns, strict=True)]
        lines += [f"\nNote: {_escape(note)}." for note in notes]
        write_text(path, "\n".join(lines) + "\n")

    def _text_columns(self) -> list[list[str]]:
        return [["-" if cell in (None, "") else str(cell) for cell in c] for c in self._columns]


def _shorten(text: str) -> str:
    """Cut off the start of a long cell, since paths differ at their ends."""
    return text if len(text) <= _MAX_CELL_WIDTH else f"...{text[3 - _MAX_CELL_WIDTH :]}"


def _align(columns: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]


def _csv_value(cell: Any) -> Any:
    if isinstance(cell, str) and re.fullmatch(r"-\d{1,18}(\.\d+)?(e[-+]\d+)?", cell):
        return int(cell) if cell[1:].isdecimal() else float(cell)  # as text it would be escaped
    return cell.mean if isinstance(cell, Score) else cell


def _escape(text: str) -> str:
    """Escape Markdown characters. Underscores inside words, as in flag names, need no escape."""
    special = r"[\\`*[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seeds. `settings` has the flags that vary between groups."""

    runs: Sequence[Run]
    settings: Mapping[str, str]

    @property
    def name(self) -> str:
        first, *others = self.runs
        return f"{first.name} and {len(others)} more" if others else first.name

    def score(self, label: str) -> Score | None:
        scores = [run.scores[label] for run in self.runs if label in run.scores]
        std = statistics.stdev(scores) if len(scores) > 1 else None
        return Score(statistics.fmean(scores), std) if scores else None


def differing_flags(runs: Sequence[Run]) -> list[str]:
    """Return the flags whose values differ between runs. Most are ignored where they are absent."""

    def differs(flag: str) -> bool:
        slot = slot_of(flag)
        # A stage's flag or a numbered slot also differs if some runs lack it.
        is_optional = "." in flag or bool(slot and slot.name == flag != slot.base)
        values = {run.settings.get(flag, "none" if is_optional else None) for run in runs}
        return len(values - {None}) > 1

    return list(filter(differs, dict.fromkeys(flag for run in runs for flag in run.settings)))


def group_runs(runs: Sequence[Run], flags: Sequence[str]) -> list[Group]:
    """Group runs that differ only in their seeds. Sort best first if all have one main score."""

    def settings(run: Run) -> dict[str, str]:
        return {flag: run.settings.get(flag, "") for flag in flags if flag != "seed"}

    def key(run: Run) -> Any:  # a run without scores, or scored on other data, stays alone
        sizes = {name: data.get("samples") for name, data in run.data.items()}
        return [settings(run), sizes, None if run.scores else run.name]

    groups = [Group(members, settings(members[0])) for members in _partition(runs, key)]
    labels = {run.main for run in runs if run.scores}
    directions = {run.higher_is_better for run in runs if run.scores} - {None}
    if len(labels) == len(directions) == 1:
        label, sign = labels.pop() or "", -1 if directions.pop() else 1
        groups.sort(key=lambda g: sign * score.mean if (score := g.score(label)) else math.inf)
    return groups


def score_labels(runs: Sequence[Run], wanted: Sequence[str] = ()) -> list[str]:
    """Return the score labels to show: `wanted`, or else the main score and --metrics."""
    known = list(dict.fromkeys(label for run in runs for label in run.scores))
    if list(wanted) == ["all"]:
        return known
    if missing := [label for label in wanted if label not in known]:
        match = nearest(missing[0], known)
        advice = f"did you mean {match}?" if match else f"they have {format_names(known) or 'none'}"
        raise UserError(f"--scores {missing[0]}: no run has such a score; {advice}")
    default = {name for run in runs for name in (run.main, *run.metrics)}
    return list(wanted) or [label for label in known if split_label(label)[1] in default]


def split_label(label: str) -> tuple[str, str]:
    """Split a score's label, such as "validation2/EPE", into its dataset and its name."""
    match = re.fullmatch(r"(validation\d+)/(.*)", label)
    return (match[1], match[2]) if match else ("validation", label)


def comparison_table(groups: Sequence[Group], labels: Sequence[str]) -> Table:
    """Build the comparison table: one row for each group, with its settings and scores."""
    runs, table = [run for group in groups for run in group.runs], Table()
    table.add_column("run", [group.name for group in groups])
    for flag in groups[0].settings:
        table.add_column(flag, [group.settings[flag] for group in groups])
    if len(runs) > len(groups) or "seed" in differing_flags(runs):
        table.add_column("runs", [len(group.runs) for group in groups])
        table.add_column("seeds", map(_format_seeds, groups))
    if len({run.steps for run in runs if run.scores}) > 1:
        table.add_column("steps", map(_format_steps, groups))
    for label in labels:
        table.add_column(label, [group.score(label) for group in groups])
    return table


def _format_seeds(group: Group) -> str:
    seeds = natsorted(run.settings.get("seed", "") for run in group.runs)
    return " ".join(seeds if len(seeds) <= 6 else [*seeds[:5], "..."])


def _format_steps(group: Group) -> str:
    steps = [run.steps for run in group.runs]
    return str(steps[0]) if min(steps) == max(steps) else f"{min(steps)} to {max(steps)}"


def caveats(groups: Sequence[Group]) -> Iterator[str]:
    """Yield a warning for each reason why the scores may not be comparable."""
    for group in groups:
        if len({run.steps for run in group.runs}) > 1:
            yield f"{_names(group.runs)} are averaged, but trained for different numbers of steps"
        for same_seed in _partition(group.runs, lambda run: run.settings.get("seed", run.name)):
            if len(same_seed) > 1:
                yield f"{_names(same_seed)} share a seed, so their spread says little"
    runs = [run for group in groups for run in group.runs]
    for name in dict.fromkeys(name for run in runs for name in run.data):
        if caveat := _data_caveat([run for run in runs if name in run.data], name):
            yield caveat


def _data_caveat(runs: Sequence[Run], name: str) -> str | None:
    """Describe how the dataset `name`, such as "validation2", differs between the runs."""
    all_settings = [run.data[name]["settings"] for run in runs]  # the key "" holds the class
    # Only flags that all runs of a class have count: a later release may have added some.
    shared: dict[str, set[str]] = {}
    for each in all_settings:
        shared[each[""]] = shared.get(each[""], set(each)) & set(each)

    def settings(run: Run, paths: bool) -> dict[str, str]:
        own = run.data[name]["settings"]
        return {flag: own[flag] for flag in shared[own[""]] if _is_path(flag, own[flag]) == paths}

    def describe(kind: Sequence[Run]) -> str:
        own, samples = kind[0].data[name]["settings"], kind[0].data[name].get("samples")
        others = [each[0].data[name]["settings"] for each in kinds]
        others = [other for other in others if other[""] == own[""]]
        text = f"{pluralize(samples, 'sample')} of {own['']}" if samples else own[""]
        if details := [f"{k} {v}" for k, v in own.items() if any(o.get(k, v) != v for o in others)]:
            text += f" ({', '.join(details)})"
        return f"{_names(kind)} on {text}"

    what = "different data"
    kinds = _partition(runs, lambda run: [settings(run, False), run.data[name].get("samples")])
    has_checksums = all("checksum" in run.data[name] for run in runs)
    if len(kinds) == 1 and has_checksums:
        what = "data whose first samples differ, or are prepared differently"
        kinds = _partition(runs, lambda run: run.data[name]["checksum"])
    if len(kinds) == 1:
        what = "data in different places"
        if has_checksums:
            what += ", though alike in size and in the first sample"
        kinds = _partition(runs, lambda run: settings(run, True))
    if len(kinds) == 1:
        return None
    if name != "validation":
        what += f" as their {name}"
    more = f"; and {len(kinds) - 5:,} more" if len(kinds) > 5 else ""
    return f"the runs were scored on {what}: {'; '.join(map(describe, kinds[:5]))}{more}"


def _is_path(parameter: str, text: str) -> bool:
    return parameter == "root" or re.match(r"/|[A-Z]:\\", text) is not None


def _names(runs: Sequence[Run]) -> str:
    return format_names([run.name for run in runs])


def _partition(runs: Iterable[Run], key: Callable[[Run], Any]) -> list[list[Run]]:
    parts: dict[str, list[Run]] = {}
    for run in runs:
        parts.setdefault(json_key(key(run)), []).append(run)
    return list(parts.values())
