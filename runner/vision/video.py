"""Decode a video frame by frame, rotated as a player would show it."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.console import warn
from runner.errors import UserError
from runner.vision.pixels import MAX_FRAMES, MAX_PIXELS, Pixels

#: Streams of frames without a container.
_RAW_STREAMS = ("h264", "hevc", "vvc", "mpegvideo", "m4v", "mjpeg", "jpeg_pipe", "obu", "av1")
#: In these containers, packet timestamps are missing or do not match the decoder's output order.
_UNSEEKABLE = ("avi", "mpeg", "gif", "apng", "asf", *_RAW_STREAMS)
#: The allowed containers. Others, such as playlists, could make FFmpeg open other files or URLs.
_CONTAINERS = "mov,matroska,mpegts,flv,ogg,mxf,dv,ivf,nut,yuv4mpegpipe," + ",".join(_UNSEEKABLE)
_DEFAULT_FPS = 25.0
#: The typical number of frames from a key frame to one that is sought.
_KEY_FRAME_INTERVAL = 100


class DecodedFrame(NamedTuple):
    """A decoded frame: its number from 0, its time in seconds, and H×W×3 uint8 pixels."""

    number: int
    time: float
    pixels: np.ndarray


class VideoFile:
    """A video file, whose frames can be read in order or by their numbers.

    Attributes:
        path: The file.
        size: The frames' height and width.
        rate: Frames per second.
        length: The number of packets, so a damaged file may turn out to have fewer frames.
        pixel_aspect: A pixel's width divided by its height.
        is_deep_grey: Whether it has one channel of more than 8 bits, as from a scientific camera.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as (container, stream):
            self.rate = float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)
            aspect = float(stream.sample_aspect_ratio or 1)
            packets = (p for p in container.demux(stream) if p.size and not p.is_discard)
            timestamps, end = [], 0
            for packet in islice(packets, MAX_FRAMES + 1):
                timestamps.append(packet.pts)
                end = max(end, (packet.pts or packet.dts or 0) + (packet.duration or 0))
            self.length = len(timestamps)
            if self.length > MAX_FRAMES:
                raise UserError(f"{path}: it is over the limit of {MAX_FRAMES:,} frames")
            reached, declared = float(end * (stream.time_base or 0)), _declared_seconds(stream)
            if reached and reached * (1 + 3 / self.length) < declared:  # Allow 3 missing frames.
                warn(f"{path} breaks off after {reached:.1f} of {declared:.1f} seconds")
            can_seek = container.format.name not in _UNSEEKABLE and None not in timestamps
            self._timestamps = np.sort(timestamps) if can_seek else None
        with self._open() as (container, stream):
            first = next(self._decode(container, stream), None)
        if first is None:
            raise UserError(f"{path}: none of its frames can be decoded")
        if self._timestamps is not None:  # a cut may leave packets before the first key frame
            self._timestamps = self._timestamps[self._timestamps >= (first.pts or 0)]
            self.length = len(self._timestamps)
        self._first_time = first.time
        self._stored_size = first.height, first.width
        self._orientation = _orientation_of(first)
        self.size: tuple[int, int] = self._to_pixels(first, False).values.shape[:2]
        self.pixel_aspect = 1 / aspect if self._orientation[1] % 2 else aspect
        self.is_deep_grey = _is_grey(first) and _bit_depth(first) > 8

    @property
    def can_seek(self) -> bool:
        """Whether `read_frames` can jump to a key frame, or has to decode from the start."""
        return self._timestamps is not None

    def frames(self, numbers: range) -> Iterator[DecodedFrame]:
        """Yield the frames in `numbers`. Decoding starts at frame 0, so the numbering is exact."""
        for number, pixels in self.pixels(numbers, keep_depth=False):
            yield DecodedFrame(number, pixels.time or 0.0, pixels.values)

    def read_frames(self, numbers: range) -> list[np.ndarray]:
        """Return the frames in `numbers` as H×W×3 arrays, seeking to a key frame if possible."""
        return [pixels.values for pixels in self.read_pixels(numbers, keep_depth=False)]

    def pixels(self, numbers: range, keep_depth: bool = True) -> Iterator[tuple[int, Pixels]]:
        """Like `frames`, but yield each number with the values for `ImageReader.to_rgb`."""
        with self._open() as (container, stream):
            for number, frame in enumerate(islice(self._decode(container, stream), numbers.stop)):
                if number in numbers:
                    yield number, self._to_pixels(frame, keep_depth, number)

    def read_pixels(self, numbers: range, keep_depth: bool = True) -> list[Pixels]:
        """Like `read_frames`, but return the values for `ImageReader.to_rgb`."""
        found = self._read_by_seeking(numbers, keep_depth)
        if len(found) != len(numbers):
            found = [pixels for _, pixels in self.pixels(numbers, keep_depth)]
        if len(found) != len(numbers):
            raise UserError(f"{self.path}: frame {numbers[len(found)]} cannot be decoded")
        return found

    def sample_pixels(self, numbers: range) -> Iterator[Pixels]:
        """Yield frames that are far apart, without decoding all between them if possible."""
        if self.can_seek and numbers.step > _KEY_FRAME_INTERVAL:
            for number in numbers:
                yield from self._read_by_seeking(range(number, number + 1), keep_depth=True)
        else:
            yield from (pixels for _, pixels in self.pixels(numbers))

    def _read_by_seeking(self, numbers: range, keep_depth: bool) -> list[Pixels]:
        """Read frames by seeking. The result is incomplete if seeking is impossible or fails."""
        if self._timestamps is None:
            return []
        wanted = self._timestamps[numbers.start : numbers.stop : numbers.step].tolist()
        found = []
        with self._open() as (container, stream):
            container.seek(wanted[0], stream=stream)
            with closing(self._decode(container, stream)) as frames:
                for frame in frames:
                    if frame.pts in wanted:
                        found.append(self._to_pixels(frame, keep_depth))
                    if frame.pts is None or frame.pts >= wanted[-1]:
                        break
        return found

    def _decode(self, container: Any, stream: Any) -> Any:
        import av

        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                warn(f"{self.path} is damaged; frames that cannot be decoded are left out")

    def _to_pixels(self, frame: Any, keep_depth: bool, number: int = 0) -> Pixels:
        """Convert a decoded frame, at the first frame's size and with its orientation."""
        if (frame.height, frame.width) != self._stored_size:
            warn(f"{self.path} changes its size; all frames are resized to that of the first")
        pixels = decoded_pixels(frame, *self._stored_size, keep_depth)
        is_mirrored, quarters = self._orientation
        values = np.rot90(pixels.values[::-1] if is_mirrored else pixels.values, quarters)
        is_timed = frame.time is not None and self._first_time is not None
        time = frame.time - self._first_time if is_timed else number / self.rate
        return replace(pixels, values=np.ascontiguousarray(values), time=time)

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        import av

        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
        # Before PyAV 19, which has dropped this argument, a tag that is not UTF-8 is an error.
        is_strict = int(av.__version__.partition(".")[0]) < 19
        lenient: dict[str, Any] = {"metadata_errors": "ignore"} if is_strict else {}
        try:
            source = f"file:{self.path.absolute()}"
            with av.open(source, container_options=options, **lenient) as container:
                cover = av.stream.Disposition.attached_pic
                streams = [s for s in container.streams.video if not s.disposition & cover]
                if not streams or streams[0].codec_context is None:
                    raise UserError(f"{self.path}: it has no video that can be decoded")
                if streams[0].width * streams[0].height > MAX_PIXELS:
                    raise UserError(f"{self.path}: it is over the limit of {MAX_PIXELS:,} pixels")
                streams[0].codec_context.thread_count = 1  # threads would not outlive a fork
                yield container, streams[0]
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise UserError(f"{self.path}: {str(error.strerror).lower()}") from None
        except av.FFmpegError:
            raise UserError(
                f"{self.path}: not a video (MP4, MOV, MKV, WebM, AVI and the like), or damaged"
            ) from None


