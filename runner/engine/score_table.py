"""The table of scores that `--evaluate` prints, with warnings about partial or seen data."""

from collections.abc import Sequence
from typing import Any

from runner.components.lookup import candidates
from runner.components.signature import summary_of
from runner.console import console, notice, warn
from runner.data.datasets import labels_of, overlap
from runner.data.streams import size_of
from runner.engine.context import Context
from runner.engine.evaluator import PassResult
from runner.hooks import DatasetHooks, hooks_of


def show_score_table(context: Context, results: Sequence[PassResult]) -> dict[str, Any]:
    """Print a column for each validation set. Return what result.json says about the sets."""
    config = context.config
    sets = {result.name: _describe_set(context, result) for result in results}
    partial = [each["dataset"] for each in sets.values() if each["samples"] != each["whole"]]
    rows = [
        ["", *(each["dataset"] for each in sets.values()), ""],
        ["samples", *(_count(each["samples"], each["whole"]) for each in sets.values()), ""],
    ]
    for label in dict.fromkeys(label for result in results for label in result.scores):
        cells = [f"{each.scores[label]:.4f}" if label in each.scores else "-" for each in results]
        metrics = [each.factory for each in candidates("metric", label, config["task"])]
        metric = config.metrics.get(label) or next(iter(metrics), None)
        meaning = "The loss." if any(label in result.losses for result in results) else ""
        rows.append([label, *cells, summary_of(metric) if metric else meaning])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    with console.section("Scores", timed=False):
        for label, *cells, meaning in rows:
            values = map(str.rjust, cells, widths[1:])
            notice("  ".join([label.ljust(widths[0]), *values, meaning]).rstrip())
    for name in partial:
        notice(f"{name} is partial: its scores are not those of the whole set")
    for each in sets.values():
        if each["seen"]:
            warn(f"these weights were trained on data in {each['dataset']}, which flatters them")
    return {"partial": bool(partial), "sets": sets}


def _describe_set(context: Context, result: PassResult) -> dict[str, Any]:
    loader = context.loaders[result.name]
    published_size = hooks_of(loader.dataset, DatasetHooks).whole_length or 0
    trained_on = [label for entry in context.state.history for label in entry.get("covers", ())]
    size = max(size_of(loader.dataset), published_size)
    # A stream that states no length, and is not read to its end, has an unknown size.
    is_unknown = not size and loader.sampler.is_limited
    return {
        "dataset": context.config[loader.slot],
        "samples": result.samples,
        "whole": None if is_unknown else max(size, result.samples),
        "seen": overlap(trained_on, labels_of([loader.dataset])),
    }


def _count(samples: int, whole: int | None) -> str:
    if whole is None:
        return f"the first {samples:,}"
    return f"{samples:,} of {whole:,}" if samples < whole else f"{samples:,}"
