"""`runner convert`: convert flow files to another format, to images or to a video."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from natsort import natsorted, ns

from runner import ProgressBar, UserError, between, notice, pluralize, write_mp4
from runner_flow.datasets.pairs import check_same_size
from runner_flow.formats import exr, flow_size, kitti, npz, read_flow, write_flow, write_image
from runner_flow.formats.flow_files import FORMATS
from runner_flow.viz.colours import colour_flow
from runner_flow.viz.drawing import Captioner, Length, common_scale, legend, robust_max

_MAX_FILES = 2_000_000
_BY_EXTENSION = {extension: extension[1:] for extension in FORMATS}
_BY_EXTENSION |= {".jpg": "image", ".jpeg": "image", ".mp4": "video"}
#: Files with these extensions need not be flow, and are skipped in a folder if they are not.
_HOLDS_SOMETHING_ELSE = {
    ".png": kitti.is_image_file,
    ".exr": exr.is_image_file,
    ".npz": npz.holds_other_arrays,
}


def convert(
    source: Path,
    target: Path,
    *,
    format: Literal["flo", "flo5", "pfm", "npy", "png", "npz", "exr", "image", "picture"]
    | None = None,
    max_flow: Length | None = None,
    fps: Annotated[float, between(0.01, 1000)] = 24.0,
    overwrite: bool = False,
) -> None:
    """Convert flow files to another format, to images or to a video.

    Args:
        source: A flow file, or a folder that is searched recursively.
        target: A file whose extension gives the format, a folder, or an .mp4 for a video.
        format: The output format; required if the target is a folder. png is KITTI's flow format.
            image is a colour-coded PNG to look at, and picture is its older name.
        max_flow: The motion in pixels that gets full colour. By default one scale is chosen for all
            files.
        fps: The video's frame rate.
        overwrite: Replace existing files.
    """
    if format == "picture":
        format = "image"
    if not source.exists():
        raise UserError(f"{source} does not exist")
    by_extension = None if target.is_dir() else _BY_EXTENSION.get(target.suffix.lower())
    kind = _output_kind(source, target, by_extension, format)
    files = _flow_files(source, target) if source.is_dir() else [source]
    if kind == "video" and (other := _first_outlier(files)):
        raise UserError(f"a video needs one folder and format, unlike {files[0]} and {other}")
    sizes = [flow_size(file) for file in files]
    targets = (
        [target] if by_extension else [_target_path(target, source, file, kind) for file in files]
    )
    legends = [target / "legend.png"] if kind == "image" and not by_extension else []
    _check_targets(files, targets + legends, overwrite)

    scale = 0.0
    if kind in ("image", "video"):
        scale = max_flow or common_scale(robust_max(read_flow(file)) for file in files)
    if kind == "video":
        for file, size in zip(files, sizes, strict=True):
            check_same_size(files[0], sizes[0], file, size)
        add_legend = Captioner(sizes[0], scale)
        images = (add_legend(colour_flow(flow, scale)) for flow in _read_with_progress(files))
        write_mp4(target, ((number / fps, each) for number, each in enumerate(images)), fps)
    else:
        for flow, path in zip(_read_with_progress(files), targets, strict=True):
            if kind == "image":
                write_image(path, colour_flow(flow, scale))
            else:
                write_flow(path, flow)
    for path in legends:
        write_image(path, legend(scale))
    message = f"Converted {pluralize(len(files), 'file')} to {target}"
    if scale:
        message += f"; full colour stands for {scale:g} px"
    if kind == "png" and not format:
        message += ", as KITTI's flow; for an image add --format image"
    notice(message)


def _output_kind(
    source: Path, target: Path, by_extension: str | None, requested: str | None
) -> str:
    """Return the output format, from the target's extension and `--format`, which must agree."""
    if by_extension is None:
        is_like_a_file = target.suffix and (source.is_file() or not requested)
        if target.is_file() or (is_like_a_file and not target.is_dir()):
            raise UserError(f"{target}: name a folder, or a file in {', '.join(_BY_EXTENSION)}")
        if not requested:
            raise UserError(f"choose a format for {target}, such as --format image or npy")
        return requested
    if source.is_dir() and by_extension != "video":
        raise UserError(f"{source} is a folder, so {target} must be a folder or an .mp4")
    if requested and requested != by_extension and (requested, by_extension) != ("image", "png"):
        raise UserError(f"--format {requested} does not match the name {target}")
    return requested or by_extension


def _flow_files(folder: Path, target: Path) -> list[Path]:
    """List the flow files under `folder` in natural order, skipping hidden ones and `target`."""
    files, seen = [], 0
    for parent, folders, names in os.walk(folder):
        seen += len(folders) + len(names)
        if seen > _MAX_FILES:
            raise UserError(f"{folder} is over the limit of {_MAX_FILES:,} files")
        visible = (name for name in folders if not name.startswith("."))
        folders[:] = [name for name in visible if Path(parent, name).resolve() != target.resolve()]
        files += [path for name in names if _is_flow(path := Path(parent, name))]
    if not files:
        raise UserError(f"{folder} holds no flow file ({', '.join(FORMATS)})")
    return natsorted(sorted(files), key=lambda path: path.parts, alg=ns.IGNORECASE)


def _is_flow(path: Path) -> bool:
    if path.name.startswith(".") or path.suffix.lower() not in FORMATS or not path.is_file():
        return False
    is_other = _HOLDS_SOMETHING_ELSE.get(path.suffix.lower())
    return not (is_other and is_other(path))


def _first_outlier(files: Sequence[Path]) -> Path | None:
    """Return the first file whose folder or extension differs from that of `files[0]`."""
    series = (files[0].parent, files[0].suffix.lower())
    return next((file for file in files if (file.parent, file.suffix.lower()) != series), None)


def _target_path(target: Path, source: Path, file: Path, kind: str) -> Path:
    """Return the path in the `target` folder that `file` is converted to."""
    relative = file.relative_to(source) if source.is_dir() else Path(file.name)
    return target / relative.with_suffix(".png" if kind == "image" else f".{kind}")


def _check_targets(files: Sequence[Path], targets: Sequence[Path], overwrite: bool) -> None:
    path, count = Counter(targets).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} files would become {path}; convert them one by one")
    sources = {file.resolve() for file in files}
    for path in targets:
        if path.resolve() in sources:
            raise UserError(f"{path} is one of the files to convert; name another place")
        if path.exists() and not overwrite:
            raise UserError(f"{path} already exists; add --overwrite to replace it")


def _read_with_progress(files: Sequence[Path]) -> Iterator[np.ndarray]:
    with ProgressBar("Converting", len(files), unit="file") as progress:
        for file in files:
            yield read_flow(file)
            progress.advance()
