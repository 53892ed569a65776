"""`runner compare`."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from runner.cli.commands import call_with
from runner.console import notice, warn
from runner.errors import UserError
from runner.sweeps import comparison
from runner.sweeps.plots import draw_curves, is_ours
from runner.sweeps.runs import Run, find_runs, read_run

_PICTURE = Path("compare.png")


def compare(arguments: Sequence[str]) -> None:
    call_with(arguments, "compare", compare_runs)


def compare_runs(
    folder: Path,
    *more: Path,
    scores: tuple[str, ...] = (),
    last: bool = False,
    csv: Path | None = None,
    markdown: Path | None = None,
    plot: Path | None = _PICTURE,
) -> None:
    """Show the settings in which runs differ, beside their scores. Runs that differ only in their
    seeds share a row, with the mean and the standard deviation.

    Args:
        folder: A run, or a folder of runs such as a sweep's.
        more: Others.
        scores: Which to show, or `all`. By default the runs' --metrics.
        last: Take each run's last validation rather than its best.
        csv: Also write the table to this file.
        markdown: Likewise.
        plot: The picture of their curves: a .png, .svg or .pdf, or `none`.
    """
    _check_outputs({"csv": csv, "markdown": markdown, "plot": plot})
    runs = _read(find_runs([folder, *more]), last)
    labels = comparison.score_labels(runs, scores)
    groups = comparison.best_first(comparison.grouped(runs, comparison.differing_flags(runs)))
    table, caveats = comparison.comparison_table(groups, labels), comparison.caveats(groups)
    table.show()
    for caveat in caveats:
        warn(caveat)
    if csv:
        table.write_csv(csv)
    if markdown:
        table.write_markdown(markdown, caveats)
    if plot is _PICTURE and not find_spec("matplotlib"):
        notice("Install matplotlib to get their curves as well")
    elif plot is _PICTURE and plot.exists() and not is_ours(plot):
        warn(f"{plot} is some other picture, so the curves are not drawn; name a file with --plot")
    elif plot:
        _draw(groups, labels, plot)


def _check_outputs(outputs: dict[str, Path | None]) -> None:
    endings = {"csv": (".csv",), "markdown": (".md", ".markdown"), "plot": (".png", ".svg", ".pdf")}
    for flag, path in outputs.items():
        if path and path.suffix.lower() not in endings[flag]:
            raise UserError(
                f"--{flag} {path}: name a file that ends in {' or '.join(endings[flag])}"
            )


def _read(folders: Sequence[Path], last: bool) -> list[Run]:
    """Each is named by what sets its path apart. One damaged run does not hide the others."""
    places = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (keeps links)
    base = Path(os.path.commonpath([place.parent for place in places]))
    runs, faults = [], []
    for folder, place in zip(folders, places, strict=True):
        try:
            runs.append(read_run(folder, str(place.relative_to(base)), last))
        except UserError as error:
            faults.append(error)
    if not runs:
        raise faults[0]
    for fault in faults:
        warn(f"{fault}, so that run is left out")
    return runs


def _draw(groups: Sequence[comparison.Group], labels: Sequence[str], path: Path) -> None:
    try:
        is_drawn = draw_curves(groups, labels, path)
    except UserError as error:
        if path is not _PICTURE:
            raise
        warn(f"{error}; name another file with --plot")
    else:
        notice(f"Their curves are in {path}" if is_drawn else "None of them has curves to draw")
