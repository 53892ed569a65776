"""`--predictions`: another tool's flow files, matched to a dataset's pairs by their names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner import Batch, UserError, notice
from runner_flow.evaluation.writer import frame_names
from runner_flow.formats import read_flow
from runner_flow.formats.flow_files import FORMATS

_MOST_FILES = 2_000_000
_LARGEST_INDEX = 2**30
#: The deepest that a name has to go: FlyingThings3D's, from its pass down.
_MOST_FOLDERS = 7
_TELLING = re.compile(
    r"(train|test)(ing)?|val|clean|final|frames_\w+|image_\w+|colored_0|other-data"
)


class SavedFlow:
    """Calling it gives a batch's prediction."""

    def __init__(self, folder: Path, dataset: Any) -> None:
        files = _flow_files(folder)
        namings = [names for names in _namings(dataset) if len({*names}) == len(names)]

        def fit(names: list[Path]) -> tuple[int, int]:
            found = [files[name] for name in names if name in files]
            return len(found), sum(file.suffix.lower() != ".png" for file in found)

        names = max(namings, key=fit)
        missing = [name for name in names if name not in files]
        if len(missing) == len(names):
            shortest = min(namings[:-1] or namings, key=lambda names: len(names[0].parts))
            raise UserError(
                f"no file is named after a pair: it has {min(files.values()).relative_to(folder)}, "
                f"where {shortest[0]}.flo or {namings[-1][0]}.flo would do"
            )
        if missing:
            raise UserError(
                f"{len(missing):,} of {len(names):,} pairs have no file, such as {missing[0]}"
            )
        if names is namings[-1]:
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
    """By their path in the folder, without the extension."""
    if not folder.is_dir():
        raise UserError("there is no such folder")
    files: dict[Path, Path] = {}
    walk = os.walk(folder, followlinks=True)
    paths = (Path(place, name) for place, folders, names in walk for name in (*folders, *names))
    for count, path in enumerate(paths):
        if count > _MOST_FILES:
            raise UserError(f"it is over the limit of {_MOST_FILES:,} files")
        if path.suffix.lower() in FORMATS and not path.name.startswith("."):
            name = path.relative_to(folder).with_suffix("")
            # A .png comes last: beside another format it is most likely a picture.
            rivals = (path, files.get(name, path))
            files[name] = min(rivals, key=lambda file: [*FORMATS].index(file.suffix.lower()))
    if not files:
        raise UserError(f"it holds no flow file ({', '.join(FORMATS)})")
    return files


def _namings(dataset: Any) -> Iterator[list[Path]]:
    """Each way to name all pairs, the most telling first. The last is by number."""
    indices = range(len(dataset))
    for method in ("submission_name", "truth_path", "frame_paths"):
        if hasattr(dataset, method):
            answers = map(getattr(dataset, method), indices)
            paths = [Path(a[0] if isinstance(a, tuple | list) else a) for a in answers]
            parts = [path.with_suffix("").parts for path in paths]
            for depth in range(_MOST_FOLDERS, 0, -1):
                if depth <= len(parts[0]):
                    yield [Path(*each[-depth:]) for each in parts]
    yield [Path(f"{index:06d}") for index in indices]


def _check_numbering(folder: Path, files: dict[Path, Path], dataset: Any) -> None:
    """Numbers say nothing of the pairs: those of another split would be scored in silence."""
    count = sum(str(name).isdecimal() for name in files)
    if count != len(dataset):
        raise UserError(f"its {count:,} numbered files are not those of {len(dataset):,} pairs")
    rows = _index_rows(folder / "index.csv")
    if not rows:
        notice("Nothing but their numbers says which pairs these files are for")
    for index in range(len(dataset)) if rows else ():
        frames = frame_names(dataset, index)
        if not all(_ending(frame) in rows.get(index, "") for frame in frames):
            raise UserError(f"by its index.csv, {index:06d}.flo is not for the pair {frames[0]}")


def _index_rows(path: Path) -> dict[int, str]:
    """Each file's row as text, so that it does not matter how a spreadsheet has saved it."""
    try:
        with path.open("rb") as file:
            text = file.read(_LARGEST_INDEX).replace(b"\0", b"").decode("utf-8", "surrogateescape")
    except OSError:
        return {}
    lines = text.replace("\\", "/").replace('""', '"').splitlines()
    return {
        int(name[1]): line for line in lines if (name := re.search(r"\b(\d{6,9})\.flo\b", line))
    }


def _ending(path: str) -> str:
    """From the folder that tells its split, pass or camera: the data as a whole may have moved."""
    parts = Path(path).parts[-_MOST_FOLDERS + 1 :]
    start = next((place for place, part in enumerate(parts) if _TELLING.fullmatch(part)), -1)
    return "/".join(parts[start:])
