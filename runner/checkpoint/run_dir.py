"""A run's folder: the names of its files, its lock, and moving an earlier run's files aside."""

import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from runner.console import notice
from runner.errors import UserError, format_names
from runner.storage.files import writing_to
from runner.storage.locks import Lock

_LATEST = "_checkpoint.pth.tar"
_LATEST_ALIAS = "_train-checkpoint.pth.tar"
_BEST = "_model_best.pth.tar"
_CHECKPOINTS = (_LATEST, _LATEST_ALIAS, "_model_best*.pth.tar", "_epoch-*.pth.tar")
#: Files are first collected in this folder in `previous/`, which is then renamed atomically.
_STAGING = ".moving"
#: The file that marks a run as a trial of a sweep.
TRIAL_MARK = "trial.json"
_RECORD_FOLDERS = ("provenance", "validation*-report")
_RECORDS = (
    TRIAL_MARK,
    "args.txt",
    "config.yaml",
    "log.txt",
    "metrics.jsonl",
    "result.json",
    "curves.png",
    "trace.json",
    "tracked-*.json",
    *_RECORD_FOLDERS,
    # Only the events: under `--save .` these folders may well be the user's data.
    "train/events.out.tfevents.*",
    "validation*/events.out.tfevents.*",
)


class RunDir:
    """The paths that one run writes to.

    Args:
        root: The folder that `--save` names.
        model_name: The prefix of the checkpoints' names.
        role: "training", "evaluation", "inference" or "profile". The last three write their
            records to a subfolder if `root` holds a training run.
    """

    def __init__(self, root: Path, model_name: str, role: str) -> None:
        self.root = root
        self._model_name = model_name.rpartition(".")[2]
        self.latest = root / f"{self._model_name}{_LATEST}"
        self.latest_alias = root / f"{self._model_name}{_LATEST_ALIAS}"
        self.role = role
        self._is_training = role == "training"
        uses_subfolder = role == "profile" or (not self._is_training and holds_training_run(root))
        self.records = root / role if uses_subfolder else root

    def best(self, score: str | None = None) -> Path:
        """Return the path of the best checkpoint by the main score, or by `score`."""
        suffix = "" if score is None else "-" + re.sub(r"[^\w.@]", "-", score)
        return self.root / f"{self._model_name}_model_best{suffix}.pth.tar"

    def epoch_checkpoint(self, epoch: int) -> Path:
        return self.root / f"{self._model_name}_epoch-{epoch}.pth.tar"

    def epoch_files(self) -> list[Path]:
        """Return the checkpoints that --keep_checkpoints has kept, the oldest first."""
        pattern = re.compile(rf"{re.escape(self._model_name)}_epoch-(\d+)\.pth\.tar")
        matches = filter(None, (pattern.fullmatch(path.name) for path in self.root.iterdir()))
        return [self.root / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]

    def report(self, data_name: str) -> Path:
        return self.records / f"{data_name}-report"

    def output_stem(self, name: str, epoch: int) -> Path:
        return self.root / "inference" / f"{name}.epoch-{epoch}"

    def is_latest_checkpoint(self, checkpoint: Path) -> bool:
        names = (self.latest, self.latest_alias)
        return any(name.exists() and name.samefile(checkpoint) for name in names)

    def archive_previous_run(self, outputs: Sequence[Path]) -> dict[Path, Path]:
        """Move an earlier run's files, and any existing `outputs`, to `previous/<n>/`."""
        earlier = [*_records_in(self.records), *outputs]
        if self._is_training:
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
        return self.archive(earlier, what)

    def archive(self, paths: Sequence[Path], what: str) -> dict[Path, Path]:
        """Move the existing `paths` to a new `previous/<n>/`. Return each one's new path."""
        present = [path for path in dict.fromkeys(paths) if path.exists() or path.is_symlink()]
        if not present:
            return {}
        previous = self.records / "previous"
        destination = previous / next_number(old.name for old in previous.glob("*"))
        moves = {}
        with writing_to(destination):
            for path in present:
                base = self.records if path.is_relative_to(self.records) else self.root
                moves[path] = destination / path.relative_to(base)
                staged = previous / _STAGING / path.relative_to(base)
                staged.parent.mkdir(parents=True, exist_ok=True)
                path.rename(staged)
            (previous / _STAGING).rename(destination)
        notice(f"{what} moved to {destination}")
        return moves


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """Lock a folder for one run. The lock is released if the process dies."""
    if root.exists() and not root.is_dir():
        raise UserError(f"--save {root}: this is a file, not a folder")
    if any(root.glob(f"trial-*/{TRIAL_MARK}")):
        raise UserError(f"--save {root}: it holds a sweep; name a folder of the run's own")
    lock = Lock(root / ".lock", guards=root)
    with writing_to(root):
        root.mkdir(parents=True, exist_ok=True)
        if not lock.acquire(timeout=0):
            raise UserError(
                f"--save {root}: another run is using this folder; wait for it or name another"
            )
    try:
        yield
    finally:
        lock.release()