def decoded_pixels(frame: Any, height: int, width: int, keep_depth: bool) -> Pixels:
    """Convert a PyAV frame to 8-bit RGB, or with `keep_depth` to as many bits as it has."""
    bits = min(_bit_depth(frame), 16)
    if bits <= 8 or not keep_depth:
        return Pixels(_reformat(frame, height, width, "rgb24"), 255, is_rgb=True)
    is_rgb = not _is_grey(frame)
    values = _reformat(frame, height, width, "rgb48le" if is_rgb else "gray16le")
    return Pixels(values.reshape(height, width, -1) >> (16 - bits), 2**bits - 1, is_rgb)


def _reformat(frame: Any, height: int, width: int, pixel_format: str) -> np.ndarray:
    import av
    from av.video.reformatter import Colorspace, VideoReformatter

    # Use a new converter: a forked worker would deadlock on the shared one's threads.
    convert = partial(VideoReformatter().reformat, frame, width, height, pixel_format)
    try:
        return convert().to_ndarray()
    except av.FFmpegError:
        warn("FFmpeg cannot convert a video's colour matrix, so its colours are approximate")
        return convert(src_colorspace=Colorspace.ITU709).to_ndarray()


def _bit_depth(frame: Any) -> int:
    return int(frame.format.components[0].bits)


def _is_grey(frame: Any) -> bool:
    return bool(frame.format.name.startswith(("gray", "ya")))


def _declared_seconds(stream: Any) -> float:
    """Return the duration that the file's header declares, or 0 if it has none."""
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])  # Matroska has this tag.
    ticks = stream.frames if stream.container.format.name == "avi" else stream.duration
    return float((ticks or 0) * (stream.time_base or 0))


def _orientation_of(frame: Any) -> tuple[bool, int]:
    """Return how to turn a frame upright: (flip vertically first, anticlockwise quarter turns)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 0
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return a * d < b * c, round(-math.atan2(b, a) / (math.pi / 2)) % 4
