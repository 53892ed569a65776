"""`PairFiles`, the base class that reads flow datasets from files. Subclasses only list pairs."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from runner import ImageReader, UserError, at_least, warn
from runner_flow.augmentation import TRAINING as TRAINING
from runner_flow.augmentation import Augmented, augmented_item
from runner_flow.earlier_frames import notice_no_earlier_frames
from runner_flow.formats import flow_size, frame_size, read_flow, read_frame
from runner_flow.items import Item
from runner_flow.scene_cuts import is_scene_cut

Replicates = Annotated[int, at_least(1)]
# This covers all of Sintel, in about half a second. Later pairs are checked as they are read.
_PAIRS_CHECKED_AHEAD = 2000


def label_of_files(paths: Iterable[Path]) -> str:
    """Return a label that identifies a set of files, for a dataset's `covers` attribute.

    `covers` is used to detect evaluation on training data. The label is a hash of the paths,
    because checkpoints store it and may be shared with other people.
    """
    resolved = cache(Path.resolve)
    names = sorted(os.fsencode(resolved(path.parent) / path.name) for path in paths)
    return f"frames {hashlib.sha256(b' '.join(names)).hexdigest()[:12]}"


class Pair(NamedTuple):
    """The files of one sample: two frames, and the ground truth if there is any."""

    first: Path
    second: Path
    flow: Path | None = None


class Neighbours:
    """Finds the pairs next to a pair in time, by the frames that they share."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self._ending_in: dict[Path, dict[Path, Pair]] = {}
        for pair in pairs:
            self._ending_in.setdefault(pair.second, {})[pair.first] = pair

    def before(self, pair: Pair) -> Pair | None:
        """Return the pair that ends in this one's frame 1. None if there is none, or several."""
        candidates = self._ending_in.get(pair.first, {})
        # A dataset with both directions also has this very pair in reverse.
        others = (other for first, other in candidates.items() if first not in pair[:2])
        found = list(islice(others, 2))
        return found[0] if len(found) == 1 else None

    def backward_from(self, pair: Pair) -> Pair | None:
        """Return the pair from this one's frame 1 to the frame before, if there is one."""
        before = self.before(pair)
        return self._ending_in.get(before.first, {}).get(pair.first) if before else None


