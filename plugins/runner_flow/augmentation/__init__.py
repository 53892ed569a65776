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
        return _augment(self, frames, flow)[:2]


Augmented.training_only = tuple(field.name for field in fields(Augmented) if field.kw_only)


def augmented_item(dataset: Augmented, frames: Tensor, flow: Tensor | None = None) -> Item:
    """Augment a pair, with or without ground truth, and keep its clean frames for a teacher."""
    cls = type(dataset)
    if (cls.augment, cls.augment_frames) != (Augmented.augment, Augmented.augment_frames):
        # The geometry of a subclass's own augmentation is unknown, so there is no clean view.
        if flow is None:
            return Item((dataset.augment_frames(frames), None))
        return Item(dataset.augment(frames, flow))
    given = frames.new_zeros(2, *frames.shape[2:]) if flow is None else flow
    new_frames, new_flow, transforms = _augment(dataset, frames, given)
    item = Item((new_frames, None if flow is None else new_flow))
    item.clean = CleanView(frames, transforms)
    return item


def _augment(dataset: Augmented, frames: Tensor, flow: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `Augmented.augment` does, and the two frames' transforms as 2×3×3."""
    first = second = torch.eye(3, dtype=torch.float64)
    if dataset.slot != TRAINING:
        return frames, flow, torch.stack([first, second])
    if dataset.colour or dataset.hue:
        frames = photometric.recolour(
            frames, dataset.colour, dataset.hue, dataset.asymmetric_colour
        )
    if dataset.eraser:
        frames = photometric.erase(frames, dataset.eraser)
    size = (frames.shape[2], frames.shape[3])
    crop = (
        size[0] if dataset.crop_size[0] == -1 else dataset.crop_size[0],
        size[1] if dataset.crop_size[1] == -1 else dataset.crop_size[1],
    )
    fits = crop[0] <= size[0] and crop[1] <= size[1]  # The task reports a crop too large.
    if dataset.resizes or (fits and any((*dataset.flips, *dataset.crop_overshoot))):
        first = geometric.random_transform(
            size,
            crop,
            dataset.scale,
            dataset.stretch,
            dataset.rotation,
            dataset.flips,
            dataset.crop_overshoot,
        )
        second = geometric.add_camera_shake(first, crop, dataset.shake) if dataset.shake else first
        frames, flow = geometric.apply_transforms(
            first, second, crop, frames, flow, dataset.holds_points(flow)
        )
    if dataset.noise:
        frames = photometric.add_noise(frames, dataset.noise)
    return frames, flow, torch.stack([first, second])
