"""Each sample's scores: samples.csv for people, and samples.json for `runner compare`."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from runner.errors import UserError
from runner.storage.files import read_text, write_text
from runner.storage.tables import write_table
from runner.task import SampleScores

FILE = "samples.json"
_FORMAT = 1
_MAX_BYTES = 2**30


@dataclass(frozen=True)
class SampleTable:
    """The scores of a validation set's samples, in the order of their indices.

    Args:
        names: Each sample's file, or its index as text.
        values: An array for each score. It is NaN where a sample's weight is 0.
        weights: How much each sample counts in each score's mean.
        ranked_by: The score that says how bad a sample is.
        weights_sha256: A hash of the model that was evaluated.
    """

    indices: Sequence[int]
    names: Sequence[str]
    values: Mapping[str, np.ndarray]
    weights: Mapping[str, np.ndarray]
    ranked_by: str
    higher_is_better: bool
    weights_sha256: str

    @classmethod
    def from_scores(cls, scores: SampleScores, names: Mapping[int, str], sha256: str) -> Self:
        indices, values, weights = sorted(scores.rows), {}, {}
        rows = [scores.rows[index] for index in indices]
        for label in dict.fromkeys([scores.ranked_by, *(label for row in rows for label in row)]):
            pairs = np.array([_with_weight(row.get(label)) for row in rows], dtype=float)
            if pairs[:, 1].any() or label == scores.ranked_by:
                values[label], weights[label] = pairs.T
        ordered = [names[index] for index in indices]
        ranking = scores.ranked_by, scores.higher_is_better
        return cls(indices, ordered, values, weights, *ranking, sha256)

    def badness(self) -> np.ndarray:
        """Return numbers that grow with how bad each sample is. They are NaN without a score."""
        values = self.values[self.ranked_by] * (-1 if self.higher_is_better else 1)
        badness = np.where(np.isnan(values), np.inf, values)
        return np.where(self.weights[self.ranked_by] > 0, badness, np.nan)

    def worst_first(self) -> list[int]:
        """Return the samples' positions in the table, with those that have no score last."""
        return list(np.argsort(-self.badness(), kind="stable").tolist())

    def write(self, folder: Path) -> None:
        rows: list[list[object]] = [["index", "sample", *self.values]]
        for row in self.worst_first():
            cells = [v[row] if self.weights[k][row] else None for k, v in self.values.items()]
            rows.append([self.indices[row], self.names[row], *cells])
        write_table(folder / "samples.csv", rows)
        stored = {"format": _FORMAT, **vars(self)}
        for key in ("values", "weights"):
            stored[key] = {label: _as_json(column) for label, column in vars(self)[key].items()}
        write_text(folder / FILE, json.dumps(stored) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            stored = json.loads(read_text(folder / FILE, _MAX_BYTES))
            if (version := stored.pop("format")) > _FORMAT:
                raise UserError(f"its format ({version}) is newer than this runner's ({_FORMAT})")
            count = len(stored["indices"])
            for key in ("values", "weights"):
                columns = {label: stored[key][label] for label in stored["values"]}
                stored[key] = {k: np.array(v, float).reshape(count) for k, v in columns.items()}
            stored["indices"] = [int(index) for index in stored["indices"]]
            stored["names"] = [str(stored["names"][row]) for row in range(count)]
            table = cls(**stored)
            table.badness().max()  # It needs a sample, and the column that ranks them.
            return table
        except UserError as error:
            raise UserError(f"{folder / FILE}: {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            raise UserError(f"{folder / FILE}: it is damaged; run --evaluate again") from None


def _with_weight(score: float | tuple[float, float] | None) -> tuple[float, float]:
    if score is None:
        return math.nan, 0
    return score if isinstance(score, tuple) else (score, 1)


def _as_json(column: np.ndarray) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in column.tolist()]
