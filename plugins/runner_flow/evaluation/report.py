"""The flow report of `--evaluate`: all metrics, a CSV row per pair, and the worst pairs' images."""

import math
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from runner import Batch, SampleScores, warn, write_table
from runner_flow.evaluation.sparsification import write_sparsification
from runner_flow.evaluation.writer import frame_names
from runner_flow.formats import write_image
from runner_flow.metrics import METRICS, Pixels
from runner_flow.viz.errors import failure_page


class FlowReport:
    """Accumulates every flow metric, per pair and in total, and keeps the worst pairs."""

    def __init__(self, worst_pairs: int) -> None:
        self._totals = {name: metric() for name, metric in METRICS.items()}
        self._rows: dict[int, dict[str, float | None]] = {}
        self._weighted: dict[int, dict[str, tuple[float, int] | None]] = {}
        self._worst: dict[int, tuple[Tensor, Batch]] = {}
        self._curves: dict[int, Tensor] = {}
        self._worst_pairs, self._with_occlusions = worst_pairs, 0

    def update(self, prediction: Tensor, batch: Batch) -> None:
        for row, index in enumerate(batch.indices):
            pixels = Pixels.from_batch(prediction, batch, row)
            self._with_occlusions += pixels.occluded is not None
            scores = self._rows[index] = {"valid_pixels": len(pixels.error)}
            self._weighted[index] = {}
            for name, metric in METRICS.items():
                pair_metric = metric()
                pair_metric.add(pixels)
                self._totals[name].merge(pair_metric)
                scores[name] = pair_metric.compute()
                self._weighted[index][name] = pair_metric.with_weight()
            if pixels.sparsification is not None:
                self._curves[index] = pixels.sparsification
            if len(pixels.error) and index in self._worst_of([*self._worst, index]):
                self._keep_worst(self._worst | {index: _copy_row(prediction, batch, row)})

    def merge(self, other: Self) -> None:
        for name, total in self._totals.items():
            total.merge(other._totals[name])
        self._rows |= other._rows
        self._curves |= other._curves
        self._with_occlusions += other._with_occlusions
        self._weighted |= other._weighted
        self._keep_worst(self._worst | other._worst)

    def finish(self, folder: Path, dataset: Any) -> None:
        """Write pairs.csv, the sparsification plot, and an image for each of the worst pairs."""
        rows = [(i, *frame_names(dataset, i), *self._rows[i].values()) for i in sorted(self._rows)]
        if 0 < self._with_occlusions < len(rows):
            warn(
                f"only {self._with_occlusions:,} of {len(rows):,} pairs have an occlusion mask; "
                "EPE_matched and EPE_unmatched cover only those"
            )
        header = ("index", "frame1", "frame2", "valid_pixels", *METRICS)
        write_table(folder / "pairs.csv", [header, *rows])
        if self._curves:
            curves = [self._curves[index] for index in sorted(self._curves)]
            write_sparsification(folder, torch.stack(curves).mean(0))
        for rank, (index, pair) in enumerate(self._worst.items(), start=1):
            name = "/".join(Path(frame_names(dataset, index)[0]).parts[-2:]) or f"pair {index}"
            page = failure_page(*pair, f"{name}: EPE {self._rows[index]['EPE']:.3f} px")
            write_image(folder / f"worst-{rank}-pair-{index:06d}.png", page)

    def sample_scores(self) -> SampleScores:
        return SampleScores(self._weighted, "EPE", higher_is_better=False)

    def scores(self) -> dict[str, float]:
        computed = {name: total.compute() for name, total in self._totals.items()}
        return {name: score for name, score in computed.items() if score is not None}

    def _worst_of(self, indices: list[int]) -> list[int]:
        """Return the pair indices with the highest EPE, the worst first. NaN counts as infinite."""

        def sort_key(index: int) -> tuple[float, int]:
            error = self._rows[index]["EPE"] or 0
            return math.inf if math.isnan(error) else error, -index

        return sorted(indices, key=sort_key, reverse=True)[: self._worst_pairs]

    def _keep_worst(self, pairs: dict[int, tuple[Tensor, Batch]]) -> None:
        self._worst = {index: pairs[index] for index in self._worst_of([*pairs])}


def _copy_row(prediction: Tensor, batch: Batch, row: int) -> tuple[Tensor, Batch]:
    """Copy what a pair's page shows to the CPU, as a batch of one."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor[row : row + 1].to("cpu", copy=True)

    masks = {k: copy(mask).bool() for k, mask in batch.extras.items() if k in ("valid", "occluded")}
    return copy(prediction), Batch(copy(batch.inputs), copy(batch.target), masks, [0])
