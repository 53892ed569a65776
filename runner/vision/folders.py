"""Listing folders of images, and splitting them into training and validation."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

from natsort import natsorted, ns

from runner.compat import renamed
from runner.components.values import Rule
from runner.console import warn
from runner.errors import UserError, pluralize

File = TypeVar("File")
#: The type of a dataset's `validation_fraction` parameter.
ValidationFraction = Annotated[float, Rule("from 0 to below 1", lambda value: 0 <= value < 1)]

_IMAGE_NAME = re.compile(r"\.(png|jpe?g|jfif|p[pg]m|bmp|tiff?|webp|gif|exr|dpx)\Z", re.IGNORECASE)
_FILM_EXTENSIONS = (".exr", ".dpx")
_UNSUPPORTED = (".heic", ".heif", ".avif", ".jxl", ".dng")
_MAX_DEPTH = 16
#: Folders that macOS and Synology add.
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")


def list_folder(folder: Path) -> list[str]:
    """List a folder's visible names in natural order (2 before 10); [] if it is not a folder."""
    try:
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    except OSError as error:
        raise UserError(f"{folder}: {str(error.strerror).lower()}", parameter="root") from None
    return natsorted(sorted(name for name in names if not name.startswith(".")), alg=ns.IGNORECASE)


def is_image_file(name: str) -> bool:
    """Tell whether a file name has the extension of a supported image format."""
    return _IMAGE_NAME.search(name) is not None


def is_stack_or_image(name: str) -> bool:
    """Tell whether a file name is that of an image, or of a NumPy array of frames."""
    return is_image_file(name) or name.lower().endswith(".npy")


def image_names(folder: Path) -> list[str]:
    """List the names of the images directly in a folder, in natural order.

    EXR and DPX files count unless there are several other images. Beside those, they usually hold
    depth or motion.
    """
    names = [n for n in list_folder(folder) if is_image_file(n) and not (folder / n).is_dir()]
    ordinary = [name for name in names if not name.lower().endswith(_FILM_EXTENSIONS)]
    if 2 <= len(ordinary) < len(names):
        warn("EXR and DPX files are skipped in a folder that holds other images")
    return ordinary if len(ordinary) >= 2 else names


def describe_contents(folder: Path) -> str:
    """Say which kinds of file a folder holds, such as "120 .heic, 2 folders"."""
    paths = [folder / name for name in list_folder(folder)]
    kinds = Counter(path.suffix.lower() or "without extension" for path in paths if path.is_file())
    parts = [f"{count:,} {kind}" for kind, count in kinds.most_common(4)]
    if folders := sum(path.is_dir() for path in paths):
        parts.append(pluralize(folders, "folder"))
    return ", ".join(parts) or "nothing"


def list_images(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """List the images under `folder` as relative paths. Follows links, except in a cycle."""
    files: list[str] = []
    if (resolved := folder.resolve()) in above or len(above) > _MAX_DEPTH:
        return files
    images = set(image_names(folder))
    for name in list_folder(folder):
        if name in images:
            files.append(name)
        elif (extension := Path(name).suffix.lower()) in _UNSUPPORTED:
            warn(f"{extension} files cannot be read and are skipped; save them as JPEG")
        elif name not in _SYSTEM_FOLDERS and (folder / name).is_dir():
            files += [f"{name}/{file}" for file in list_images(folder / name, (*above, resolved))]
    return files


@renamed(share="fraction", trains="training")
def hash_split(
    files: Sequence[File], fraction: float, training: bool, name: Callable[[File], str] = str
) -> list[File]:
    """Split files by a hash of their names. Return the training or the held-out part."""
    shuffled = sorted(files, key=lambda file: hashlib.sha256(os.fsencode(name(file))).digest())
    held_out = set(shuffled[: min(max(round(fraction * len(files)), 1), len(files) - 1)])
    return [file for file in files if (file in held_out) != training]
