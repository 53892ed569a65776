"""The reader behind every dataset of files. A dataset itself only lists its pairs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner import UserError, at_least, warn
from runner_flow.formats import flow_size, frame_size, read_flow, read_frame

Replicates = Annotated[int, at_least(1)]
TRAINING = "training_dataset"
# Enough for all of Sintel, in about half a second. Later pairs are checked as they are read.
_PAIRS_CHECKED_AHEAD = 2000


class Pair(NamedTuple):
    first: Path
    second: Path
    flow: Path | None = None


class PairFiles(Dataset[tuple[Tensor, Tensor | None]]):
    """Gives 3×2×H×W frames and 2×H×W flow, which is NaN where unknown and None if there is none.

    Args:
        pairs: The files.
        replicates: How many times an epoch of training goes through the pairs.
        slot: What the dataset is for. The engine fills this in.
    """

    def __init__(self, pairs: Sequence[Pair], replicates: int = 1, slot: str = TRAINING) -> None:
        if replicates != 1 and slot != TRAINING:
            warn(f"--{slot}_replicates has no effect: outside training every pair counts once")
        self.pairs = pairs
        self.replicates = replicates if slot == TRAINING else 1

    def __len__(self) -> int:
        return len(self.pairs) * self.replicates

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor | None]:
        pair = self._pair(index)
        first, second = read_frame(pair.first), read_frame(pair.second)
        flow = read_flow(pair.flow) if pair.flow else None
        _check_sizes(
            pair, [array.shape[1:] for array in (first, second, flow) if array is not None]
        )
        frames = torch.from_numpy(np.stack([first, second], axis=1))
        return frames, None if flow is None else torch.from_numpy(flow)

    def frame_paths(self, index: int) -> tuple[Path, Path]:
        return self._pair(index)[:2]

    def check_headers(self) -> Iterator[tuple[Path, tuple[int, int]]]:
        """The first frame and the size of each leading pair, once its files' headers agree."""
        for pair in self.pairs[:_PAIRS_CHECKED_AHEAD]:
            sizes = [frame_size(pair.first), frame_size(pair.second)]
            _check_sizes(pair, [*sizes, flow_size(pair.flow)] if pair.flow else sizes)
            yield pair.first, sizes[0]

    def _pair(self, index: int) -> Pair:
        return self.pairs[range(len(self))[index] % len(self.pairs)]


def _check_sizes(pair: Pair, sizes: Sequence[tuple[int, ...]]) -> None:
    for path, size in zip(pair[1:], sizes[1:], strict=False):
        if size != sizes[0]:
            raise UserError(
                f"the sizes in a pair differ: {pair.first} is {sizes[0][0]}×{sizes[0][1]}, "
                f"but {path} is {size[0]}×{size[1]} (height×width)"
            )


def warn_of_incomplete(missing: Sequence[Path]) -> None:
    if missing:
        pairs = "1 pair is" if len(missing) == 1 else f"{len(missing):,} pairs are"
        warn(f"{pairs} left out for want of a file, such as {missing[0]}")