def undo_interrupted_move(root: Path) -> None:
    """Restore a run's files if a process was killed while it moved them to `previous/`."""
    staging = root / "previous" / _STAGING
    if not staging.is_dir():
        return
    with locked(root), writing_to(root):
        _merge(staging, root)
    notice(f"A move to {staging.parent} was cut short, so its files are back in {root}")


def _merge(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for inner in list(source.iterdir()):
            _merge(inner, target / inner.name)
        source.rmdir()
    else:
        source.rename(target)


def holds_training_run(root: Path) -> bool:
    has_events = any(root.glob("train/events.out.tfevents.*"))
    return has_events or ((root / "args.txt").exists() and any(root.glob(f"*{_LATEST_ALIAS}")))


def find_checkpoint(root: Path, best: bool) -> Path | None:
    """Return a folder's best or latest checkpoint, falling back to the other kind."""
    names = [path.name for path in root.glob("*.pth.tar")]
    name = checkpoint_among(names, _recorded_model(root), best, str(root))
    return root / name if name else None


def checkpoint_among(names: Sequence[str], model: str | None, best: bool, where: str) -> str | None:
    """Pick the best or latest checkpoint from file names. `where` names the folder in errors."""
    endings = (_BEST, _LATEST) if best else (_LATEST, _BEST)
    for ending in endings:
        found = sorted(name for name in names if name.endswith(ending) and name[0] != ".")
        found = [name for name in found if name == f"{model}{ending}"] or found
        if len(found) > 1:
            raise UserError(f"{where} holds several checkpoints ({', '.join(found)}); name one")
        if found:
            return found[0]
    return None


def resolve_checkpoint(path: Path, best: bool, context: str = "") -> Path:
    """Return `path` if it is a file, and otherwise the checkpoint in that folder."""
    found = find_checkpoint(path, best) if path.is_dir() else path
    if found is None:
        raise no_checkpoint_error(path, context)
    return found


def no_checkpoint_error(root: Path | str, context: str = "") -> UserError:
    below = sorted(root.glob(f"*/*{_LATEST}")) if isinstance(root, Path) else []
    runs = format_names(list(dict.fromkeys(str(path.parent) for path in below)))
    hint = f"; see {runs}" if below else ""
    return UserError(f"{context}{root} holds no <Model>{_LATEST}{hint}")


def next_number(taken: Iterable[str]) -> str:
    """Return the next number after the `taken` names, to name a new folder in `previous/`."""
    return str(max((int(name) for name in taken if name.isdecimal()), default=0) + 1)


def own_files(root: Path) -> list[str]:
    """List the records and checkpoints of the run in a folder, as relative names."""
    model = _recorded_model(root) if holds_training_run(root) else None
    paths = [*_records_in(root), *root.glob("*.pth.tar")]
    paths += [path for folder in _RECORD_FOLDERS for path in root.glob(f"{folder}/**/*")]
    names = [path.relative_to(root).as_posix() for path in paths if path.is_file()]
    return [name for name in names if is_own(name, model)]


def is_own(name: str, model: str | None) -> bool:
    """Return whether a relative file name is a run's log or record, or a checkpoint of `model`."""
    checkpoints = [glob.escape(model) + ending for ending in _CHECKPOINTS] if model else []
    patterns = (*_RECORDS, *(f"{folder}/*" for folder in _RECORD_FOLDERS), *checkpoints)
    return "/." not in name and any(fnmatchcase(name, pattern) for pattern in patterns)


def holds_records(subfolder: str) -> bool:
    return re.fullmatch(r"train|provenance|validation\d*(-report)?", subfolder) is not None


def is_events(name: str) -> bool:
    return "/events.out.tfevents." in name


def is_checkpoint(name: str) -> bool:
    return name.endswith(".pth.tar")


def latest_for_best(best: Path) -> Path | None:
    """Return the path of the latest checkpoint beside a best one, or None for any other file."""
    match = re.fullmatch(r"(.+)_model_best.*\.pth\.tar", best.name)
    return best.with_name(match[1] + _LATEST) if match else None


def is_latest(name: str) -> bool:
    return name.endswith((_LATEST, _LATEST_ALIAS))


def epoch_of(name: str) -> int | None:
    """Return the epoch in the name of a --keep_checkpoints file, or None for other names."""
    match = re.search(r"_epoch-(\d+)\.pth\.tar$", name)
    return int(match[1]) if match else None


def model_named_in(arguments: str) -> str | None:
    """Return the model's name from the text of args.txt."""
    line = re.search(r"^model: ([^/\\\n]+)$", arguments, re.MULTILINE)
    return line[1].rpartition(".")[2] if line else None


def _records_in(folder: Path) -> list[Path]:
    return [path for pattern in _RECORDS for path in sorted(folder.glob(pattern))]


def _recorded_model(root: Path) -> str | None:
    with suppress(OSError):
        return model_named_in((root / "args.txt").read_text(encoding="utf-8", errors="replace"))
    return None
