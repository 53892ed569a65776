"""What `--evaluate` adds for flow: every score, a row for each pair, and the worst as pictures."""

import math
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from runner import Batch, warn
from runner_flow.evaluation.writer import frame_names, write_table
from runner_flow.formats import write_image
from runner_flow.metrics import METRICS, Pixels
from runner_flow.viz.previews import previews, sheet

_WIDEST_PICTURE = 1280


class FlowReport:
    def __init__(self, worst_pairs: int) -> None:
        self._totals = {name: metric() for name, metric in METRICS.items()}
        self._rows: dict[int, dict[str, float | None]] = {}
        self._pictures: dict[int, dict[str, np.ndarray]] = {}
        self._worst_pairs, self._with_occlusions = worst_pairs, 0

    def update(self, prediction: Tensor, batch: Batch) -> None:
        for row, index in enumerate(batch.indices):
            pixels = Pixels.of(prediction, batch, row)
            self._with_occlusions += pixels.occluded is not None
            scores = self._rows[index] = {"valid_pixels": len(pixels.error)}
            for name, metric in METRICS.items():
                own = metric()
                own.add(pixels)
                self._totals[name].merge(own)
                scores[name] = own.compute()
            if len(pixels.error) and index in self._worst_of([*self._pictures, index]):
                high = float(np.percentile(pixels.error.nan_to_num(0, 0).cpu(), 99)) or 1
                pictures = previews(prediction, batch, row, _WIDEST_PICTURE, high)
                pictures[f"error, white from {high:.3g} px"] = pictures.pop("error")
                self._keep_worst(self._pictures | {index: pictures})

    def merge(self, other: Self) -> None:
        for name, total in self._totals.items():
            total.merge(other._totals[name])
        self._rows |= other._rows
        self._with_occlusions += other._with_occlusions
        self._keep_worst(self._pictures | other._pictures)

    def finish(self, folder: Path, dataset: Any) -> None:
        rows = [(i, *frame_names(dataset, i), *self._rows[i].values()) for i in sorted(self._rows)]
        if 0 < self._with_occlusions < len(rows):
            warn(
                f"only {self._with_occlusions:,} of {len(rows):,} pairs tell what is occluded, and "
                "EPE_matched and EPE_unmatched are of those"
            )
        header = ("index", "frame1", "frame2", "valid_pixels", *METRICS)
        write_table(folder / "pairs.csv", [header, *rows])
        for rank, (index, pictures) in enumerate(self._pictures.items(), start=1):
            name = "/".join(Path(frame_names(dataset, index)[0]).parts[-2:]) or f"pair {index}"
            titles = {
                "frame": name,
                "prediction": f"prediction, EPE {self._rows[index]['EPE']:.3f}",
            }
            page = sheet({titles.get(key, key): picture for key, picture in pictures.items()})
            write_image(folder / f"worst-{rank}-pair-{index:06d}.png", page)

    def scores(self) -> dict[str, float]:
        computed = {name: total.compute() for name, total in self._totals.items()}
        return {name: score for name, score in computed.items() if score is not None}

    def _worst_of(self, indices: list[int]) -> list[int]:
        def badness(index: int) -> tuple[float, int]:
            error = self._rows[index]["EPE"] or 0
            return math.inf if math.isnan(error) else error, -index

        return sorted(indices, key=badness, reverse=True)[: self._worst_pairs]

    def _keep_worst(self, pictures: dict[int, dict[str, np.ndarray]]) -> None:
        self._pictures = {index: pictures[index] for index in self._worst_of([*pictures])}
