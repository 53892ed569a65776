"""Plotting curves.png: losses, scores and the learning rate, to view without TensorBoard."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from runner.callbacks.base import Callback
from runner.callbacks.records import read_metrics
from runner.console import notice
from runner.errors import UserError
from runner.storage.files import atomic_write

_MAX_POINTS = 500
_SECONDS_BETWEEN_DRAWINGS = 300
_NOT_DRAWN = ("phase", "epoch", "step", "load")
_COLOURS = {"training": "C0", "validation": "C1"}


class Plots(Callback):
    """Draws curves.png from metrics.jsonl, every few minutes and at the end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._drawn = time.monotonic()
        self._can_draw = find_spec("matplotlib") is not None
        if not self._can_draw:
            notice("Install matplotlib to get curves.png as well")

    def scored(self, result: Mapping[str, Any]) -> None:
        if time.monotonic() > self._drawn + _SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def close(self) -> None:
        with suppress(UserError):  # a full disk must not hide the error that ended the run
            self._draw()

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        curves = read_curves(self._folder / "metrics.jsonl") if self._can_draw else {}
        if not curves:
            return
        from matplotlib.figure import Figure  # not pyplot, which looks for a screen

        columns = min(len(curves), 2 if len(curves) == 4 else 3)
        rows = math.ceil(len(curves) / columns)
        figure = Figure(figsize=(4.5 * columns, 3.2 * rows))
        figure.subplots_adjust(0.17 / columns, 0.16 / rows, 0.98, 1 - 0.1 / rows, 0.25, 0.4)
        for number, (label, by_phase) in enumerate(curves.items(), start=1):
            axes = figure.add_subplot(rows, columns, number, xlabel="step")
            axes.set_title(label, parse_math=False)
            for phase, points in by_phase.items():
                colour = _COLOURS.get(phase, f"C{len(axes.lines) + 2}")
                marker = "." if len(points) < 50 else ""
                axes.plot(*points.T, marker=marker, label=phase, color=colour)
            axes.grid(alpha=0.3)
            axes.legend(loc="upper right")
        with atomic_write(self._folder / "curves.png") as file:
            figure.savefig(file, format="png", dpi=100)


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


def _downsample(curve: np.ndarray) -> np.ndarray:
    parts = np.array_split(curve, min(len(curve), _MAX_POINTS))
    return np.array([part.mean(axis=0) for part in parts])
