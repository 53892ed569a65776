"""`Footage`: the clips that `runner flow` reads, as a dataset without ground truth."""

from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset

from runner import Frame, ImageReader, MissingData, UserError, ValidationFraction, at_least
from runner_flow.augmentation import TRAINING, Augmented, augmented_item
from runner_flow.clips.collection import find_collection
from runner_flow.clips.sources import Source, open_source
from runner_flow.cropping import crop_window
from runner_flow.datasets.pairs import label_of_files
from runner_flow.datasets.video import Stride, stack_scene
from runner_flow.scene_cuts import is_scene_cut


class _Part(NamedTuple):
    """The frames of one clip that a split uses."""

    source: Source
    numbers: range


class Footage(Augmented, Dataset[tuple[Tensor, Tensor | None]]):
    """Pairs of consecutive frames from your own clips, without ground truth.

    Args:
        root: A video, a stack, a folder of frames, a tree of such clips, or a .txt list of them.
        validation_fraction: Hold this fraction at the end of each clip out of training, and
            validate on it.
        max_pairs: Use at most this many pairs, evenly spaced, for training and validation together.
        stride: Use every n-th frame, which makes the motion larger.
    """

    _earlier_frames = 0

    def __init__(
        self,
        root: Path,
        validation_fraction: ValidationFraction = 0.0,
        max_pairs: Annotated[int, at_least(2)] | None = None,
        stride: Stride = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        super().__init__(slot, **augmentation)
        if not Path(root).exists():
            raise MissingData(f"{root} does not exist", parameter="root")
        collection = find_collection([Path(root)], None)
        clips = list(collection.clips) if collection else [Path(root)]
        is_held_out = bool(validation_fraction) and slot != TRAINING
        self._parts = []
        for clip in clips:
            source = open_source([clip], None)
            kept, held_out = _split(range(0, source.length, stride), validation_fraction)
            numbers = held_out if is_held_out else kept
            if len(numbers) > 1:
                self._parts.append(_Part(source, numbers))
                if slot == TRAINING and not self.resizes:
                    crop_window(source.size, self.crop_size, "training", str(clip))
        if not self._parts:
            split = "hold out a pair" if is_held_out else "train on"
            raise UserError(f"{root} has too few frames to {split}", parameter="root")
        #: The number of pairs before each part, and then of all.
        self._starts = [0, *accumulate(len(part.numbers) - 1 for part in self._parts)]
        self._length = self._starts[-1]
        if max_pairs:
            fraction = validation_fraction if is_held_out else 1 - validation_fraction
            self._length = min(self._length, max(round(fraction * max_pairs), 1))
        split = "/held out" if is_held_out else "/kept"
        self.covers = (label_of_files(clips) + (split if validation_fraction else ""),)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor | None]:
        part, position = self._locate(index)
        frames = self._read(part, position)
        # A pair across a scene cut has no flow, so the next one stands in, or else the previous.
        if is_scene_cut(frames[-2].pixels, frames[-1].pixels):
            has_next = position + 2 < len(part.numbers)
            frames = self._read(part, position + 1 if has_next else max(position - 1, 0))
        return augmented_item(self, stack_scene(frames))

    def use_earlier_frames(self, count: int) -> None:
        """Begin each item with up to `count` frames before the pair, back to a scene cut."""
        self._earlier_frames = count

    def use_reader(self, reader: ImageReader) -> None:
        for part in self._parts:
            part.source.reader = reader

    def source_file(self, index: int) -> Path:
        (source, numbers), position = self._locate(index)
        return source.paths[numbers[position] * len(source.paths) // source.length]

    def _read(self, part: _Part, position: int) -> list[Frame]:
        return part.source.seek(
            part.numbers[max(position - self._earlier_frames, 0) : position + 2]
        )

    def _locate(self, index: int) -> tuple[_Part, int]:
        """Return a sample's part, and the position of its first frame there."""
        pair = range(self._length)[index] * self._starts[-1] // self._length
        part = bisect_right(self._starts, pair) - 1
        return self._parts[part], pair - self._starts[part]


def _split(numbers: range, validation_fraction: float) -> tuple[range, range]:
    """Split a clip's frames by time, since neighbouring frames are nearly the same."""
    held_out = round(validation_fraction * len(numbers))
    if held_out < 2:
        return numbers, range(0)
    return numbers[:-held_out], numbers[-held_out:]
