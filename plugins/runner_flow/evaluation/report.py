"""The flow report of `--evaluate`: all metrics, a CSV row per pair, and the worst pairs' images."""

import math
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from runner import Batch, warn, write_table
from runner_flow.evaluation.writer import frame_names
from runner_flow.formats import write_image
from runner_flow.metrics import METRICS, Pixels
from runner_flow.viz.previews import image_grid, previews

_MAX_IMAGE_WIDTH = 1280


class FlowReport:
    """Accumulates every flow metric, per pair and in total, and previews of the worst pairs."""

    def __init__(self, worst_pairs: int) -> None:
        self._totals = {name: metric() for name, metric in METRICS.items()}
        self._rows: dict[int, dict[str, float | None]] = {}
        self._previews: dict[int, dict[str, np.ndarray]] = {}
        self._worst_pairs, self._with_occlusions = worst_pairs, 0

    def update(self, prediction: Tensor, batch: Batch) -> None:
        for row, index in enumerate(batch.indices):
            pixels = Pixels.from_batch(prediction, batch, row)
            self._with_occlusions += pixels.occluded is not None
            scores = self._rows[index] = {"valid_pixels": len(pixels.error)}
            for name, metric in METRICS.items():
                pair_metric = metric()
                pair_metric.add(pixels)
                self._totals[name].merge(pair_metric)
                scores[name] = pair_metric.compute()
            if len(pixels.error) and index in self._worst_of([*self._previews, index]):
                max_error = float(np.percentile(pixels.error.nan_to_num(0, 0).cpu(), 99)) or 1
                images = previews(prediction, batch, row, _MAX_IMAGE_WIDTH, max_error)
                images[f"error, white from {max_error:.3g} px"] = images.pop("error")
                self._keep_worst(self._previews | {index: images})

    def merge(self, other: Self) -> None:
        for name, total in self._totals.items():
            total.merge(other._totals[name])
        self._rows |= other._rows
        self._with_occlusions += other._with_occlusions
        self._keep_worst(self._previews | other._previews)

    def finish(self, folder: Path, dataset: Any) -> None:
        """Write pairs.csv, and an image for each of the worst pairs."""
        rows = [(i, *frame_names(dataset, i), *self._rows[i].values()) for i in sorted(self._rows)]
        if 0 < self._with_occlusions < len(rows):
            warn(
                f"only {self._with_occlusions:,} of {len(rows):,} pairs have an occlusion mask; "
                "EPE_matched and EPE_unmatched cover only those"
            )
        header = ("index", "frame1", "frame2", "valid_pixels", *METRICS)
        write_table(folder / "pairs.csv", [header, *rows])
        for rank, (index, images) in enumerate(self._previews.items(), start=1):
            name = "/".join(Path(frame_names(dataset, index)[0]).parts[-2:]) or f"pair {index}"
            titles = {
                "frame": name,
                "prediction": f"prediction, EPE {self._rows[index]['EPE']:.3f}",
            }
            page = image_grid({titles.get(key, key): image for key, image in images.items()})
            write_image(folder / f"worst-{rank}-pair-{index:06d}.png", page)

    def scores(self) -> dict[str, float]:
        computed = {name: total.compute() for name, total in self._totals.items()}
        return {name: score for name, score in computed.items() if score is not None}

    def _worst_of(self, indices: list[int]) -> list[int]:
        """Return the pair indices with the highest EPE, the worst first. NaN counts as infinite."""

        def sort_key(index: int) -> tuple[float, int]:
            error = self._rows[index]["EPE"] or 0
            return math.inf if math.isnan(error) else error, -index

        return sorted(indices, key=sort_key, reverse=True)[: self._worst_pairs]

    def _keep_worst(self, images: dict[int, dict[str, np.ndarray]]) -> None:
        self._previews = {index: images[index] for index in self._worst_of([*images])}
