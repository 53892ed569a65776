"""`runner compare`: show the settings and scores of several runs in one table."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from runner.checkpoint.run_dir import holds_training_run
from runner.comparison.show import compare_evaluations
from runner.console import notice, warn
from runner.errors import UserError
from runner.sweeps import comparison
from runner.sweeps.plots import is_our_plot, plot_curves
from runner.sweeps.runs import Run, find_runs, read_run

_DEFAULT_PLOT = Path("compare.png")
_SUFFIXES = {"csv": [".csv"], "markdown": [".md", ".markdown"], "plot": [".png", ".svg", ".pdf"]}


def compare_runs(
    folder: Path,
    *more: Path,
    scores: tuple[str, ...] = (),
    last: bool = False,
    csv: Path | None = None,
    markdown: Path | None = None,
    plot: Path | None = _DEFAULT_PLOT,
) -> None:
    """Show the settings in which runs differ, beside their scores. Runs that differ only in their
    seeds share a row, with the mean and the standard deviation. For two evaluations of one set,
    also test whether their gap is real, and draw the samples that changed most.

    Args:
        folder: A run, or a folder of runs such as a sweep's.
        more: More runs or folders.
        scores: The scores to show, or `all`. By default the runs' --metrics.
        last: Use each run's last validation, not its best.
        csv: Also write the table to this CSV file.
        markdown: Also write the table to this Markdown file.
        plot: Where to plot the runs' curves: a .png, .svg or .pdf file, or `none`. The samples go
            beside it, to <its name>-samples.png.
    """
    for (flag, suffixes), path in zip(_SUFFIXES.items(), (csv, markdown, plot), strict=True):
        if path and path.suffix.lower() not in suffixes:
            raise UserError(f"--{flag} {path}: name a file that ends in {' or '.join(suffixes)}")
    runs = _read_runs(find_runs([folder, *more]), last)
    labels = comparison.score_labels(runs, scores)
    groups = comparison.group_runs(runs, comparison.differing_flags(runs))
    table, caveats = comparison.comparison_table(groups, labels), list(comparison.caveats(groups))
    table.show()
    for caveat in caveats:
        warn(caveat)
    if csv:
        table.write_csv(csv)
    if markdown:
        table.write_markdown(markdown, caveats)
    if len(runs) == 2:
        compare_evaluations(runs, scores, plot)
    if len(runs) != 2 or any(holds_training_run(Path(run.folder)) for run in runs):
        _plot(groups, labels, plot)


def _plot(groups: Sequence[comparison.Group], labels: Sequence[str], plot: Path | None) -> None:
    if plot is _DEFAULT_PLOT and not find_spec("matplotlib"):
        notice("Install matplotlib to get their curves as well")
    elif plot is _DEFAULT_PLOT and plot.exists() and not is_our_plot(plot):
        warn(f"{plot} is some other image, so the curves are not drawn; name a file with --plot")
    elif plot:
        try:
            is_drawn = plot_curves(groups, labels, plot)
            notice(f"Their curves are in {plot}" if is_drawn else "None of them has curves to draw")
        except UserError as error:
            if plot is not _DEFAULT_PLOT:
                raise
            warn(f"{error}; name another file with --plot")


def _read_runs(folders: Sequence[Path], last: bool) -> list[Run]:
    """Read the runs, naming each by its path below their common folder. Skip damaged ones."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (keeps links)
    base = Path(os.path.commonpath([path.parent for path in paths]))
    runs, errors = [], []
    for folder, path in zip(folders, paths, strict=True):
        try:
            runs.append(read_run(folder, str(path.relative_to(base)), last))
        except UserError as error:
            errors.append(error)
    if not runs:
        raise errors[0]
    for each in errors:
        warn(f"{each}, so that run is left out")
    return runs
