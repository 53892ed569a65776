"""Augmentation as a base class, whose fields become flags of each dataset that derives from it."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, ClassVar

from torch import Tensor

from runner import Rule, UserError, between
from runner_flow.augmentation import geometric, photometric

TRAINING = "training_dataset"
Share = Annotated[float, between(0, 1)]
Octaves = Annotated[float, between(-4, 4)]
Pixels = Annotated[int, between(0, 10_000)]


@dataclass(eq=False, repr=False)
class Augmented:
    """Random changes to training pairs. All are off by default, which leaves the random crop.

    Args:
        slot: What the dataset is for. The engine fills this in.
        crop_size: The size of the crops in training. The engine fills this in.
        colour: Brightness, contrast and saturation change by up to this share.
        hue: The hue turns by up to this share of a circle.
        colour_apart: The chance that each frame gets colours of its own.
        noise: The highest deviation of added noise, of 255.
        eraser: The chance that one or two boxes in frame 2 are painted over.
        scale: The least and the most zoom, in powers of 2, for four pairs in five. Frames are
            always enlarged enough for the crop.
        stretch: Each axis zooms by up to this power of 2 more.
        rotation: Both frames turn by up to this many degrees.
        shake: The deviation of a shift (as a share of the crop), turn (in radians) and zoom
            of frame 2 alone.
        flips: The chances of a flip from left to right, and of one upside down.
        crop_overshoot: Crops are drawn up to this many pixels past the bottom and past the
            sides, and then moved back in, which favours those edges.
    """

    slot: str = TRAINING
    crop_size: tuple[int, int] = (-1, -1)
    _: KW_ONLY
    colour: Share = 0.0
    hue: Annotated[float, between(0, 0.5)] = 0.0
    colour_apart: Share = 0.0
    noise: Annotated[float, between(0, 255)] = 0.0
    eraser: Share = 0.0
    scale: (
        Annotated[tuple[Octaves, Octaves], Rule("the least first", lambda s: s[0] <= s[1])] | None
    ) = None
    stretch: Annotated[float, between(0, 2)] = 0.0
    rotation: Annotated[float, between(0, 180)] = 0.0
    shake: Annotated[float, between(0, 0.25)] = 0.0
    flips: tuple[Share, Share] = (0.0, 0.0)
    crop_overshoot: tuple[Pixels, Pixels] = (0, 0)

    #: Whether ground truth is scattered points, which must never be interpolated.
    is_sparse: ClassVar[bool] = False
    training_only: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if self.colour_apart and not (self.colour or self.hue):
            raise UserError("it has no effect without colour or hue", parameter="colour_apart")

    @property
    def resizes(self) -> bool:
        """Whether frames that are smaller than the crop will do."""
        resamples = self.scale or self.stretch or self.rotation or self.shake
        return self.slot == TRAINING and bool(resamples)

    def holds_points(self, flow: Tensor) -> bool:
        """`is_sparse`, for a set whose pairs may differ in that."""
        return self.is_sparse

    def augment_frames(self, frames: Tensor) -> Tensor:
        """For a pair without ground truth."""
        if self.slot != TRAINING:
            return frames
        return self.augment(frames, frames.new_zeros(2, *frames.shape[2:]))[0]

    def augment(self, frames: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        """3×2×H×W frames and 2×H×W flow, which is NaN where unknown. It draws from torch."""
        if self.slot != TRAINING:
            return frames, flow
        if self.colour or self.hue:
            frames = photometric.recolour(frames, self.colour, self.hue, self.colour_apart)
        if self.eraser:
            frames = photometric.erase(frames, self.eraser)
        size = (frames.shape[2], frames.shape[3])
        crop = (
            size[0] if self.crop_size[0] == -1 else self.crop_size[0],
            size[1] if self.crop_size[1] == -1 else self.crop_size[1],
        )
        fits = crop[0] <= size[0] and crop[1] <= size[1]  # if not, the task says so
        if self.resizes or (fits and any((*self.flips, *self.crop_overshoot))):
            first = geometric.random_view(
                size, crop, self.scale, self.stretch, self.rotation, self.flips, self.crop_overshoot
            )
            second = geometric.shaken(first, crop, self.shake) if self.shake else first
            frames, flow = geometric.seen_through(
                first, second, crop, frames, flow, self.holds_points(flow)
            )
        return photometric.add_noise(frames, self.noise) if self.noise else frames, flow


Augmented.training_only = tuple(field.name for field in fields(Augmented) if field.kw_only)
