"""What `--evaluate` says of its scores: a table, and whether they can be taken at face value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.components.lookup import candidates
from runner.components.signature import summary_of
from runner.config.config import Config
from runner.console import console, notice, warn
from runner.data.datasets import labels_of, overlap


@dataclass(frozen=True)
class Scored:
    """One validation set.

    Args:
        samples: How many were scored.
        whole: How many the published set has, or else this copy.
        seen: Whether the weights are known to have been trained on some of it.
    """

    dataset: str
    samples: int
    whole: int
    seen: bool

    @classmethod
    def of(
        cls, name: str, dataset: Any, samples: int, history: Sequence[Mapping[str, Any]]
    ) -> "Scored":
        whole = max(len(dataset), getattr(dataset, "whole_length", None) or 0)
        trained_on = [label for entry in history for label in entry.get("covers", ())]
        return cls(name, samples, whole, overlap(trained_on, labels_of([dataset])))

    @property
    def is_partial(self) -> bool:
        return self.samples < self.whole


def show_table(config: Config, columns: Sequence[tuple[Scored, Mapping[str, float]]]) -> None:
    sets = [scored for scored, _ in columns]
    rows = [
        ["", *(scored.dataset for scored in sets), ""],
        ["samples", *map(_count, sets), ""],
    ]
    for label in dict.fromkeys(label for _, scores in columns for label in scores):
        cells = [f"{scores[label]:.4f}" if label in scores else "-" for _, scores in columns]
        metrics = [each.factory for each in candidates("metric", label, config["task"])]
        metric = config.metrics.get(label) or next(iter(metrics), None)
        rows.append([label, *cells, summary_of(metric) if metric else "The loss."])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    with console.section("Scores", timed=False):
        for label, *cells, meaning in rows:
            values = map(str.rjust, cells, widths[1:])
            notice("  ".join([label.ljust(widths[0]), *values, meaning]).rstrip())
    for scored in sets:
        if scored.is_partial:
            notice(f"{scored.dataset} is partial: its scores are not those of the whole set")
        if scored.seen:
            warn(f"these weights were trained on data in {scored.dataset}, which flatters them")


def _count(scored: Scored) -> str:
    return f"{scored.samples:,}" + f" of {scored.whole:,}" * scored.is_partial
