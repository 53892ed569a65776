"""Plots of many runs: their learning curves, and a sweep's scores against the varied flags."""

import math
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from runner.callbacks.plots import read_curves
from runner.sweeps.axes import Axis, Range, is_number, json_key
from runner.sweeps.comparison import Group, split_label
from runner.sweeps.runs import as_text
from runner.vision.plots import new_figure, save_figure

if TYPE_CHECKING:  # `runner compare` must work without Optuna
    from runner.sweeps.store import Trial

#: The mark in the PNG files of `runner compare` and `runner sweep`, which may overwrite them.
SOFTWARE = "runner compare"
_MAX_COLOURS = 10
_MARKER_STYLES: dict[str, dict[str, Any]] = {
    "done": {"color": "C0", "alpha": 0.7},
    "pruned": {"color": "0.5", "marker": "x"},
    "best": {"color": "C3", "marker": "*", "s": 150},
}


def is_our_plot(path: Path) -> bool:
    """Return whether a PNG file has the mark of `runner compare`, and so is safe to overwrite."""
    with suppress(OSError, ValueError), Image.open(path, formats=["PNG"]) as image:
        return bool(image.info.get("Software") == SOFTWARE)
    return False


def plot_curves(groups: Sequence[Group], labels: Sequence[str], path: Path) -> bool:
    """Plot each run's learning curves, coloured by group. Return False if there are none."""
    panels: dict[str, list[tuple[int, Any]]] = {}
    for number, group in enumerate(groups):
        for run in group.runs:
            curves = read_curves(Path(run.folder, "metrics.jsonl")) if run.steps else {}
            # The first value that a training step logs is the loss that is minimized.
            losses = [("training", name) for name in curves if "training" in curves[name]]
            if not losses:  # An evaluation has only one point.
                continue
            for phase, name in [*map(split_label, labels[:5]), losses[0]]:
                if (points := curves.get(name, {}).get(phase)) is not None:
                    panels.setdefault(f"{phase} {name}", []).append((number, points))
    # Leave out constants, such as the error of zero flow, unless there is nothing else.
    flat = [t for t, lines in panels.items() if len({v for _, p in lines for v in p[:, 1]}) == 1]
    panels = {title: panels[title] for title in panels if title not in flat} or panels
    if not panels:
        return False
    drawn = sorted({number for lines in panels.values() for number, _ in lines})
    colours = {number: f"C{index}" for index, number in enumerate(drawn[:_MAX_COLOURS])}
    names = [_legend_label(groups[number]) for number in colours]
    figure = new_figure(len(panels), legend_height=sum(0.25 + 0.18 * n.count("\n") for n in names))
    handles = {}
    for ax, (title, lines) in zip(figure.axes, panels.items(), strict=True):
        for number, points in reversed(lines):  # the first group is drawn last, on top
            colour, marker = colours.get(number, "0.8"), "." if len(points) < 50 else ""
            (handles[number],) = ax.plot(*points.T, color=colour, marker=marker, linewidth=1.2)
        ax.set_title(title, parse_math=False)
        ax.set_xlabel("step")
        _choose_yscale(ax, [value for _, points in lines for value in points[:, 1]])
    legend = figure.legend([handles[n] for n in colours], names, loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    save_figure(figure, path, SOFTWARE)
    return True


def plot_scores(ranked: Sequence["Trial"], varied: Sequence[Axis], label: str, path: Path) -> None:
    """Plot the score against each varied flag and against the trial's number."""
    figure = new_figure(len(varied) + 1, legend_height=0.3)
    *flag_panels, number_panel = figure.axes

    def scatter(ax: Any, xs: Sequence[float], trials: Sequence["Trial"], xlabel: str) -> None:
        kinds = ["best" if trial is ranked[0] else trial.state for trial in trials]
        for kind, style in _MARKER_STYLES.items():
            if points := [(xs[i], trials[i].score) for i in range(len(xs)) if kinds[i] == kind]:
                ax.scatter(*zip(*points, strict=True), label=kind, **style)
        if failed := [x for x, kind in zip(xs, kinds, strict=True) if kind == "failed"]:
            at_top = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(failed, [1] * len(failed), "v", color="C1", label="failed", **at_top)
        ax.set_xlabel(xlabel, parse_math=False)
        ax.set_ylabel(label, parse_math=False)
        _choose_yscale(ax, [trial.score for trial in ranked if trial.score is not None])

    for ax, axis in zip(flag_panels, varied, strict=True):
        trials = [trial for trial in ranked if axis.flag in trial.values]
        scatter(ax, _set_up_x_axis(ax, axis, trials), trials, axis.flag)
    scatter(number_panel, [trial.number for trial in ranked], ranked, "trial")
    number_panel.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(*number_panel.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    save_figure(figure, path, SOFTWARE)


def _set_up_x_axis(ax: Any, axis: Axis, trials: Sequence["Trial"]) -> list[float]:
    """Make the x axis numeric or categorical, and return each trial's position on it."""
    values = [trial.values[axis.flag] for trial in trials]
    if all(is_number(value) and math.isfinite(value) for value in values):
        is_wide = bool(values) and 0 < 30 * min(values) <= max(values)
        is_log = axis.is_log if isinstance(axis, Range) else is_wide
        ax.set_xscale("log" if is_log else "linear")
        ax.tick_params("x", which="minor", labelrotation=60, labelsize="small")
        if not is_log and all(type(value) is int for value in values):
            ax.xaxis.get_major_locator().set_params(integer=True)
        return values
    in_order = [trial.values[axis.flag] for trial in sorted(trials, key=lambda t: t.number)]
    names = {json_key(value): as_text(value)[-20:] for value in in_order}
    rotation = 30 if len("".join(names.values())) > 36 else 0
    ax.set_xticks(range(len(names)), names.values(), parse_math=False, rotation=rotation)
    ax.set_xlim(-0.5, len(names) - 0.5)
    return [list(names).index(json_key(value)) for value in values]


def _choose_yscale(ax: Any, values: Sequence[float]) -> None:
    if 0 < 20 * min(values) < max(values):  # one run that diverged must not flatten the others
        ax.set_yscale("log")


def _legend_label(group: Group) -> str:
    settings = ", ".join(f"{flag} {text}" for flag, text in group.settings.items() if text)
    label = f"{group.name}: {settings}" if settings else group.name
    return textwrap.fill(label, width=70, max_lines=3, placeholder=" ...")
