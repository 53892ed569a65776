"""A run's folder: which files are its own, one run at a time, and nothing overwritten."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from runner.console import notice
from runner.errors import UserError
from runner.files import writing_to

_LATEST = "_checkpoint.pth.tar"
_LATEST_ALIAS = "_train-checkpoint.pth.tar"
_BEST = "_model_best.pth.tar"
_RECORDS = (
    "args.txt",
    "config.yaml",
    "log.txt",
    "metrics.jsonl",
    "result.json",
    # Only the events: under `--save .` these two folders may well be the user's data.
    "train/events.out.tfevents.*",
    "validation/events.out.tfevents.*",
)


class RunFolder:
    """Where one run writes.

    Args:
        root: The folder that `--save` names.
        model_name: The start of the checkpoints' names.
        phases: What the run does. One that does not train keeps out of a training run's records.
    """

    def __init__(self, root: Path, model_name: str, phases: Sequence[str]) -> None:
        self.root = root
        self.latest = root / f"{model_name}{_LATEST}"
        self.latest_alias = root / f"{model_name}{_LATEST_ALIAS}"
        self.best = root / f"{model_name}{_BEST}"
        self._trains = "training" in phases
        self.records = root
        if not self._trains and holds_training_run(root):
            self.records = root / ("evaluation" if "validation" in phases else "inference")

    def output_stem(self, name: str, epoch: int) -> Path:
        return self.root / "inference" / f"{name}.epoch-{epoch}"

    def has_as_latest(self, checkpoint: Path) -> bool:
        names = (self.latest, self.latest_alias)
        return any(name.exists() and name.samefile(checkpoint) for name in names)

    def make_room(self, outputs: Sequence[Path]) -> dict[Path, Path]:
        """Move an earlier run's files aside, with any that `outputs` would overwrite."""
        earlier = [*_records_in(self.records), *outputs]
        if self._trains:
            earlier += [self.latest, self.latest_alias, self.best]
            if holds_training_run(self.root) and (model_name := _recorded_model(self.root)):
                earlier += [
                    self.root / f"{model_name}{end}" for end in (_LATEST, _LATEST_ALIAS, _BEST)
                ]
            for side in (self.root / "evaluation", self.root / "inference"):
                if (side / "args.txt").exists():
                    earlier += [*_records_in(side), side / "previous"]
            earlier += self.root.glob("inference/*.epoch-*")
        return self.move_aside(earlier, "An earlier run's files")

    def move_aside(self, paths: Sequence[Path], what: str) -> dict[Path, Path]:
        """Move those of `paths` that exist to a new `previous/<n>/`, and return where each went."""
        present = [path for path in dict.fromkeys(paths) if path.exists() or path.is_symlink()]
        if not present:
            return {}
        shelf = self.records / "previous"
        taken = [int(old.name) for old in shelf.glob("*") if old.name.isdecimal()]
        destination = shelf / str(max(taken, default=0) + 1)
        moves = {}
        for path in present:
            base = self.records if path.is_relative_to(self.records) else self.root
            moves[path] = destination / path.relative_to(base)
            with writing_to(moves[path]):
                moves[path].parent.mkdir(parents=True, exist_ok=True)
                path.rename(moves[path])
        notice(f"{what} moved to {destination}")
        return moves


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """Hold the folder for one run. The system lets go of it when the process dies."""
    if root.exists() and not root.is_dir():
        raise UserError(f"--save {root}: this is a file, not a folder")
    lock = FileLock(root / ".lock")
    with writing_to(root):
        root.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"--save {root}: another run is using this folder; wait for it or name another"
            ) from None
    try:
        yield
    finally:
        lock.release()


def holds_training_run(root: Path) -> bool:
    return any(root.glob("train/events.out.tfevents.*")) or (
        (root / "args.txt").exists() and any(root.glob(f"*{_LATEST_ALIAS}"))
    )


def checkpoint_in(root: Path, flag: str, best: bool) -> Path | None:
    """The folder's best or latest checkpoint; failing that the other one."""
    recorded = _recorded_model(root)
    for ending in (_BEST, _LATEST) if best else (_LATEST, _BEST):
        found = sorted(path for path in root.glob(f"*{ending}") if not path.name.startswith("."))
        found = [path for path in found if path.name == f"{recorded}{ending}"] or found
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise UserError(f"--{flag} {root}: it holds several checkpoints ({names}); name one")
        if found:
            return found[0]
    return None


def _records_in(folder: Path) -> list[Path]:
    return [path for pattern in _RECORDS for path in sorted(folder.glob(pattern))]


def _recorded_model(root: Path) -> str | None:
    try:
        arguments = (root / "args.txt").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    line = re.search(r"^model: ([^/\\\n]+)$", arguments, re.MULTILINE)
    return line[1] if line else None
