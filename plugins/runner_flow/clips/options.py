"""The flags of `runner flow` that say what to write for a clip, and their checks."""

from dataclasses import dataclass
from typing import Any, Literal

from runner import IntensityRange, UserError, import_extra, warn
from runner_flow.clips.output_dir import KINDS
from runner_flow.clips.pairs import PairMode

Format = Literal["flo", "flo5", "pfm", "npy", "png", "npz", "jpg", "exr", "none"]
Style = Literal["colour", "arrows"]
#: denseflow's usual bound, in pixels.
DEFAULT_BOUND = 20.0


@dataclass(frozen=True)
class Options:
    """The flags of `runner flow` that are the same for every clip. `flow` describes them."""

    start: int
    stop: int | None
    stride: int
    pairs: PairMode
    reference: int | None
    intensity_range: IntensityRange | None
    channel: int | None
    fps: float | None
    format: Format
    bound: float
    backward: bool
    occlusion: bool
    warped: bool
    confidence: bool
    warm_start: bool
    summary: bool
    vectors: int | None
    pixel_size: float | None
    style: Style
    max_flow: float | None
    no_images: bool
    no_video: bool
    overwrite: bool
    batch_size: int | None

    def __post_init__(self) -> None:
        has_tables = self.summary or self.vectors
        if self.format == "none" and self.backward:
            raise UserError("--backward: it is a flow file, and --format none writes none")
        if self.has_both_directions and self.backward:
            raise UserError("--backward: with --format exr, each file has both directions already")
        if self.format == "jpg" and has_tables:
            raise UserError("--format jpg: it is too coarse for --summary and --vectors; use npz")
        if self.reference is not None and self.pairs != "reference":
            raise UserError("--reference: it needs --pairs reference")
        if self.format == "exr":
            import_extra("OpenEXR", "exr")
        if self.pixel_size and not has_tables:
            warn("--pixel_size has no effect without --summary or --vectors")
        if self.bound != DEFAULT_BOUND and self.format != "jpg":
            warn("--bound has no effect without --format jpg")
        if self.style != "colour" and self.no_images and self.no_video:
            warn("--style has no effect without images or a video")

    @property
    def has_both_directions(self) -> bool:
        """Whether each frame gets one file, with its flow to the next and the previous frame."""
        return self.format == "exr" and self.pairs == "consecutive"

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of file that are written when the model has run on a pair."""
        requested = {
            "flow": True,
            "backward": self.backward,
            "occlusion": self.occlusion,
            "warped": self.warped,
            "confidence": self.confidence,
            "confidence_images": self.confidence and not self.no_images,
        }
        return tuple(kind for kind in requested if requested[kind])

    def outputs(self, num_pairs: int) -> list[str]:
        """List all kinds of output of a clip, as index.json names them."""
        images, video = not self.no_images, not self.no_video and num_pairs > 1
        requested = {
            "pictures": images,
            "video": video,
            "legend": images or video,
            "confidence_legend": self.confidence and images,
            "summary": self.summary,
            "vectors": self.vectors,
        }
        outputs = [kind for kind in KINDS if kind in self.kinds or requested.get(kind)]
        if self.format == "none" and outputs == ["flow"]:
            raise UserError("--format none: without images or a video, nothing would be written")
        return outputs

    @property
    def drawing(self) -> dict[str, Any]:
        """The flags that affect only images, times and tables. Unset newer ones are left out."""
        style = None if self.style == "colour" else self.style
        newer = {"style": style, "vectors": self.vectors, "pixel_size": self.pixel_size}
        return {"max_flow": self.max_flow, "fps": self.fps} | {f: v for f, v in newer.items() if v}
