"""Runs side by side: the settings that differ, the scores over seeds, and what spoils the match."""

import math
import re
import shutil
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colorama import Style
from natsort import natsorted

from runner.callbacks.screen import format_value
from runner.config.slots import slot_of
from runner.console import console
from runner.errors import UserError, format_names, nearest
from runner.storage.files import write_text
from runner.storage.tables import write_table
from runner.sweeps.axes import key_of
from runner.sweeps.runs import Run

_WIDEST_CELL = 40


@dataclass(frozen=True)
class Score:
    """One run's, or the mean and the sample standard deviation of several."""

    mean: float
    deviation: float | None = None

    def __str__(self) -> str:
        spread = [] if self.deviation is None else [format_value("", self.deviation)]
        return " ± ".join([format_value("", self.mean), *spread])


Cell = str | int | Score | None


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def show(self) -> None:
        """On its side, if it is too wide and that helps."""
        cells = [[*self.header], *([_shortened(_text(c)) for c in row] for row in self.rows)]
        lines = _aligned(cells)
        if max(map(len, lines)) >= shutil.get_terminal_size((160, 0)).columns:
            turned = _aligned([*zip(*cells, strict=True)])
            lines = min(lines, turned, key=lambda each: max(map(len, each)))
        for number, line in enumerate(lines):
            console.say(line, Style.BRIGHT * (number == 0))

    def write_csv(self, path: Path) -> None:
        """At full precision, with a column of its own for each deviation."""
        columns: list[list[Any]] = []
        for title, *cells in zip(self.header, *self.rows, strict=True):
            columns.append([title, *map(_for_csv, cells)])
            deviations = [cell.deviation if isinstance(cell, Score) else None for cell in cells]
            if any(deviation is not None for deviation in deviations):
                columns.append([f"{title} sd", *deviations])
        write_table(path, zip(*columns, strict=True))

    def write_markdown(self, path: Path, notes: Sequence[str]) -> None:
        header, *rows = ([_escaped(_text(c)) for c in row] for row in (self.header, *self.rows))
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        lines += [f"\nNote: {_escaped(note)}." for note in notes]
        write_text(path, "\n".join(lines) + "\n")


def _text(cell: Cell) -> str:
    return "-" if cell is None or cell == "" else str(cell)


def _shortened(text: str) -> str:
    """Paths differ at their ends."""
    return text if len(text) <= _WIDEST_CELL else f"...{text[3 - _WIDEST_CELL :]}"


def _aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _for_csv(cell: Cell) -> Any:
    if isinstance(cell, str) and re.fullmatch(r"-\d{1,18}(\.\d+)?(e[-+]\d+)?", cell):
        return int(cell) if cell[1:].isdecimal() else float(cell)  # which is no formula
    return cell.mean if isinstance(cell, Score) else cell


def _escaped(text: str) -> str:
    """An underscore inside a word means nothing to Markdown, and flags are full of them."""
    marks = r"[\\`*[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(marks, r"\\\g<0>", " ".join(text.split()))


@dataclass(frozen=True)
class Group:
    """Runs that differ in nothing but their seeds, with the settings that set them apart."""

    runs: Sequence[Run]
    settings: Mapping[str, str]

    @property
    def name(self) -> str:
        return self.runs[0].name + f" and {len(self.runs) - 1} more" * (len(self.runs) > 1)

    def score(self, label: str) -> Score | None:
        scores = [run.scores[label] for run in self.runs if label in run.scores]
        if not scores:
            return None
        return Score(statistics.fmean(scores), statistics.stdev(scores) if scores[1:] else None)


def differing_flags(runs: Sequence[Run]) -> list[str]:
    """A flag that only some classes have counts if it differs among those."""

    def differs(flag: str) -> bool:
        slot = slot_of(flag)
        is_extra = "." in flag or bool(slot and slot.name == flag != slot.base)
        found = {run.settings.get(flag, "none" if is_extra else None) for run in runs}
        return len(found - {None}) > 1

    return list(filter(differs, dict.fromkeys(flag for run in runs for flag in run.settings)))


def grouped(runs: Sequence[Run], flags: Sequence[str]) -> list[Group]:
    """A run without scores stays alone, and so does one that was scored on other data."""

    def settings(run: Run) -> dict[str, str]:
        return {flag: run.settings.get(flag, "") for flag in flags if flag != "seed"}

    def key(run: Run) -> Any:
        sizes = {name: data.get("samples") for name, data in run.data.items()}
        return [settings(run), sizes, None if run.scores else run.name]

    return [Group(members, settings(members[0])) for members in _sorted_into(runs, key)]


def best_first(groups: Sequence[Group]) -> list[Group]:
    """If the runs agree on their main score and on which way is better."""
    scored = [run for group in groups for run in group.runs if run.scores]
    mains, ways = {run.main for run in scored}, {run.higher_is_better for run in scored} - {None}
    if len(mains) != 1 or len(ways) != 1:
        return list(groups)
    label, sign = mains.pop() or "", -1 if ways.pop() else 1
    return sorted(groups, key=lambda g: sign * s.mean if (s := g.score(label)) else math.inf)


