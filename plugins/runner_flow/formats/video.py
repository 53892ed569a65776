"""A video's frames, one at a time and turned as a player shows them."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner import UserError, warn
from runner_flow.formats.frames import MOST_PIXELS

MOST_FRAMES = 2_000_000
#: Not all of FFmpeg's: a playlist would have it open other files and addresses.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,mxf,dv,ivf,gif,apng,h264,hevc,yuv4mpegpipe"
_USUAL_RATE = 25.0
#: Their packets lack times, or have ones that a decoder does not give back in the same order.
_UNSEEKABLE = ("avi", "mpeg", "gif", "apng", "h264", "hevc", "asf")


class Shown(NamedTuple):
    """A frame's place in the video from 0, its time in seconds, and H×W×3 uint8 pixels."""

    number: int
    time: float
    pixels: np.ndarray


class VideoFile:
    """`length` counts packets, so a damaged file may turn out to have fewer frames."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as (container, stream):
            self.rate = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
            packets = (p for p in container.demux(stream) if p.size and not p.is_discard)
            stamps, end = [], 0
            for packet in islice(packets, MOST_FRAMES + 1):
                stamps.append(packet.pts)
                end = max(end, (packet.pts or packet.dts or 0) + (packet.duration or 0))
            self.length = len(stamps)
            if self.length > MOST_FRAMES:
                raise UserError(f"{path}: it is over the limit of {MOST_FRAMES:,} frames")
            reached, promised = float(end * (stream.time_base or 0)), _promised_seconds(stream)
            if reached and reached * (1 + 3 / self.length) < promised:  # by over three frames
                warn(f"{path} breaks off after {reached:.1f} of {promised:.1f} seconds")
            can_seek = container.format.name not in _UNSEEKABLE and None not in stamps
            self._stamps = np.sort(stamps) if can_seek else None
        with self._opened() as (container, stream):
            first = next(self._decoded(container, stream), None)
        if first is None:
            raise UserError(f"{path}: none of its frames can be decoded")
        if self._stamps is not None:  # a cut may leave packets before the first key frame
            self._stamps = self._stamps[self._stamps >= (first.pts or 0)]
            self.length = len(self._stamps)
        self._first_time = first.time
        self._stored_size = first.height, first.width
        self._turn = _turn_of(first)
        self.size: tuple[int, int] = self._upright(first).shape[:2]

    @property
    def can_seek(self) -> bool:
        return self._stamps is not None

    def frames(self, numbers: range) -> Iterator[Shown]:
        """Decoded from the start, so that numbers are exact in any kind of file."""
        with self._opened() as (container, stream):
            for number, frame in enumerate(islice(self._decoded(container, stream), numbers.stop)):
                if number in numbers:
                    is_timed = frame.time is not None and self._first_time is not None
                    time = frame.time - self._first_time if is_timed else number / self.rate
                    yield Shown(number, time, self._upright(frame))

    def at(self, numbers: range) -> list[np.ndarray]:
        """A few frames from anywhere, decoded from the key frame before them if that can be."""
        found = self._sought(numbers)
        if len(found) != len(numbers):
            found = [shown.pixels for shown in self.frames(numbers)]
        if len(found) != len(numbers):
            raise UserError(f"{self.path}: frame {numbers[len(found)]} cannot be decoded")
        return found

    def _sought(self, numbers: range) -> list[np.ndarray]:
        if self._stamps is None:
            return []
        wanted = self._stamps[numbers.start : numbers.stop : numbers.step].tolist()
        found = []
        with self._opened() as (container, stream):
            container.seek(wanted[0], stream=stream)
            with closing(self._decoded(container, stream)) as frames:
                for frame in frames:
                    found += [self._upright(frame)] if frame.pts in wanted else []
                    if frame.pts is None or frame.pts >= wanted[-1]:
                        break
        return found

    def _decoded(self, container: Any, stream: Any) -> Any:
        import av

        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                warn(f"{self.path} is damaged; frames that cannot be decoded are left out")

    def _upright(self, frame: Any) -> np.ndarray:
        from av.video.reformatter import VideoReformatter

        height, width = self._stored_size
        if (frame.height, frame.width) != (height, width):
            warn(f"{self.path} changes its size; all frames are resized to that of the first")
        # A converter of its own: a forked worker would wait for ever on the shared one's threads.
        pixels = VideoReformatter().reformat(frame, width, height, "rgb24").to_ndarray()
        is_mirrored, quarters = self._turn
        return np.ascontiguousarray(np.rot90(pixels[::-1] if is_mirrored else pixels, quarters))

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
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
                if streams[0].width * streams[0].height > MOST_PIXELS:
                    raise UserError(f"{self.path}: it is over the limit of {MOST_PIXELS:,} pixels")
                streams[0].codec_context.thread_count = 1  # threads would not outlive a fork
                yield container, streams[0]
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise UserError(f"{self.path}: {str(error.strerror).lower()}") from None
        except av.FFmpegError:
            raise UserError(
                f"{self.path}: not a video (MP4, MOV, MKV, WebM, AVI and the like), or damaged"
            ) from None


def _promised_seconds(stream: Any) -> float:
    """By the file's header; 0 if it does not say."""
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])  # Matroska's way
    ticks = stream.frames if stream.container.format.name == "avi" else stream.duration
    return float((ticks or 0) * (stream.time_base or 0))


def _turn_of(frame: Any) -> tuple[bool, int]:
    """Whether to turn it upside down as in a mirror, and then how many quarters anticlockwise."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 0
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return a * d < b * c, round(-math.atan2(b, a) / (math.pi / 2)) % 4
