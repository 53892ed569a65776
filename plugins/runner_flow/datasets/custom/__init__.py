"""`FlowPairs`: a dataset of the user's own frame pairs, from a CSV file or from glob patterns."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from runner import MissingData, UserError, ValidationFraction, notice, pluralize, renamed
from runner_flow.datasets.custom.csv_file import read_csv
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

#: Flow with a larger unknown fraction is sparse. Dense ground truth such as Middlebury's has a few
#: holes, while a laser scanner's is mostly holes.
_SPARSE_THRESHOLD = 0.2


@renamed(validation_share="validation_fraction")
class FlowPairs(PairFiles):
    """Your own frame pairs, of any sizes and formats, from a CSV or from glob patterns.

    Args:
        root: A CSV with the columns frame1, frame2, flow and optionally mask and sequence. With
            patterns, the folder that they are relative to.
        frames1: A quoted pattern for the first frames, like 'img/*_a.png'. Files whose stars match
            the same text belong together.
        frames2: A pattern for the second frames. By default the next match of frames1 in the same
            folder.
        flows: A pattern for the flow files. Omit it for frames without ground truth.
        masks: A pattern for images that are black where the flow is invalid.
        validation_fraction: Hold out whole sequences with about this fraction of the pairs.
            Training skips them, and validation uses only them.
    """

    may_have_cuts = True

    def __init__(
        self,
        root: Path = Path(),
        frames1: str | None = None,
        frames2: str | None = None,
        flows: str | None = None,
        masks: str | None = None,
        validation_fraction: ValidationFraction = 0.0,
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        patterns = {"frames1": frames1, "frames2": frames2, "flows": flows, "masks": masks}
        entries = _list_entries(Path(root), {name: text for name, text in patterns.items() if text})
        label = label_of_files(entry.pair.first for entry in entries)
        if validation_fraction:
            label += "/kept" if slot == TRAINING else "/held out"
            kept, held_out = split_by_sequence(entries, validation_fraction)
            entries = kept if slot == TRAINING else held_out
            if slot != TRAINING:
                first = held_out[0].sequence or held_out[0].pair.first
                notice(f"Held out of training: {pluralize(len(held_out), 'pair')}, from {first} on")
        self.covers = (label,)
        self._masks = {entry.pair: entry.mask for entry in entries if entry.mask}
        super().__init__([entry.pair for entry in entries], replicates, slot, **augmentation)

    def read_labels(self, pair: Pair) -> np.ndarray:
        flow = super().read_labels(pair)
        if path := self._masks.get(pair):
            mask = read_frame(path).max(axis=0)
            check_same_size(path, mask.shape, pair.flow, flow.shape[1:])
            # A threshold of 0 would fail on JPEG ringing, and one of 127 on masks of 0 and 1.
            flow[:, mask <= mask.max() / 2] = np.nan
        return flow

    def has_sparse_flow(self, flow: Tensor) -> bool:
        return bool(flow[0].isnan().float().mean() > _SPARSE_THRESHOLD)


def _list_entries(root: Path, patterns: dict[str, str]) -> list[Entry]:
    if not root.exists():
        raise MissingData(f"{root} does not exist", parameter="root")
    if root.is_dir() and "frames1" in patterns:
        return match_patterns(root, patterns)
    if root.is_file() and not patterns:
        return read_csv(root)
    cause = "patterns do not go with a CSV" if root.is_file() else f"found no CSV at {root}"
    raise UserError(f"{cause}; name one, or a folder and the pattern frames1", parameter="root")