class PairFiles(Augmented, Dataset[tuple[Tensor, Tensor | None]]):
    """A dataset of frame and flow files.

    An item is 3×2×H×W frames and 2×H×W flow. The flow is NaN where unknown, and None if the pair
    has no ground truth.

    Args:
        pairs: The files of each sample.
        replicates: How many times a training epoch goes through the pairs. This is also the
            dataset's weight when several are combined.
    """

    #: A flow file may have this multiple of the frames' resolution (2 for Spring).
    truth_density: ClassVar[int] = 1
    #: Labels of this data, such as "FlyingChairs/train", to detect evaluation on training data.
    covers: tuple[str, ...] = ()
    #: How many pairs the complete published dataset has.
    whole_length: int | None = None
    #: How many files the benchmark's server expects.
    submission_length: int | None = None
    #: Whether consecutive frames without ground truth may be from different scenes.
    may_have_cuts: ClassVar[bool] = False
    _earlier_frames = 0
    _image_reader = ImageReader()

    def __init__(
        self, pairs: Sequence[Pair], replicates: int = 1, slot: str = TRAINING, **augmentation: Any
    ) -> None:
        super().__init__(slot, **augmentation)
        if replicates != 1 and slot != TRAINING:
            warn(f"--{slot}_replicates has no effect: outside training every pair counts once")
        self.pairs = pairs
        self.replicates = replicates if slot == TRAINING else 1

    def __len__(self) -> int:
        return len(self.pairs) * self.replicates

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor | None]:
        pair = self._pair(index)
        frames = self._prepend_earlier_frames(pair, self.read_frames(pair))
        if pair.flow is None:
            return augmented_item(self, frames)
        truth = torch.from_numpy(self.read_labels(pair))
        step = self._density(pair, frames.shape[2:], truth.shape[1:])
        flow = truth[:, ::step, ::step]
        if self.slot == TRAINING and self._earlier_frames:
            return self._with_past_flow(pair, frames, flow)
        if self.slot == TRAINING:
            return augmented_item(self, frames, flow)
        item = Item((frames, flow))
        item.extras = extras = self.read_extras(pair, flow)
        if step > 1:
            extras["fine_flow"] = F.pixel_unshuffle(truth[:, None], step).transpose(0, 1)
        return item

    def use_earlier_frames(self, count: int) -> None:
        """Begin each item with up to `count` frames before the pair, which other pairs lead to."""
        self._earlier_frames = count
        if count:
            self._neighbours = Neighbours(self.pairs)
            if not any(map(self._neighbours.before, self.pairs)):
                notice_no_earlier_frames(self)

    def _prepend_earlier_frames(self, pair: Pair, frames: Tensor) -> Tensor:
        """Put the frames before a pair in front, back to the start of its clip or a scene cut."""
        for _ in range(self._earlier_frames):
            if (before := self._neighbours.before(pair)) is None:
                break
            pair, earlier = before, self.read_frames(before)
            is_unsure = self.may_have_cuts and pair.flow is None
            if is_unsure and is_scene_cut(*earlier.numpy().swapaxes(0, 1)):
                break
            frames = torch.cat([earlier[:, :1], frames], 1)
        return frames

    def _with_past_flow(self, pair: Pair, frames: Tensor, flow: Tensor) -> Item:
        """Make a training item that also has the true flow to the frame before, if there is one."""
        backward = self._neighbours.backward_from(pair)
        # A subclass's own augmentation would not know to transform a second flow.
        if not (backward and backward.flow and type(self).augment is Augmented.augment):
            return augmented_item(self, frames, flow)
        truth = torch.from_numpy(self.read_labels(backward))
        step = self._density(backward, frames.shape[2:], truth.shape[1:])
        both = augmented_item(self, frames, torch.cat([flow, truth[:, ::step, ::step]]))
        frames, flows = both
        assert flows is not None
        item = Item((frames, flows[:2]))
        item.extras, item.clean = {"past_target": flows[2:]}, both.clean
        return item

    def use_reader(self, reader: ImageReader) -> None:
        self._image_reader = reader

    def source_file(self, index: int) -> Path:
        return self._pair(index).first

    def read_frames(self, pair: Pair) -> Tensor:
        """Read a pair's frames as one 3×2×H×W tensor."""
        first, second = (read_frame(path, self._image_reader) for path in pair[:2])
        check_same_size(pair.first, first.shape[1:], pair.second, second.shape[1:])
        return torch.from_numpy(np.stack([first, second], axis=1))

    def read_labels(self, pair: Pair) -> np.ndarray:
        """Read a pair's 2×H×W ground truth. Override it to use more files, such as a mask."""
        assert pair.flow
        return self.read_truth(pair.flow)

    def read_truth(self, path: Path) -> np.ndarray:
        """Read one flow file as 2×H×W. Override it to decode or correct a dataset's files."""
        return read_flow(path)

    def read_extras(self, pair: Pair, flow: Tensor) -> dict[str, Tensor]:
        """Return extra tensors for the metrics, by name. By default there are none.

        An override may return `occluded`, an H×W mask of the pixels that frame 2 does not show.
        """
        return {}

    def frame_paths(self, index: int) -> tuple[Path, Path]:
        return self._pair(index)[:2]

    def truth_path(self, index: int) -> Path | None:
        return self._pair(index).flow

    def check_headers(self) -> Iterator[tuple[Path, tuple[int, int]]]:
        """Check from file headers that sizes match, and yield each first frame's path and size.

        Only the first 2,000 pairs are checked here. The rest are checked when they are read.
        """
        for pair in self.pairs[:_PAIRS_CHECKED_AHEAD]:
            size = frame_size(pair.first)
            check_same_size(pair.first, size, pair.second, frame_size(pair.second))
            if pair.flow:
                self._density(pair, size, flow_size(pair.flow))
            yield pair.first, size

    def _density(self, pair: Pair, size: Sequence[int], truth_size: Sequence[int]) -> int:
        """Return the flow file's resolution as a multiple of the frames', or raise UserError."""
        if list(truth_size) == [self.truth_density * side for side in size]:
            return self.truth_density
        check_same_size(pair.first, size, pair.flow, truth_size)
        return 1

    def _pair(self, index: int) -> Pair:
        return self.pairs[range(len(self))[index] % len(self.pairs)]


def check_same_size(
    path: Path, size: Sequence[int], other: Path | None, other_size: Sequence[int]
) -> None:
    """Raise UserError if two files of a pair differ in size."""
    if tuple(size) != tuple(other_size):
        raise UserError(
            f"the sizes in a pair differ: {path} is {size[0]}×{size[1]}, "
            f"but {other} is {other_size[0]}×{other_size[1]} (height×width)"
        )


def warn_incomplete_pairs(missing: Sequence[Path]) -> None:
    """Warn that pairs were skipped. `missing` holds one missing file for each."""
    if missing:
        pairs = "1 pair is" if len(missing) == 1 else f"{len(missing):,} pairs are"
        warn(f"{pairs} left out because a file is missing, such as {missing[0]}")
