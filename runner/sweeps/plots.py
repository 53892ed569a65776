"""The pictures of many runs: their curves, and a sweep's scores against its values."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from runner.callbacks.plots import read_curves
from runner.errors import import_extra
from runner.storage.files import atomic_write
from runner.sweeps.axes import Axis, Range, key_of
from runner.sweeps.comparison import Group, set_and_name
from runner.sweeps.runs import as_text

if TYPE_CHECKING:  # comparing needs no Optuna
    from runner.sweeps.store import Trial

_SIGNATURE = "runner compare"
_MOST_IN_COLOUR = 10
_LONGEST_LABEL = 70


def is_ours(path: Path) -> bool:
    with suppress(OSError, ValueError), Image.open(path, formats=["PNG"]) as picture:
        return bool(picture.info.get("Software") == _SIGNATURE)
    return False


def draw_curves(groups: Sequence[Group], labels: Sequence[str], path: Path) -> bool:
    """A colour for each of the first groups, and a line for each run. False if none has curves."""
    panels: dict[str, list[tuple[int, Any]]] = {}
    for number, group in enumerate(groups):
        for run in group.runs:
            curves = read_curves(Path(run.folder, "metrics.jsonl")) if run.steps else {}
            for label in labels[:5]:
                phase, name = set_and_name(label)
                if (points := curves.get(name, {}).get(phase)) is not None:
                    panels.setdefault(f"{phase} {name}", []).append((number, points))
            # The first value of a step is what is minimised.
            for name in [name for name, by_phase in curves.items() if "training" in by_phase][:1]:
                panels.setdefault(f"training {name}", []).append((number, curves[name]["training"]))
    # Such as the error of zero flow, which is the same at every step of every run.
    flat = [t for t, lines in panels.items() if len({v for _, p in lines for v in p[:, 1]}) == 1]
    panels = {title: panels[title] for title in panels if title not in flat} or panels
    if not panels:
        return False
    drawn = sorted({number for lines in panels.values() for number, _ in lines})
    colours = {number: f"C{place}" for place, number in enumerate(drawn[:_MOST_IN_COLOUR])}
    names = [_legend_line(groups[number]) for number in colours]
    height = sum(0.25 + 0.18 * name.count("\n") for name in names)
    figure, all_axes = _figure(len(panels), extra_height=height)
    handles = {}
    for axes, (title, lines) in zip(all_axes, panels.items(), strict=True):
        for number, points in reversed(lines):  # the first on top
            marker = "." if len(points) < 50 else ""
            colour = colours.get(number, "0.8")
            (handles[number],) = axes.plot(*points.T, color=colour, marker=marker, linewidth=1.2)
        axes.set_title(title, parse_math=False)
        axes.set_xlabel("step")
        _fit_scale(axes, [value for _, points in lines for value in points[:, 1]])
    legend = figure.legend([handles[n] for n in colours], names, loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    _save(figure, path)
    return True


def draw_scores(ranked: Sequence["Trial"], varied: Sequence[Axis], label: str, path: Path) -> None:
    """Against each flag, and against the trial's number. `ranked` has the best first."""
    figure, (*all_axes, in_order) = _figure(len(varied) + 1, extra_height=0.3)
    for axes, axis in zip(all_axes, varied, strict=True):
        trials = [trial for trial in ranked if axis.flag in trial.values]
        places = [trial.values[axis.flag] for trial in trials]
        if all(type(place) in (int, float) and math.isfinite(place) for place in places):
            is_wide = bool(places) and 0 < 30 * min(places) <= max(places)
            axes.set_xscale(
                "log" if (axis.is_log if isinstance(axis, Range) else is_wide) else "linear"
            )
            axes.tick_params("x", which="minor", labelrotation=60, labelsize="small")
            if all(type(place) is int for place in places) and axes.get_xscale() == "linear":
                axes.xaxis.get_major_locator().set_params(integer=True)
        else:
            in_turn = sorted(trials, key=lambda trial: trial.number)
            choices = {key_of(t.values[axis.flag]): t.values[axis.flag] for t in in_turn}
            places = [list(choices).index(key_of(place)) for place in places]
            names = [as_text(choice)[-20:] for choice in choices.values()]
            turn = 30 * (len("".join(names)) > 36)
            axes.set_xticks(range(len(names)), names, parse_math=False, rotation=turn)
            axes.set_xlim(-0.5, max(len(names), 1) - 0.5)
        _scatter(axes, places, trials, ranked, axis.flag, label)
    _scatter(in_order, [trial.number for trial in ranked], ranked, ranked, "trial", label)
    in_order.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(*in_order.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    _save(figure, path)


def _scatter(
    axes: Any,
    places: Sequence[float],
    trials: Sequence["Trial"],
    ranked: Sequence["Trial"],
    flag: str,
    label: str,
) -> None:
    looks: dict[str, dict[str, Any]] = {
        "done": {"color": "C0", "alpha": 0.7},
        "pruned": {"color": "0.5", "marker": "x"},
        "best": {"color": "C3", "marker": "*", "s": 150},
    }
    for kind, look in looks.items():
        points = [
            (place, trial.score)
            for place, trial in zip(places, trials, strict=True)
            if kind == ("best" if trial is ranked[0] else trial.state)
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), label=kind, **look)
    if failed := [p for p, trial in zip(places, trials, strict=True) if trial.state == "failed"]:
        on_top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(failed, [1] * len(failed), "v", color="C1", label="failed", **on_top)
    axes.set_xlabel(flag, parse_math=False)
    axes.set_ylabel(label, parse_math=False)
    _fit_scale(axes, [trial.score for trial in ranked if trial.score is not None])


def _fit_scale(axes: Any, values: Sequence[float]) -> None:
    """One run that diverged must not flatten the others."""
    if 0 < 20 * min(values) < max(values):
        axes.set_yscale("log")


def _legend_line(group: Group) -> str:
    settings = ", ".join(f"{flag} {text}" for flag, text in group.settings.items() if text)
    line = group.name + f": {settings}" * bool(settings)
    return textwrap.fill(line, _LONGEST_LABEL, max_lines=3, placeholder=" ...")


def _figure(panels: int, extra_height: float) -> tuple[Any, list[Any]]:
    columns = min(panels, 2 if panels == 4 else 3)
    rows = math.ceil(panels / columns)
    size = max(4.5 * columns, 7), 3.2 * rows + extra_height
    figure = import_extra("matplotlib.figure", "plots").Figure(figsize=size, layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, number + 1) for number in range(panels)]
    for axes in all_axes:
        axes.grid(alpha=0.3)
    return figure, all_axes


def _save(figure: Any, path: Path) -> None:
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of letters that its font lacks
        kind = path.suffix[1:].lower()
        signed = {"metadata": {"Software": _SIGNATURE}} if kind == "png" else {}
        figure.savefig(file, format=kind, dpi=100, **signed)
