import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from natsort import natsorted, ns

from runner.compat import renamed
from runner.console import warn
from runner.errors import UserError

File = TypeVar("File")

_PICTURE = re.compile(r"\.(png|jpe?g|jfif|p[pg]m|bmp|tiff?|webp|gif)\Z", re.IGNORECASE)
_UNREADABLE = (".heic", ".heif", ".avif", ".jxl", ".dng")
_DEEPEST = 16
#: What macOS and Synology leave among the folders.
_LITTER = ("__MACOSX", "@eaDir")


def list_folder(folder: Path) -> list[str]:
    """In natural order (2 before 10), without hidden files. Empty unless `folder` is one."""
    try:
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    except OSError as error:
        raise UserError(f"{folder}: {str(error.strerror).lower()}", parameter="root") from None
    return natsorted(sorted(name for name in names if not name.startswith(".")), alg=ns.IGNORECASE)


def is_image_file(name: str) -> bool:
    return _PICTURE.search(name) is not None


def list_images(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """At any depth, as paths from `folder`. Links are followed, but not in a circle."""
    files: list[str] = []
    if (place := folder.resolve()) in above or len(above) > _DEEPEST:
        return files
    for name in list_folder(folder):
        if is_image_file(name) and not (folder / name).is_dir():
            files.append(name)
        elif (extension := Path(name).suffix.lower()) in _UNREADABLE:
            warn(f"{extension} files cannot be read, and are left out; save them as JPEG")
        elif name not in _LITTER and (folder / name).is_dir():
            files += [f"{name}/{file}" for file in list_images(folder / name, (*above, place))]
    return files


@renamed(share="fraction", trains="training")
def hash_split(
    files: Sequence[File], fraction: float, training: bool, name: Callable[[File], str] = str
) -> list[File]:
    """Those kept for training, or the share held out: by a hash of names, so alike in every run."""
    shuffled = sorted(files, key=lambda file: hashlib.sha256(os.fsencode(name(file))).digest())
    held = {*shuffled[: min(max(round(fraction * len(files)), 1), len(files) - 1)]}
    return [file for file in files if (file in held) != training]
