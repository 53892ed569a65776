"""Which frames of a clip pair up, and reading them as pairs."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Literal, TypeVar

import numpy as np

from runner import Frame
from runner_flow.clips.sources import Source
from runner_flow.scene_cuts import is_scene_cut

PairMode = Literal["consecutive", "disjoint", "reference"]
Item = TypeVar("Item")


@dataclass(frozen=True)
class ClipPair:
    """Two frames of a clip.

    Args:
        is_cut: Whether they seem to be from different scenes.
        earlier: The frames before them that the model wants, back to the start of the scene.
        previous: The frame before `first`, if the pairs are consecutive.
        following: The next pair, if it is in the same scene and `_with_following` has added it.
    """

    first: Frame
    second: Frame
    is_cut: bool
    earlier: tuple[Frame, ...] = ()
    previous: Frame | None = None
    following: "ClipPair | None" = None

    @property
    def is_duplicate(self) -> bool:
        """Whether the two frames are identical."""
        return np.array_equal(self.first.pixels, self.second.pixels)

    @property
    def pixels(self) -> list[np.ndarray]:
        return [frame.pixels for frame in (*self.earlier, self.first, self.second)]


@dataclass(frozen=True)
class Pairing:
    """Which frames of a clip pair up.

    Args:
        numbers: The selected frames.
        mode: The value of `--pairs`.
        reference: In that mode, the first frame of every pair.
        includes_last: The last frame is also paired with itself, so that every frame has a file.
    """

    numbers: range
    mode: PairMode
    reference: int
    includes_last: bool

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The numbers of each pair's two frames."""
        numbers = self.numbers
        if self.mode == "reference":
            return [(self.reference, number) for number in numbers if number != self.reference]
        if self.mode == "disjoint":
            return list(zip(numbers[::2], numbers[1::2], strict=False))
        return list(pairwise(_repeat_last(numbers) if self.includes_last else numbers))

    def naming_frame(self, pair: tuple[int, int]) -> int:
        """Return the frame that a pair's files are named after."""
        return pair[1] if self.mode == "reference" else pair[0]

    def read(
        self, source: Source, positions: range, earlier_frames: int, with_following: bool
    ) -> Iterator[ClipPair]:
        """Decode the pairs at some consecutive `positions`, as they are in the whole clip."""
        if not positions:
            return
        if self.mode == "consecutive":
            lead = min(max(earlier_frames, 1), positions.start)
            frames = source.frames(self.numbers[positions.start - lead : positions.stop + 2])
            frames = _repeat_last(frames) if self.includes_last else frames
            pairs = _consecutive(frames, earlier_frames)
            pairs = _with_following(pairs) if with_following else pairs
            yield from islice(pairs, lead, lead + len(positions))
        elif self.mode == "disjoint":
            frames = source.frames(self.numbers[2 * positions.start : 2 * positions.stop])
            for first, second in zip(frames, frames, strict=False):
                yield ClipPair(first, second, is_scene_cut(first.pixels, second.pixels))
        else:
            start, last = self.pairs[positions[0]][1], self.pairs[positions[-1]][1]
            for first in list(source.frames(range(self.reference, self.reference + 1))):
                for second in source.frames(range(start, last + 1, self.numbers.step)):
                    if second.number != self.reference:
                        yield ClipPair(first, second, is_scene_cut(first.pixels, second.pixels))


def _repeat_last(items: Iterable[Item]) -> Iterator[Item]:
    last = []
    for item in items:
        yield item
        last = [item]
    yield from last


def _consecutive(frames: Iterable[Frame], earlier_frames: int) -> Iterator[ClipPair]:
    """Pair each frame with the next, and keep up to `earlier_frames` before it."""
    earlier: deque[Frame] = deque(maxlen=earlier_frames)
    previous = None
    for first, second in pairwise(frames):
        is_cut = is_scene_cut(first.pixels, second.pixels)
        yield ClipPair(first, second, is_cut, tuple(earlier), previous)
        earlier.append(first)
        previous = first
        if is_cut:
            earlier.clear()


def _with_following(pairs: Iterable[ClipPair]) -> Iterator[ClipPair]:
    """Give each pair the next one, unless a scene ends in either."""
    last = None
    for pair in pairs:
        if last:
            yield last if last.is_cut or pair.is_cut else replace(last, following=pair)
        last = pair
    if last:
        yield last
