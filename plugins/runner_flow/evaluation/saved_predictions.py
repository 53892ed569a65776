"""`--predictions`: score flow files from another tool, matched to a dataset's pairs by name."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner import Batch, UserError, hooks_of, notice
from runner_flow.evaluation.writer import frame_names
from runner_flow.formats import read_flow
from runner_flow.formats.flow_files import FORMATS
from runner_flow.hooks import FlowDatasetHooks

_MAX_FILES = 2_000_000
_MAX_INDEX_BYTES = 2**30
#: The most path components needed to identify a pair: FlyingThings3D's, from its pass down.
_MAX_DEPTH = 7
#: Folder names that identify a split, a rendering pass or a camera.
_IDENTIFYING_FOLDER = re.compile(
    r"(train|test)(ing)?|val|clean|final|frames_\w+|image_\w+|colored_0|other-data"
)


class SavedFlow:
    """Matches a folder's flow files to a dataset's pairs. Call it with a batch to load its flow."""

    def __init__(self, folder: Path, dataset: Any) -> None:
        files = _flow_files(folder)
        schemes = [names for names in _naming_schemes(dataset) if len({*names}) == len(names)]

        def count_matches(names: list[Path]) -> tuple[int, int]:
            """Return how many `names` have a flow file, and how many such files are not PNGs."""
            found = [files[name] for name in names if name in files]
            return len(found), sum(file.suffix.lower() != ".png" for file in found)

        names = max(schemes, key=count_matches)
        missing = [name for name in names if name not in files]
        if len(missing) == len(names):
            shortest = min(schemes[:-1] or schemes, key=lambda names: len(names[0].parts))
            raise UserError(
                f"no file is named after a pair: it has {min(files.values()).relative_to(folder)}, "
                f"where {shortest[0]}.flo or {schemes[-1][0]}.flo would do"
            )
        if missing:
            raise UserError(
                f"{len(missing):,} of {len(names):,} pairs have no file, such as {missing[0]}"
            )
        if names is schemes[-1]:
            _check_numbering(folder, files, dataset)
        passes = {folder.resolve().name, *Path(frame_names(dataset, 0)[0]).parts[-3:-2]}
        if passes == {"clean", "final"}:
            raise UserError("it is named after Sintel's other pass; name the folder above it")
        self._paths = [files[name] for name in names]
        notice(f"Scoring files like {self._paths[0]}")

    def __call__(self, batch: Batch) -> Tensor:
        flows = []
        for index, valid in zip(batch.indices, batch.extras["valid"], strict=True):
            path = self._paths[index]
            flow = torch.from_numpy(read_flow(path)).to(valid.device)
            if flow.shape[1:] != valid.shape:
                sizes = ["×".join(map(str, shape)) for shape in (flow.shape[1:], valid.shape)]
                raise UserError(f"{path} is {sizes[0]}, but its pair is {sizes[1]} (height×width)")
            if holes := int(flow[0, valid].isnan().sum()):
                raise UserError(f"{path} has no flow at {holes:,} pixels that have ground truth")
            flows.append(flow)
        return torch.stack(flows)


def _flow_files(folder: Path) -> dict[Path, Path]:
    """Map each flow file's relative path, without the extension, to the file."""
    if not folder.is_dir():
        raise UserError("there is no such folder")
    files: dict[Path, Path] = {}
    walk = os.walk(folder, followlinks=True)
    paths = (Path(parent, name) for parent, folders, names in walk for name in (*folders, *names))
    for count, path in enumerate(paths):
        if count > _MAX_FILES:
            raise UserError(f"it is over the limit of {_MAX_FILES:,} files")
        if path.suffix.lower() in FORMATS and not path.name.startswith("."):
            name = path.relative_to(folder).with_suffix("")
            # Prefer any other format to .png, which is then most likely a visualisation.
            candidates = (path, files.get(name, path))
            files[name] = min(candidates, key=lambda file: [*FORMATS].index(file.suffix.lower()))
    if not files:
        raise UserError(f"it holds no flow file ({', '.join(FORMATS)})")
    return files


def _naming_schemes(dataset: Any) -> Iterator[list[Path]]:
    """Yield each way to name the dataset's flow files, as a list with one path per pair.

    The dataset's own paths come first, from long to short. Plain numbers (000000, ...) come last.
    """
    indices, hooks = range(len(dataset)), hooks_of(dataset, FlowDatasetHooks)
    for method in (hooks.submission_name, hooks.truth_path, hooks.frame_paths):
        if method:
            results: list[Any] = [method(index) for index in indices]
            paths = [Path(a[0] if isinstance(a, tuple | list) else a) for a in results]
            parts = [path.with_suffix("").parts for path in paths]
            for depth in range(_MAX_DEPTH, 0, -1):
                if depth <= len(parts[0]):
                    yield [Path(*each[-depth:]) for each in parts]
    yield [Path(f"{index:06d}") for index in indices]


def _check_numbering(folder: Path, files: dict[Path, Path], dataset: Any) -> None:
    """Check that numbered files belong to this dataset, by their count and their index.csv.

    Otherwise the files of another split would be scored without any error.
    """
    count = sum(str(name).isdecimal() for name in files)
    if count != len(dataset):
        raise UserError(f"its {count:,} numbered files do not match the {len(dataset):,} pairs")
    rows = _index_rows(folder / "index.csv")
    if not rows:
        notice("These files are matched to the pairs by their numbers alone")
        return
    for index in range(len(dataset)):
        frames = frame_names(dataset, index)
        if not all(_identifying_suffix(frame) in rows.get(index, "") for frame in frames):
            raise UserError(f"by its index.csv, {index:06d}.flo is not for the pair {frames[0]}")


def _index_rows(path: Path) -> dict[int, str]:
    """Map file numbers to their rows in index.csv.

    Rows stay unparsed text, so that it does not matter how a spreadsheet has saved the file.
    """
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_INDEX_BYTES)
    except OSError:
        return {}
    text = raw.replace(b"\0", b"").decode("utf-8", "surrogateescape")
    lines = text.replace("\\", "/").replace('""', '"').splitlines()
    return {
        int(name[1]): line for line in lines if (name := re.search(r"\b(\d{6,9})\.flo\b", line))
    }


def _identifying_suffix(path: str) -> str:
    """Return the end of a path, from the folder that names its split, pass or camera.

    The start is ignored, since the dataset may have been moved.
    """
    parts = Path(path).parts[-_MAX_DEPTH + 1 :]
    for depth, part in enumerate(parts):
        if _IDENTIFYING_FOLDER.fullmatch(part):
            return "/".join(parts[depth:])
    return "/".join(parts[-1:])
