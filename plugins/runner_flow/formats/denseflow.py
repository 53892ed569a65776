"""denseflow's format for action recognition: u and v as two grey JPEGs, from -bound to bound."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runner import warn, write_image
from runner_flow.formats.frames import read_frame


def paths(folder: Path, name: str) -> list[Path]:
    """Return the files of u and v."""
    return [folder / f"flow_{axis}_{name}.jpg" for axis in "xy"]


def write(files: Sequence[Path], flow: np.ndarray, bound: float) -> None:
    """Save 2×H×W flow. Unknown vectors become zero."""
    if (np.abs(flow) > bound).mean() > 0.01:
        warn(f"some flow is longer than --bound {bound:g}, and is clipped")
    levels = np.rint(255 * (np.nan_to_num(flow).clip(-bound, bound) + bound) / (2 * bound))
    for path, component in zip(files, levels.astype(np.uint8), strict=True):
        write_image(path, component)


def read(files: Sequence[Path], bound: float) -> np.ndarray:
    levels = np.stack([read_frame(path)[0] for path in files])
    return levels * np.float32(2 * bound / 255) - np.float32(bound)
