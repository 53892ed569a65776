"""Generated test footage, and a model that reads the true motion from its colours."""

import json
from fractions import Fraction
from pathlib import Path
from typing import ClassVar

import av
import numpy as np
import tifffile
import torch
from PIL import Image
from torch import nn

from runner_flow.formats import read_flow

FLOW = "--model Ruler --output out"
PLACES = [(0, 0), (1, 0), (3, 1), (6, 1), (10, -2)]


class Ruler(nn.Module):
    """An exact flow model for frames whose red and green encode scene coordinates."""

    size_multiple = 1
    calls: ClassVar = []

    def forward(self, frames, start=None):
        if frames.any():  # skip the blank frames that measure its memory
            Ruler.calls.append((tuple(frames.shape[-2:]), start))
        return frames[:, :2, 0] - frames[:, :2, 1]


def scene_image(x=0, y=0, size=(20, 30)):
    """Return an H×W×3 image of the scene, moved right by x and down by y."""
    rows, columns = np.indices(size)
    return np.stack([100 + columns - x, 100 + rows - y, 0 * rows], -1).astype(np.uint8)


def write_frames(places, folder="frames", names=None, size=(20, 30)):
    Path(folder).mkdir(exist_ok=True)
    for number, place in enumerate(places):
        name = names[number] if names else f"{number}.png"
        Image.fromarray(scene_image(*place, size)).save(Path(folder, name))
    return Path(folder)


def write_video(path, images, lossless=True, ticks=None, turn=None, options=None):
    """Write ten frames per second, unless `ticks` gives each frame's time in hundredths."""
    with av.open(f"file:{path}", "w") as container:
        codec, pixels = ("libx264rgb", "rgb24") if lossless else ("libx264", "yuv420p")
        stream = container.add_stream(codec, 10, options or {"qp": "0"})
        stream.height, stream.width, stream.pix_fmt = *images[0].shape[:2], pixels
        stream.codec_context.time_base = Fraction(1, 100)
        if turn:
            stream.set_display_rotation(*turn)
        for number, each in enumerate(images):
            frame = av.VideoFrame.from_ndarray(each, format="rgb24")
            frame.pts = ticks[number] if ticks else 10 * number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Path(path)


def motions(folder="out/flow"):
    """Map the name of each flow file to its vector, which must be the same at every pixel."""
    flows = {path.name: read_flow(path) for path in sorted(Path(folder).iterdir())}
    assert all((flow == flow[:, :1, :1]).all() for flow in flows.values())
    return {name: tuple(flow[:, 0, 0].tolist()) for name, flow in flows.items()}


def texture(size, seed=0):
    """Return a random 1×3×H×W image with detail at several scales."""
    generator = torch.Generator().manual_seed(seed)
    layers = [
        torch.rand(1, 3, size[0] // n + 2, size[1] // n + 2, generator=generator) for n in (3, 9)
    ]
    return 127 * sum(nn.functional.interpolate(layer, size, mode="bilinear") for layer in layers)


def clip(**options):
    return write_video("clip.mp4", [scene_image(*place) for place in PLACES], **options)


def index():
    return json.loads(Path("out/index.json").read_text())


def write_split_ome(folder, axis, parts, channels=1):
    """Write one OME recording as a file for each stack of pages, split along the `axis` T or C."""
    count, length, height, width = parts.shape
    uuids = [f"urn:uuid:0000000{n}-0000-0000-0000-000000000000" for n in range(count)]
    per_file = length // channels if axis == "T" else 1
    places = "".join(
        f'<TiffData First{axis}="{n * per_file}" PlaneCount="{length}">'
        f'<UUID FileName="{n}.ome.tif">{uuid}</UUID></TiffData>'
        for n, uuid in enumerate(uuids)
    )
    times, channels = (count * length // channels, channels) if axis == "T" else (length, count)
    order = "XYCTZ" if axis == "T" else "XYTCZ"
    sizes = f'SizeX="{width}" SizeY="{height}" SizeZ="1" SizeT="{times}" SizeC="{channels}"'
    Path(folder).mkdir(exist_ok=True)
    for n, uuid in enumerate(uuids):
        header = (
            f'<?xml version="1.0"?><OME UUID="{uuid}"><Image><Pixels DimensionOrder="{order}" '
            f'Type="uint8" {sizes}>{places}</Pixels></Image></OME>'
        )
        options = {"description": header, "metadata": None, "ome": False}
        tifffile.imwrite(f"{folder}/{n}.ome.tif", parts[n], photometric="minisblack", **options)
