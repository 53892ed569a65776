"""The sparsification plot, which shows how well a confidence finds a flow's errors."""

from importlib.util import find_spec
from pathlib import Path

from torch import Tensor

from runner import new_figure, notice, save_figure, write_table
from runner_flow.confidence import REMOVED_FRACTIONS


def write_sparsification(folder: Path, curves: Tensor) -> None:
    """Write the two curves of `Pixels.sparsification` as a table, and as a plot if possible."""
    rows = zip(REMOVED_FRACTIONS.tolist(), *curves.tolist(), strict=True)
    write_table(folder / "sparsification.csv", [("removed", "by_confidence", "oracle"), *rows])
    if not find_spec("matplotlib"):
        notice("Install matplotlib to get sparsification.png as well")
        return
    removed, (by_confidence, oracle) = REMOVED_FRACTIONS.numpy(), curves.numpy()
    figure = new_figure(1, legend_height=1)
    (axes,) = figure.axes
    axes.plot(removed, by_confidence, label="least confident first")
    axes.plot(removed, oracle, "--", color="black", label="oracle: largest errors first")
    area = f"AUSE {(by_confidence - oracle).mean():.3f}"
    axes.fill_between(removed, by_confidence, oracle, alpha=0.2, label=area)
    axes.set(xlabel="fraction of the pixels removed", ylabel="EPE of the rest, relative to all")
    axes.set(xlim=(0, 1), ylim=(0, None), title="Sparsification, mean over the pairs")
    axes.legend()
    save_figure(figure, folder / "sparsification.png")
