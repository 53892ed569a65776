"""Read and write 16-bit colour PNGs with PyAV, because Pillow keeps only the upper 8 bits."""

import io
import warnings

import numpy as np
from PIL import Image


def decode_png16(contents: bytes) -> np.ndarray:
    """Decode a PNG to H×W×3 uint16. A damaged file raises ValueError."""
    import av

    decoder = av.CodecContext.create("png", "r")
    try:
        # Pillow verifies the checksums, which FFmpeg ignores.
        with warnings.catch_warnings(action="ignore"):
            Image.open(io.BytesIO(contents), formats=["PNG"]).verify()
        (frame,) = [*decoder.decode(av.Packet(contents)), *decoder.decode(None)]
    except (av.FFmpegError, OSError, SyntaxError):
        raise ValueError("the PNG is truncated or damaged") from None
    # Read the raw buffer: FFmpeg's conversions between pixel formats are not all exact.
    channels, plane = len(frame.format.components), frame.planes[0]
    rows = np.frombuffer(bytes(plane), ">u2").reshape(frame.height, -1)[:, : frame.width * channels]
    pixels = rows.reshape(frame.height, frame.width, channels)
    return pixels[..., :3] if channels >= 3 else pixels[..., [0, 0, 0]]


def encode_png16(pixels: np.ndarray) -> bytes:
    """Encode H×W×3 pixels as a 16-bit PNG."""
    import av

    frame = av.VideoFrame.from_ndarray(pixels.astype(np.uint16, order="C"), format="rgb48be")
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, "rgb48be"
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))
