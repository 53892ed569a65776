"""`Video`: consecutive frames of a video file as a dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner import (
    Frame,
    ImageReader,
    MissingData,
    UserError,
    at_least,
    open_clip,
    select_frames,
    warn,
)
from runner_flow.augmentation import Augmented, augmented_item
from runner_flow.datasets.pairs import TRAINING, Replicates, label_of_files
from runner_flow.scene_cuts import is_scene_cut

Start = Annotated[int, at_least(0)]
Stop = Annotated[int, at_least(2)]
Stride = Annotated[int, at_least(1)]
_MAX_FRAMES_WITHOUT_SEEKING = 500


class Video(Augmented, Dataset[tuple[Tensor, Tensor | None]]):
    """Pairs of consecutive frames from a video, without ground truth.

    Args:
        root: The video file, or a stack of frames in one file.
        start: The first frame, counted from 0.
        stop: The frame to stop before.
        stride: Use every n-th frame, which makes the motion larger.
        replicates: How many times an epoch of training goes through the pairs.
    """

    _earlier_frames = 0

    def __init__(
        self,
        root: Path,
        start: Start = 0,
        stop: Stop | None = None,
        stride: Stride = 1,
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        super().__init__(slot, **augmentation)
        if not Path(root).exists():
            raise MissingData(f"{root} does not exist", parameter="root")
        if not Path(root).is_file():
            raise UserError(f"found no file at {root}; ImagesFromFolder reads a folder", "root")
        self._path = Path(root)
        self._video = open_clip(self._path, reader=ImageReader())
        self._numbers = select_frames(self._video.length, start, stop, stride, needed=2)
        if not self._video.can_seek and self._numbers[-1] > _MAX_FRAMES_WITHOUT_SEEKING:
            warn(f"each pair of {root} is decoded from its start, which is slow; save it as MP4")
        part = f"/{start} to {stop or 'the end'}" if start or stop else ""
        self.covers = (label_of_files([Path(root)]) + part,)
        self._replicates = replicates if slot == TRAINING else 1

    def __len__(self) -> int:
        return (len(self._numbers) - 1) * self._replicates

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor | None]:
        position = range(len(self))[index] % (len(self._numbers) - 1)
        numbers = self._numbers[max(position - self._earlier_frames, 0) : position + 2]
        return augmented_item(self, stack_scene(self._video.seek(numbers)))

    def use_earlier_frames(self, count: int) -> None:
        """Begin each item with up to `count` frames before the pair, back to a scene cut."""
        self._earlier_frames = count

    def use_reader(self, reader: ImageReader) -> None:
        self._video.reader = reader

    def source_file(self, index: int) -> Path:
        return self._path


def stack_scene(frames: Sequence[Frame]) -> Tensor:
    """Stack a pair and the frames before it as 3×T×H×W, without any from before a scene cut."""
    pixels = np.stack([frame.pixels for frame in frames])
    cuts = [n + 1 for n in range(len(pixels) - 2) if is_scene_cut(pixels[n], pixels[n + 1])]
    return torch.from_numpy(pixels[max(cuts, default=0) :]).transpose(0, 1).float().contiguous()
