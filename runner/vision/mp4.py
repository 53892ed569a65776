"""Write MP4 videos that ordinary players can open: H.264, 4:2:0, with even sides."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from runner.errors import UserError
from runner.storage.files import atomic_write

_TICKS = 90_000
#: The limits of H.264 level 5.1. Many hardware decoders refuse larger frames.
_MAX_PIXELS, _MAX_SIDE = 4096 * 2304, 4096
_BT709, _LIMITED_RANGE = 1, 1


def mp4_scale(height: float, width: float) -> float:
    """Return the factor, at most 1, that shrinks a frame to a size that players can decode."""
    return min(1, _MAX_SIDE / max(height, width), math.sqrt(_MAX_PIXELS / (height * width)))


def write_mp4(path: Path, images: Iterable[tuple[float, np.ndarray]], rate: float) -> None:
    """Write a video from pairs of a time in seconds and an H×W×3 uint8 image, all of one size."""
    with mp4_writer(path, rate) as add:
        for time, image in images:
            add(time, image)


@contextmanager
def mp4_writer(
    path: Path, rate: float, pixel_aspect: float = 1.0
) -> Iterator[Callable[[float, np.ndarray], None]]:
    """Open a video, and yield a function `add(time, image)` for one thread to call in order.

    Players show each pixel `pixel_aspect` times as wide as it is high.
    """
    import av

    if "libx264" not in av.codecs_available:
        raise UserError(f"{path}: this build of PyAV has no H.264 encoder; install it with pip")
    with atomic_write(path) as file, av.open(file, "w", format="mp4") as container:
        # The fastest preset, which holds few frames in memory, with two cheap tools turned back on.
        options = {"crf": "18", "preset": "ultrafast", "threads": "2"}
        # Without cpu-independent, AVX-512 gives a different file for the same frames each time.
        options["x264-params"] = "cabac=1:deblock=0,0:cpu-independent=1"
        stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), options)
        codec, tick = stream.codec_context, -1
        codec.time_base, codec.pix_fmt = Fraction(1, _TICKS), "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        if pixel_aspect != 1:
            codec.sample_aspect_ratio = Fraction(pixel_aspect).limit_denominator(1000)

        def add(time: float, image: np.ndarray) -> None:
            nonlocal tick
            even = np.pad(image, [(0, side % 2) for side in image.shape[:2]] + [(0, 0)], "edge")
            if tick < 0:
                codec.height, codec.width = even.shape[:2]
            frame = av.VideoFrame.from_ndarray(even, format="rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            requested = round(time * _TICKS)
            tick = requested if requested > tick else tick + max(round(_TICKS / rate), 1)
            frame.pts, frame.time_base = tick, codec.time_base
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode(None))
