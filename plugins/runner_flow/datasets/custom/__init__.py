"""People's own pairs, listed in a CSV or matched by patterns."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from torch import Tensor

from runner import MissingData, Rule, UserError, notice
from runner_flow.datasets.custom.csv_file import read_table
from runner_flow.datasets.custom.entry import Entry
from runner_flow.datasets.custom.patterns import match_patterns
from runner_flow.datasets.custom.split import split_by_sequence
from runner_flow.datasets.pairs import (
    TRAINING,
    Pair,
    PairFiles,
    Replicates,
    check_same_size,
    label_of_files,
)
from runner_flow.formats import read_frame
from runner_flow.progress import how_many

#: Dense truth has a few holes, as Middlebury's; a laser scanner's is mostly holes.
_MOST_HOLES_IN_DENSE_TRUTH = 0.2


class FlowPairs(PairFiles):
    """Your own pairs, of any sizes and formats, from a CSV or from patterns.

    Args:
        root: A CSV with the columns frame1, frame2, flow and, if you have them, mask and
            sequence. With patterns, the folder that they start from.
        frames1: A pattern in quotes, like 'img/*_a.png'. Files whose stars stand for the same
            text belong together.
        frames2: By default the next of frames1 in the same folder.
        flows: Left out for frames without ground truth.
        masks: Pictures that are black where the flow is not to be trusted.
        validation_share: Whole sequences with about this share of the pairs are kept out of
            training, and are all that validation takes.
    """

    def __init__(
        self,
        root: Path = Path(),
        frames1: str | None = None,
        frames2: str | None = None,
        flows: str | None = None,
        masks: str | None = None,
        validation_share: Annotated[float, Rule("from 0 to below 1", lambda s: 0 <= s < 1)] = 0.0,
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        patterns = {"frames1": frames1, "frames2": frames2, "flows": flows, "masks": masks}
        entries = _entries(Path(root), {name: text for name, text in patterns.items() if text})
        label = label_of_files(entry.pair.first for entry in entries)
        if validation_share:
            label += "/kept" if slot == TRAINING else "/held out"
            kept, held_out = split_by_sequence(entries, validation_share)
            entries = kept if slot == TRAINING else held_out
            if slot != TRAINING:
                first = held_out[0].sequence or held_out[0].pair.first
                notice(f"Held out of training: {how_many(len(held_out), 'pair')}, from {first} on")
        self.covers = (label,)
        self._masks = {entry.pair: entry.mask for entry in entries if entry.mask}
        super().__init__([entry.pair for entry in entries], replicates, slot, **augmentation)

    def read_labels(self, pair: Pair) -> np.ndarray:
        flow = super().read_labels(pair)
        if path := self._masks.get(pair):
            mask = read_frame(path).max(axis=0)
            check_same_size(path, mask.shape, pair.flow, flow.shape[1:])
            # Not above 0, for JPEG's ringing; not above 127, for masks of 0 and 1.
            flow[:, mask <= mask.max() / 2] = np.nan
        return flow

    def holds_points(self, flow: Tensor) -> bool:
        return bool(flow[0].isnan().float().mean() > _MOST_HOLES_IN_DENSE_TRUTH)


def _entries(root: Path, patterns: dict[str, str]) -> list[Entry]:
    if not root.exists():
        raise MissingData(f"{root} does not exist", parameter="root")
    if root.is_dir() and "frames1" in patterns:
        return match_patterns(root, patterns)
    if root.is_file() and not patterns:
        return read_table(root)
    cause = "patterns do not go with a CSV" if root.is_file() else f"found no CSV at {root}"
    raise UserError(f"{cause}; name one, or a folder and the pattern frames1", parameter="root")
