"""`runner convert`: flow files in another format, as pictures or as a video."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from natsort import natsorted, ns

from runner import UserError, between, notice
from runner_flow.datasets.pairs import check_same_size
from runner_flow.formats import flow_size, kitti, read_flow, write_flow, write_image
from runner_flow.formats.flow_files import FORMATS
from runner_flow.formats.mp4 import write_mp4
from runner_flow.progress import Progress, how_many
from runner_flow.viz.colours import colour_flow
from runner_flow.viz.drawing import Captioner, Length, common_scale, legend, reach

_MOST_FILES = 2_000_000
_BY_EXTENSION = {extension: extension[1:] for extension in FORMATS}
_BY_EXTENSION |= {".jpg": "picture", ".jpeg": "picture", ".mp4": "video"}


def convert(
    source: Path,
    target: Path,
    *,
    format: Literal["flo", "flo5", "pfm", "npy", "png", "picture"] | None = None,
    max_flow: Length | None = None,
    fps: Annotated[float, between(0.01, 1000)] = 24.0,
    overwrite: bool = False,
) -> None:
    """Turn flow files into another format, into pictures or into a video.

    Args:
        source: A flow file, or a folder of them at any depth.
        target: A file whose extension tells the format, a folder, or a video's .mp4.
        format: Needed for a folder. png is KITTI's flow, and picture is a PNG to look at.
        max_flow: The motion in pixels that gets full colour. By default one for all the files.
        fps: The video's rate.
        overwrite: Replace files that are there already.
    """
    if not source.exists():
        raise UserError(f"{source} does not exist")
    by_name = None if target.is_dir() else _BY_EXTENSION.get(target.suffix.lower())
    kind = _kind(source, target, by_name, format)
    files = _flow_files(source, target) if source.is_dir() else [source]
    if kind == "video" and (other := _of_another_series(files)):
        raise UserError(f"a video is of one folder and format, unlike {files[0]} and {other}")
    sizes = [flow_size(file) for file in files]
    targets = [target] if by_name else [_inside(target, source, file, kind) for file in files]
    legends = [target / "legend.png"] * (kind == "picture" and not by_name)
    _check_targets(files, targets + legends, overwrite)

    scale = 0.0
    if kind in ("picture", "video"):
        scale = max_flow or common_scale(reach(read_flow(file)) for file in files)
    if kind == "video":
        for file, size in zip(files, sizes, strict=True):
            check_same_size(files[0], sizes[0], file, size)
        captioned = Captioner(sizes[0], scale)
        pictures = (captioned(colour_flow(flow, scale)) for flow in _each_flow(files))
        write_mp4(target, ((number / fps, each) for number, each in enumerate(pictures)), fps)
    else:
        for flow, path in zip(_each_flow(files), targets, strict=True):
            if kind == "picture":
                write_image(path, colour_flow(flow, scale))
            else:
                write_flow(path, flow)
    for path in legends:
        write_image(path, legend(scale))
    notice(
        f"Converted {how_many(len(files), 'file')} to {target}"
        + f"; full colour stands for {scale:g} px" * bool(scale)
        + ", as KITTI's flow; for a picture add --format picture" * (kind == "png" and not format)
    )


def _kind(source: Path, target: Path, by_name: str | None, asked: str | None) -> str:
    if by_name is None:
        is_like_a_file = target.suffix and (source.is_file() or not asked)
        if target.is_file() or (is_like_a_file and not target.is_dir()):
            raise UserError(f"{target}: name a folder, or a file in {', '.join(_BY_EXTENSION)}")
        if not asked:
            raise UserError(f"say what {target} is to hold, as with --format picture or npy")
        return asked
    if source.is_dir() and by_name != "video":
        raise UserError(f"{source} is a folder, so {target} must be a folder or an .mp4")
    if asked and asked != by_name and (asked, by_name) != ("picture", "png"):
        raise UserError(f"--format {asked} does not go with the name {target}")
    return asked or by_name


def _flow_files(folder: Path, target: Path) -> list[Path]:
    files, seen = [], 0
    for place, folders, names in os.walk(folder):
        seen += len(folders) + len(names)
        if seen > _MOST_FILES:
            raise UserError(f"{folder} is over the limit of {_MOST_FILES:,} files")
        visible = (name for name in folders if not name.startswith("."))
        folders[:] = [name for name in visible if Path(place, name).resolve() != target.resolve()]
        files += [path for name in names if _is_flow(path := Path(place, name))]
    if not files:
        raise UserError(f"{folder} holds no flow file ({', '.join(FORMATS)})")
    return natsorted(sorted(files), key=lambda path: path.parts, alg=ns.IGNORECASE)


def _is_flow(path: Path) -> bool:
    if path.name.startswith(".") or path.suffix.lower() not in FORMATS or not path.is_file():
        return False
    return path.suffix.lower() != ".png" or not kitti.is_image_file(path)


def _of_another_series(files: Sequence[Path]) -> Path | None:
    series = (files[0].parent, files[0].suffix.lower())
    return next((file for file in files if (file.parent, file.suffix.lower()) != series), None)


def _inside(target: Path, source: Path, file: Path, kind: str) -> Path:
    relative = file.relative_to(source) if source.is_dir() else Path(file.name)
    return target / relative.with_suffix(".png" if kind == "picture" else f".{kind}")


def _check_targets(files: Sequence[Path], targets: Sequence[Path], overwrite: bool) -> None:
    path, count = Counter(targets).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} files would become {path}; convert them one by one")
    sources = {file.resolve() for file in files}
    for path in targets:
        if path.resolve() in sources:
            raise UserError(f"{path} is one of the files to convert; name another place")
        if path.exists() and not overwrite:
            raise UserError(f"{path} is there already; add --overwrite to replace it")


def _each_flow(files: Sequence[Path]) -> Iterator[np.ndarray]:
    with Progress("Converting", len(files)) as progress:
        for file in files:
            yield read_flow(file)
            progress.advance()