def score_labels(runs: Sequence[Run], wanted: Sequence[str] = ()) -> list[str]:
    """By default the main scores and the metrics that were asked for, on each set."""
    known = list(dict.fromkeys(label for run in runs for label in run.scores))
    if [*wanted] == ["all"]:
        return known
    for label in (label for label in wanted if label not in known):
        match = nearest(label, known)
        advice = f"did you mean {match}?" if match else f"they have {format_names(known) or 'none'}"
        raise UserError(f"--scores {label}: no run has such a score; {advice}")
    asked = {name for run in runs for name in (run.main, *run.metrics)}
    return [*wanted] or [label for label in known if set_and_name(label)[1] in asked]


def set_and_name(label: str) -> tuple[str, str]:
    match = re.fullmatch(r"(validation\d+)/(.*)", label)
    return (match[1], match[2]) if match else ("validation", label)


def comparison_table(groups: Sequence[Group], labels: Sequence[str]) -> Table:
    runs = [run for group in groups for run in group.runs]
    columns: dict[str, Callable[[Group], Cell]] = {}
    if len(runs) > len(groups) or "seed" in differing_flags(runs):
        columns["runs"] = lambda group: len(group.runs)
        columns["seeds"] = lambda group: _listed(r.settings.get("seed", "") for r in group.runs)
    if len({run.steps for run in runs if run.scores}) > 1:
        columns["steps"] = lambda group: _span([run.steps for run in group.runs])
    rows: list[list[Cell]] = [
        [
            group.name,
            *group.settings.values(),
            *(cell(group) for cell in columns.values()),
            *map(group.score, labels),
        ]
        for group in groups
    ]
    return Table(["run", *groups[0].settings, *columns, *labels], rows)


def caveats(groups: Sequence[Group]) -> list[str]:
    """Why the scores may not compare."""
    runs = [run for group in groups for run in group.runs if run.data]
    found = [
        f"{format_names([run.name for run in group.runs])} are averaged, but have trained for "
        "different numbers of steps"
        for group in groups
        if len({run.steps for run in group.runs}) > 1
    ]
    found += [
        f"{format_names([run.name for run in twins])} share a seed, so their spread says little"
        for group in groups
        for twins in _sorted_into(group.runs, lambda run: run.settings.get("seed", run.name))
        if len(twins) > 1
    ]
    for name in dict.fromkeys(name for run in runs for name in run.data):
        if caveat := _other_data([run for run in runs if name in run.data], name):
            found.append(caveat)
    return found


def _other_data(runs: Sequence[Run], name: str) -> str | None:
    def settings(run: Run, of_paths: bool) -> dict[str, str]:
        every = run.data[name]["settings"].items()
        return {k: v for k, v in every if _is_path(k, v) == of_paths and k in shared[_class(run)]}

    def _class(run: Run) -> str:
        return str(run.data[name]["settings"][""])

    # A flag that a later release has added is no difference.
    shared: dict[str, set[str]] = {}
    for run in runs:
        flags = {*run.data[name]["settings"]}
        shared[_class(run)] = shared.get(_class(run), flags) & flags
    has_sums = all("checksum" in run.data[name] for run in runs)
    aspects: list[tuple[str, Callable[[Run], Any]]] = [
        ("different data", lambda run: [settings(run, False), run.data[name].get("samples")]),
        (
            "data whose first samples differ, or are prepared differently",
            lambda run: has_sums and run.data[name]["checksum"],
        ),
        (
            "data in different places"
            + ", though alike in size and in the first sample" * has_sums,
            lambda run: settings(run, True),
        ),
    ]
    for what, key in aspects:
        if len(kinds := _sorted_into(runs, key)) > 1:
            told = [_described(kind, kinds, name) for kind in kinds[:5]]
            more = f"; and {len(kinds) - 5:,} more" * (len(kinds) > 5)
            which = f" as their {name}" * (name != "validation")
            return f"the runs were scored on {what}{which}: {'; '.join(told)}{more}"
    return None


def _described(kind: Sequence[Run], kinds: Sequence[Sequence[Run]], name: str) -> str:
    data, others = kind[0].data[name], [each[0].data[name]["settings"] for each in kinds]
    own = data["settings"]
    alike = [other for other in others if other[""] == own[""]]
    apart = [f"{k} {v}" for k, v in own.items() if any(o.get(k, v) != v for o in alike)]
    samples = data.get("samples")
    count = f"{samples} sample{'s' * (samples != 1)} of " if samples else ""
    details = f" ({', '.join(apart)})" * bool(apart)
    return f"{format_names([run.name for run in kind])} on {count}{own['']}{details}"


def _is_path(parameter: str, text: str) -> bool:
    return parameter == "root" or re.match(r"/|[A-Z]:\\", text) is not None


def _sorted_into(runs: Iterable[Run], key: Callable[[Run], Any]) -> list[list[Run]]:
    kinds: dict[str, list[Run]] = {}
    for run in runs:
        kinds.setdefault(key_of(key(run)), []).append(run)
    return list(kinds.values())


def _listed(seeds: Iterable[str]) -> str:
    every = natsorted(seeds)
    return " ".join(every if len(every) <= 6 else [*every[:5], "..."])


def _span(steps: Sequence[int]) -> Cell:
    return min(steps) if min(steps) == max(steps) else f"{min(steps)} to {max(steps)}"
