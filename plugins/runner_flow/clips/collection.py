"""Find the clips of a tree or a list, and give each an output folder."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from runner import (
    UserError,
    describe_contents,
    list_folder,
    read_text,
    warn,
)
from runner_flow.clips.index import NAME as INDEX_NAME
from runner_flow.clips.sources import count_frames, is_animation, still_images

_VIDEO_NAME = re.compile(
    r"\.(mp4|m4v|mov|3g[p2]|mkv|webm|avi|m?2?ts|mpe?g|m2v|vob|flv|ogv|wmv|asf|mxf|dv|ivf|apng|y4m"
    r"|nut|h?26[45]|hevc|mjpe?g|obu)\Z",
    re.IGNORECASE,
)
_MAX_LIST_BYTES = 256 * 2**20
_MAX_DEPTH, _MAX_FOLDERS_SEARCHED = 32, 100
#: Up to this many images of these kinds beside each video are thumbnails, and not frames.
_THUMBNAILS_PER_VIDEO, _THUMBNAIL_EXTENSIONS = 3, (".jpg", ".jpeg", ".png", ".webp")
#: Folders that macOS and Synology add.
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")


class Collection(NamedTuple):
    """Many clips: a name for them all, and each one's output folder, relative to `--output`."""

    name: str
    clips: Mapping[Path, Path]


def find_collection(inputs: Sequence[Path], output: Path | None) -> Collection | None:
    """List the clips of a tree, of a .txt list or of several paths. None if they are one clip."""
    first = inputs[0]
    if len(inputs) > 1:
        if not all(_is_video(path) or _is_clip_file(path) or path.is_dir() for path in inputs):
            return None
        return _mirror(_expand(inputs, output))
    if first.suffix.lower() == ".txt" and not first.is_dir():
        return _mirror(_expand(_read_list(first), output))._replace(name=first.stem)
    if not first.is_dir():
        return None
    stills = still_images(first)
    if len(stills) >= 2:
        if video := _find_video(first):
            warn(
                f"{first} is read as one clip of its images, so videos such as {video} are left out"
            )
        return None
    clips = list(_clips_under(first, output))
    if clips in ([], stills):  # A folder with nothing but one stack is that clip.
        return None
    return _mirror(clips, Path(os.path.abspath(first)))  # noqa: PTH100


def _read_list(path: Path) -> list[Path]:
    """Read a text file with a path on each line, relative to that file."""
    try:
        lines = [line.strip() for line in read_text(path, _MAX_LIST_BYTES).splitlines()]
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    names = [line.strip('"') for line in lines if line.strip('"\x1a') and not line.startswith("#")]
    if not names or "\0" in "".join(names):
        raise UserError(f"{path}: it lists no clips; write one path on each line")
    return [path.parent / os.path.expanduser(name.replace("\\", "/")) for name in names]  # noqa: PTH111


def _expand(paths: Sequence[Path], output: Path | None) -> list[Path]:
    """Replace each folder by the clips in it."""
    clips = []
    for path in paths:
        found = list(_clips_under(path, output)) if path.is_dir() else [path]
        if not found:
            raise UserError(
                f"{path} holds no clips (it has {describe_contents(path)}); name where to write "
                "with --output"
            )
        clips += found
    return clips


def _clips_under(folder: Path, output: Path | None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the videos and the folders of frames in a tree, except for what runner wrote."""
    resolved = folder.resolve()
    if resolved in above or len(above) > _MAX_DEPTH or folder.name in _SYSTEM_FOLDERS:
        return
    if above and (_is_output(folder) or (output and resolved == output.resolve())):
        return
    paths = [folder / name for name in list_folder(folder)]
    videos, stills = [*filter(_is_video, paths)], still_images(folder)
    if len(stills) < 2:
        stacks = [path for path in stills if count_frames(path) > 1]
        yield from (
            path for path in paths if path in stacks or _is_video(path) or _is_clip_file(path)
        )
    else:
        are_photos = all(path.suffix.lower() in _THUMBNAIL_EXTENSIONS for path in stills)
        if not (are_photos and len(stills) <= _THUMBNAILS_PER_VIDEO * len(videos)):
            yield folder
        yield from videos
    for path in filter(Path.is_dir, paths):
        yield from _clips_under(path, output, (*above, resolved))


def _find_video(folder: Path) -> Path | None:
    """Find a video in a folder or its subfolders, among their first files."""
    for parent, folders, names in islice(os.walk(folder), _MAX_FOLDERS_SEARCHED):
        if _is_output(Path(parent)):
            folders.clear()
        elif video := next(filter(_is_video, map(Path(parent).joinpath, sorted(names))), None):
            return video
    return None


def _is_output(folder: Path) -> bool:
    return (folder / ".lock").exists() or (
        (folder / INDEX_NAME).exists() and (folder / "flow").is_dir()
    )


def _is_video(path: Path) -> bool:
    return _VIDEO_NAME.search(path.name) is not None and not path.is_dir()


def _is_clip_file(path: Path) -> bool:
    return (path.suffix.lower() == ".npy" and not path.is_dir()) or is_animation(path)


def _mirror(clips: Sequence[Path], root: Path | None = None) -> Collection:
    """Give each clip its path below `root` as its folder, without the extension if possible."""
    absolute = {Path(os.path.abspath(clip)): clip for clip in clips}  # noqa: PTH100 (it keeps links)
    root = root or Path(os.path.commonpath([path.parent for path in absolute]))
    relative = {clip: path.relative_to(root) for path, clip in absolute.items()}
    short = {c: path if c.is_dir() else path.with_suffix("") for c, path in relative.items()}
    uses = Counter(str(p).casefold() for path in short.values() for p in (path, *path.parents))
    folders = {}
    for clip, path in short.items():
        is_taken = uses[str(path).casefold()] > 1 and not clip.is_dir()
        folders[clip] = path.with_name(f"{path.name}_{clip.suffix[1:]}") if is_taken else path
    return Collection(root.name or "clips", folders)
