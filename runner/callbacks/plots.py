"""Plotting curves.png: losses, scores and the learning rate, to view without TensorBoard."""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from runner.callbacks.base import Callback, RunInfo
from runner.callbacks.records import read_metrics
from runner.console import notice
from runner.errors import UserError
from runner.vision.plots import new_figure, save_figure

_MAX_POINTS, _SMOOTH_POINTS = 500, 50
_SECONDS_BETWEEN_DRAWINGS = 300
_MAX_PANELS = 18
_NOT_DRAWN = ("phase", "epoch", "step", "load", "samples_per_second")


class Plots(Callback):
    """Draws curves.png from metrics.jsonl, every few minutes and at the end."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def run_started(self, run: RunInfo) -> None:
        self._drawn, self._main_score = time.monotonic(), run.scores["main"]
        if find_spec("matplotlib"):
            self._folder = run.folder
        else:
            notice("Install matplotlib to get curves.png as well")

    def scored(self, result: Mapping[str, Any]) -> None:
        self._main_score = result["main"]
        if time.monotonic() > self._drawn + _SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def close(self) -> None:
        with suppress(UserError):  # a full disk must not hide the error that ended the run
            self._draw()

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        if self._folder and (curves := read_curves(self._folder / "metrics.jsonl")):
            figure = plot_run(curves, self._main_score)
            save_figure(figure, self._folder / "curves.png")


def plot_run(curves: Mapping[str, Mapping[str, np.ndarray]], main_score: str | None) -> Any:
    """Plot a panel for the main score and for each value that changes, with one legend below."""
    labels = [label for label in curves if label == main_score or _changes(curves[label])]
    labels = sorted(labels or curves, key=lambda label: label != main_score)[:_MAX_PANELS]
    figure, lines = new_figure(len(labels), legend_height=0.3), {}
    phases = ["training", "validation"]  # for their colours
    for axes, label in zip(figure.axes, labels, strict=True):
        for phase, points in curves[label].items():
            if phase not in phases:
                phases.append(phase)
            colour, marker = f"C{phases.index(phase)}", "." if len(points) < 50 else ""
            if phase == "training" and len(points) >= 2 * _SMOOTH_POINTS:
                axes.plot(*points.T, color=colour, linewidth=0.8, alpha=0.25)
                points = _downsample(points, _SMOOTH_POINTS)
            (lines[phase],) = axes.plot(*points.T, marker=marker, color=colour, linewidth=1.4)
        axes.set_title(label, parse_math=False)
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
        axes.sharex(figure.axes[0])
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _changes(by_phase: Mapping[str, np.ndarray]) -> bool:
    return any(not np.allclose(p[:, 1], p[0, 1], rtol=1e-9, atol=0) for p in by_phase.values())


def read_curves(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """Read metrics.jsonl as (step, value) arrays by label and phase. Downsample long curves."""
    points: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in read_metrics(path):
        for label, value in row.items():
            if label not in _NOT_DRAWN and isinstance(value, int | float):
                points[label][row["phase"]].append((row["step"], value))
    return {
        label: {phase: _downsample(np.array(curve)) for phase, curve in by_phase.items()}
        for label, by_phase in points.items()
    }


def _downsample(curve: np.ndarray, points: int = _MAX_POINTS) -> np.ndarray:
    parts = np.array_split(curve, min(len(curve), points))
    return np.array([part.mean(axis=0) for part in parts])
