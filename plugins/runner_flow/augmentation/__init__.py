"""`Augmented`, the dataset base class that adds data augmentation. Its fields become flags."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from runner import Rule, UserError, between, renamed
from runner_flow.augmentation import geometric, photometric
from runner_flow.items import CleanView, Item

TRAINING = "training_dataset"
Fraction = Annotated[float, between(0, 1)]
Log2Zoom = Annotated[float, between(-4, 4)]
Pixels = Annotated[int, between(0, 10_000)]


@renamed(colour_apart="asymmetric_colour")
@dataclass(eq=False, repr=False)
class Augmented:
    """Random augmentation of training pairs. By default all is off, except the random crop.

    Args:
        slot: The dataset's role, such as training_dataset. The engine fills this in.
        crop_size: The size of the crops in training. The engine fills this in.
        colour: Change brightness, contrast and saturation by up to this fraction.
        hue: Rotate the hue by up to this fraction of a full circle.
        asymmetric_colour: The probability that the frames get different colour changes.
        noise: The maximum standard deviation of added Gaussian noise, out of 255.
        eraser: The probability that one or two boxes in frame 2 are erased.
        scale: The minimum and maximum zoom, as powers of 2, applied to 80 % of the pairs. Frames
            are always enlarged enough for the crop.
        stretch: Zoom each axis separately by up to this power of 2 more.
        rotation: Rotate both frames by up to this many degrees.
        shake: The standard deviation of an extra shift (as a fraction of the crop), rotation (in
            radians) and zoom of frame 2 alone.
        flips: The probabilities of a horizontal and of a vertical flip.
        crop_overshoot: Sample crops up to this many pixels past the bottom and past the sides, and
            then clamp them to the frame, which favours those edges.
    """

    slot: str = TRAINING
    crop_size: tuple[int, int] = (-1, -1)
    _: KW_ONLY
    colour: Fraction = 0.0
    hue: Annotated[float, between(0, 0.5)] = 0.0
    asymmetric_colour: Fraction = 0.0
    noise: Annotated[float, between(0, 255)] = 0.0
    eraser: Fraction = 0.0
    scale: (
        Annotated[tuple[Log2Zoom, Log2Zoom], Rule("the minimum first", lambda s: s[0] <= s[1])]
        | None
    ) = None
    stretch: Annotated[float, between(0, 2)] = 0.0
    rotation: Annotated[float, between(0, 180)] = 0.0
    shake: Annotated[float, between(0, 0.25)] = 0.0
    flips: tuple[Fraction, Fraction] = (0.0, 0.0)
    crop_overshoot: tuple[Pixels, Pixels] = (0, 0)

    #: Whether ground truth is scattered points, which must never be interpolated.
    is_sparse: ClassVar[bool] = False
    training_only: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if self.asymmetric_colour and not (self.colour or self.hue):
            raise UserError("it has no effect without colour or hue", parameter="asymmetric_colour")

    @property
    def resizes(self) -> bool:
        """Whether augmentation resamples the frames, so that they may be smaller than the crop."""
        resamples = self.scale or self.stretch or self.rotation or self.shake
        return self.slot == TRAINING and bool(resamples)

    def has_sparse_flow(self, flow: Tensor) -> bool:
        """Return whether a pair's flow is sparse. Override it if that differs between pairs."""
        return self.is_sparse

    def holds_points(self, flow: Tensor) -> bool:
        """Alias of `has_sparse_flow`, under its old name. A subclass may override either."""
        return self.has_sparse_flow(flow)

    def augment_frames(self, frames: Tensor) -> Tensor:
        """Augment a pair that has no ground truth."""
        if self.slot != TRAINING:
            return frames
        return self.augment(frames, frames.new_zeros(2, *frames.shape[2:]))[0]

    def augment(self, frames: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        """Augment 3×2×H×W frames and their 2×H×W flow, which is NaN where unknown.

        Frames before the pair may come first, and the flow to the one before frame 1 may follow as
        two more channels. The random numbers come from torch's global generator.
        """
        return self._augment(frames, flow)[:2]

    def unlabelled_item(self, frames: Tensor) -> Item:
        """Augment a pair that has no ground truth, and keep its clean frames for a teacher."""
        cls = type(self)
        if (cls.augment, cls.augment_frames) != (Augmented.augment, Augmented.augment_frames):
            return Item((self.augment_frames(frames), None))  # Its geometry is unknown.
        augmented, _, transforms = self._augment(frames, frames.new_zeros(2, *frames.shape[2:]))
        item = Item((augmented, None))
        item.clean = CleanView(frames, transforms)
        return item

    def _augment(self, frames: Tensor, flow: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `augment` does, and the two frames' transforms as 2×3×3."""
        first = second = torch.eye(3, dtype=torch.float64)
        if self.slot != TRAINING:
            return frames, flow, torch.stack([first, second])
        if self.colour or self.hue:
            frames = photometric.recolour(frames, self.colour, self.hue, self.asymmetric_colour)
        if self.eraser:
            frames = photometric.erase(frames, self.eraser)
        size = (frames.shape[2], frames.shape[3])
        crop = (
            size[0] if self.crop_size[0] == -1 else self.crop_size[0],
            size[1] if self.crop_size[1] == -1 else self.crop_size[1],
        )
        fits = crop[0] <= size[0] and crop[1] <= size[1]  # The task reports a crop too large.
        if self.resizes or (fits and any((*self.flips, *self.crop_overshoot))):
            first = geometric.random_transform(
                size, crop, self.scale, self.stretch, self.rotation, self.flips, self.crop_overshoot
            )
            second = geometric.add_camera_shake(first, crop, self.shake) if self.shake else first
            frames, flow = geometric.apply_transforms(
                first, second, crop, frames, flow, self.holds_points(flow)
            )
        if self.noise:
            frames = photometric.add_noise(frames, self.noise)
        return frames, flow, torch.stack([first, second])


Augmented.training_only = tuple(field.name for field in fields(Augmented) if field.kw_only)
