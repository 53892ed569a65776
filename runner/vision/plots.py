"""Creating and saving Matplotlib figures, without pyplot, which looks for a screen."""

import math
import warnings
from pathlib import Path
from typing import Any

from runner.errors import import_extra
from runner.storage.files import atomic_write


def new_figure(panels: int, legend_height: float = 0) -> Any:
    """Create a Matplotlib figure with a grid of panels, and room for a legend in inches below."""
    columns = min(panels, 2 if panels == 4 else 3)
    rows = math.ceil(panels / columns)
    size = max(4.5 * columns, 7), 3.2 * rows + legend_height
    figure = import_extra("matplotlib.figure", "plots").Figure(figsize=size, layout="constrained")
    for number in range(panels):
        figure.add_subplot(rows, columns, number + 1).grid(alpha=0.3)
    return figure


def save_figure(figure: Any, path: Path, software: str = "runner") -> None:
    """Save a Matplotlib figure as PNG, SVG or PDF. A PNG names `software` as its maker."""
    kind = path.suffix[1:].lower()
    metadata = {"Software": software} if kind == "png" else None
    # Matplotlib warns of every letter that its font lacks.
    with atomic_write(path) as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(file, format=kind, dpi=150, metadata=metadata)
