"""Printing and drawing the comparison of two evaluations."""

from collections.abc import Sequence
from pathlib import Path

from runner.callbacks.screen import format_table, format_value
from runner.comparison import paired
from runner.comparison.bootstrap import RESAMPLES
from runner.comparison.paired import Evaluation
from runner.comparison.side_by_side import draw_side_by_side
from runner.console import console, notice, warn
from runner.errors import UserError, describe_exception, pluralize
from runner.reports.report import short_path
from runner.sweeps.plots import SOFTWARE, is_our_plot
from runner.sweeps.runs import Run
from runner.vision.images import write_image

_SAMPLES_SHOWN = 3


def compare_evaluations(runs: Sequence[Run], scores: Sequence[str], plot: Path | None) -> None:
    """Test the gaps between two runs on each set that both were evaluated on."""
    first, second = map(paired.evaluation_in, runs)
    if not (first and second):
        notice("To test whether the gap is real, run --evaluate on both, and compare again")
        return
    for pair in paired.evaluations_of_same_sets(first, second):
        dataset = first.data.get(pair[0].set_name, {}).get("settings", {}).get("", pair[0].set_name)
        samples = pluralize(len(pair[0].table.indices), "sample")
        with console.section(f"{second.name} minus {first.name} on {dataset}, {samples}", False):
            _show_gaps(pair, scores)
            for caveat in paired.caveats(*pair):
                warn(f"the gap may not be the models' alone: {caveat}")
            captions = _show_changes(pair)
            if plot and captions:
                number = pair[0].set_name.removeprefix("validation")
                _draw(pair, captions, dataset, plot.with_name(f"{plot.stem}-samples{number}.png"))


def _show_gaps(pair: Sequence[Evaluation], scores: Sequence[str]) -> None:
    first, second = pair
    labels = [label.rpartition("/")[2] for label in scores] or [*first.run.metrics]
    if "all" in scores or not labels:
        labels = [*first.scores()]
    names, samples = [each.run.name for each in pair], len(first.table.indices)
    rows = [["", *names, "difference", "95 % interval", ""]]
    if not (gaps := paired.measure_gaps(first, second, list(dict.fromkeys(labels)))):
        return notice("They have no score in common; evaluate both with the same --metrics")
    for gap in gaps:
        ends = gap.interval
        interval = f"{_signed(ends.low)} to {_signed(ends.high)}" if ends else "-"
        values = [format_value(gap.label, value) for value in (gap.first, gap.second)]
        difference = _signed(gap.second - gap.first)
        rows.append([gap.label, *values, difference, interval, gap.verdict(names, samples)])
    for line in format_table(rows):
        notice(line)
    notice(f"The intervals are from {RESAMPLES:,} draws of the samples, the same for both models")


def _signed(value: float) -> str:
    return f"{value:+.4g}" if value else "0"


def _show_changes(pair: Sequence[Evaluation]) -> dict[int, str]:
    """Print the samples that changed most, and return a caption for each by its index."""
    first, second = (each.table for each in pair)
    label, captions = first.ranked_by, {}
    changes = paired.largest_changes(first, second, _SAMPLES_SHOWN)
    for verb, rows in zip(("gained", "lost"), changes, strict=True):
        if rows:
            notice(f"{pair[1].run.name} {verb} most, by {label}, on")
        for row in rows:
            name = short_path(first.names[row])
            values = f"{first.values[label][row]:.4g} to {second.values[label][row]:.4g}"
            notice(f"  {name}: {values}")
            captions[first.indices[row]] = f"{name}\n{verb}: {label} {values}"
    return captions


def _draw(pair: Sequence[Evaluation], captions: dict[int, str], dataset: str, path: Path) -> None:
    if path.exists() and not is_our_plot(path):
        warn(f"{path} is some other image, so the samples are not drawn; name a file with --plot")
        return
    title = f"{dataset}: from {pair[0].run.name} to {pair[1].run.name}"
    try:
        if (page := draw_side_by_side(pair, captions, title)) is not None:
            write_image(path, page, SOFTWARE)
            notice(f"They are drawn side by side in {path}")
    except Exception as error:  # The numbers stand, even if the models no longer run.
        cause = error if isinstance(error, UserError) else describe_exception(error)
        warn(f"the samples are not drawn: {cause}")
