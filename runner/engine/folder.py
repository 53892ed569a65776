"""A run's folder: which files are its own, one run at a time, and nothing overwritten."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from filelock import FileLock, Timeout

from runner.console import notice
from runner.errors import UserError
from runner.files import writing_to

_LATEST = "_checkpoint.pth.tar"
_LATEST_ALIAS = "_train-checkpoint.pth.tar"
_BEST = "_model_best.pth.tar"
_CHECKPOINTS = (_LATEST, _LATEST_ALIAS, "_model_best*.pth.tar", "_epoch-*.pth.tar")
_RECORDS = (
    "args.txt",
    "config.yaml",
    "log.txt",
    "metrics.jsonl",
    "result.json",
    "curves.png",
    "trace.json",
    "validation*-report",
    # Only the events: under `--save .` these folders may well be the user's data.
    "train/events.out.tfevents.*",
    "validation*/events.out.tfevents.*",
)


class RunFolder:
    """Where one run writes.

    Args:
        root: The folder that `--save` names.
        model_name: The start of the checkpoints' names.
        role: "training", "evaluation", "inference" or "profile". The last three keep out of a
            training run's records.
    """

    def __init__(self, root: Path, model_name: str, role: str) -> None:
        self.root = root
        self._model_name = model_name.rpartition(".")[2]
        self.latest = root / f"{self._model_name}{_LATEST}"
        self.latest_alias = root / f"{self._model_name}{_LATEST_ALIAS}"
        self._trains = role == "training"
        keeps_out = role == "profile" or (not self._trains and holds_training_run(root))
        self.records = root / role if keeps_out else root

    def best(self, score: str | None = None) -> Path:
        """The best checkpoint by the main score, or by another one."""
        suffix = "" if score is None else "-" + re.sub(r"[^\w.@]", "-", score)
        return self.root / f"{self._model_name}_model_best{suffix}.pth.tar"

    def of_epoch(self, epoch: int) -> Path:
        return self.root / f"{self._model_name}_epoch-{epoch}.pth.tar"

    def epoch_files(self) -> list[Path]:
        """Oldest first."""
        pattern = re.compile(rf"{re.escape(self._model_name)}_epoch-(\d+)\.pth\.tar")
        matches = filter(None, (pattern.fullmatch(path.name) for path in self.root.iterdir()))
        return [self.root / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]

    def report(self, data_name: str) -> Path:
        return self.records / f"{data_name}-report"

    def output_stem(self, name: str, epoch: int) -> Path:
        return self.root / "inference" / f"{name}.epoch-{epoch}"

    def has_as_latest(self, checkpoint: Path) -> bool:
        names = (self.latest, self.latest_alias)
        return any(name.exists() and name.samefile(checkpoint) for name in names)

    def make_room(self, outputs: Sequence[Path]) -> dict[Path, Path]:
        """Move an earlier run's files aside, with any that `outputs` would overwrite."""
        earlier = [*_records_in(self.records), *outputs]
        if self._trains:
            names = [self._model_name]
            if holds_training_run(self.root) and (recorded := _recorded_model(self.root)):
                names.append(recorded)
            for name, pattern in product(names, _CHECKPOINTS):
                earlier += sorted(self.root.glob(glob.escape(name) + pattern))
            for side in (self.root / "evaluation", self.root / "inference"):
                if (side / "args.txt").exists():
                    earlier += [*_records_in(side), side / "previous"]
            earlier += self.root.glob("inference/*.epoch-*")
        had_run = (self.records / "args.txt").exists()
        what = "An earlier run's files" if had_run else "Files that this run would overwrite"
        return self.move_aside(earlier, what)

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


def checkpoint_in(root: Path, best: bool) -> Path | None:
    """The folder's best or latest checkpoint; failing that the other one."""
    recorded = _recorded_model(root)
    for ending in (_BEST, _LATEST) if best else (_LATEST, _BEST):
        found = sorted(path for path in root.glob(f"*{ending}") if not path.name.startswith("."))
        found = [path for path in found if path.name == f"{recorded}{ending}"] or found
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise UserError(f"{root} holds several checkpoints ({names}); name one")
        if found:
            return found[0]
    return None


def checkpoint_at(path: Path, best: bool, context: str = "") -> Path:
    """The file itself, or the checkpoint in a folder."""
    found = checkpoint_in(path, best) if path.is_dir() else path
    if found is None:
        raise no_checkpoint_in(path, context)
    return found


def no_checkpoint_in(root: Path, context: str = "") -> UserError:
    return UserError(f"{context}{root} holds no <Model>{_LATEST}")


def _records_in(folder: Path) -> list[Path]:
    return [path for pattern in _RECORDS for path in sorted(folder.glob(pattern))]


def _recorded_model(root: Path) -> str | None:
    try:
        arguments = (root / "args.txt").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    line = re.search(r"^model: ([^/\\\n]+)$", arguments, re.MULTILINE)
    return line[1].rpartition(".")[2] if line else None
