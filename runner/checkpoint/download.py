"""A run's folder as it lies behind a URL, and taking it or one of its checkpoints back."""

import hashlib
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.checkpoint import run_dir
from runner.checkpoint.run_dir import RunDir
from runner.console import notice, warn
from runner.errors import UserError
from runner.runtime.distributed import World
from runner.storage.files import link, write_text, writing_to
from runner.storage.locks import Lock
from runner.storage.remote import Remote, RemoteError

_LONGEST_ARGUMENTS = 2**20


@dataclass(frozen=True)
class RemoteRun:
    """What is there now.

    Args:
        model: The one that its args.txt names.
        sizes: Of the run's own files, by relative name.
        names: Of all the files.
    """

    remote: Remote
    model: str | None
    sizes: dict[str, int]
    names: list[str]

    @classmethod
    def at(cls, remote: Remote) -> "RemoteRun":
        sizes = remote.sizes(run_dir.holds_records)
        arguments = (remote / "args.txt").start(_LONGEST_ARGUMENTS) if "args.txt" in sizes else b""
        model = run_dir.model_named_in(arguments.decode(errors="replace"))
        own = {name: size for name, size in sizes.items() if run_dir.is_own(name, model)}
        return cls(remote, model, own, list(sizes))

    @property
    def is_training_run(self) -> bool:
        return "args.txt" in self.sizes and any(name.startswith("train/") for name in self.sizes)

    def is_past_of(self, local: Path) -> bool:
        """Whether it is the run in `local`, at most as far.

        Each start of a run opens event files with names of their own, which only ever grow.
        """
        events = {
            local / name: size for name, size in self.sizes.items() if run_dir.is_events(name)
        }
        return bool(events) and all(p.exists() and p.stat().st_size >= n for p, n in events.items())


def downloaded_checkpoint(remote: Remote, best: bool) -> Path:
    """The file, or the one of a run's folder, in a cache that follows its changes."""
    if _info(remote)["type"] == "directory":
        run = RemoteRun.at(remote)
        name = run_dir.checkpoint_among(run.names, run.model, best, remote.url)
        if name is None:
            raise run_dir.no_checkpoint_in(str(remote))
        remote = remote / name
    folder = Path(torch.hub.get_dir(), "runner", hashlib.sha256(remote.url.encode()).hexdigest())
    path, stamp, partial = folder / remote.name, folder / ".version", folder / ".partial"
    with writing_to(path):
        folder.mkdir(parents=True, exist_ok=True)
        with Lock(folder / ".lock"):  # one process downloads for all
            version = ascii(sorted(_info(remote).items()))
            if not (path.exists() and stamp.exists() and stamp.read_text() == version):
                notice(f"Downloading {remote.url}")
                remote.download(partial)
                partial.replace(path)
                write_text(stamp, version)
    return path


def restore_run(remote: Remote, root: Path, world: World, is_required: bool) -> bool:
    """Bring an uploaded training run into `root`, unless it is there and has come as far.

    Returns whether there is such a run. If one `is_required`, a URL of nothing is an error.
    """
    outcome: bool | UserError = False
    try:
        outcome = world.is_main_process and _restore(remote, root, is_required)
    except UserError as error:
        outcome = error  # the other processes are waiting
    outcome = world.gather(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def refuse_if_further(remote: Remote, root: Path) -> None:
    """A copy of the run in `root` that has gone on elsewhere must not give way to its past."""
    with suppress(RemoteError):  # which the upload itself will warn of
        run = RemoteRun.at(remote)
        if run.is_training_run and _shares_a_start(run, root) and not run.is_past_of(root):
            raise UserError(
                f"{remote}: the run has gone on there since {root} was written; fetch it with "
                f"--resume {remote.url} --save {root}, or name another --upload"
            )


def _info(remote: Remote) -> dict[str, object]:
    info = remote.info()
    if info is None:
        raise UserError(f"{remote}: there is no such file or folder")
    return info


def _restore(remote: Remote, root: Path, is_required: bool) -> bool:
    has_checkpoint = run_dir.checkpoint_in(root, best=False) is not None
    try:
        if is_required and _info(remote)["type"] != "directory":
            return False
        run = RemoteRun.at(remote)
    except RemoteError as error:
        if is_required or not has_checkpoint:  # to start anew could throw away days
            raise
        warn(f"{error}; going on from {root} without a look at the upload")
        return False
    if not run.is_training_run:
        return False
    if run.is_past_of(root) and has_checkpoint:
        notice(f"{root} has come at least as far as {remote.url}, so nothing is downloaded")
    elif is_required or not has_checkpoint or _shares_a_start(run, root):
        with run_dir.locked(root):
            _download(run, root)
    return True


def _shares_a_start(run: RemoteRun, root: Path) -> bool:
    return any((root / name).exists() for name in run.sizes if run_dir.is_events(name))


def _download(run: RemoteRun, root: Path) -> None:
    notice(f"Downloading the run at {run.remote.url} into {root}")
    folder, staging = RunDir(root, run.model or "", "training"), root / ".download"
    # The latest first: a run that is still live must not have records that end before it.
    names = sorted({*run.sizes} - {folder.latest_alias.name}, key=lambda n: n != folder.latest.name)
    try:
        for name in names:
            (run.remote / name).download(staging / name)
        folder.make_room([])
        with writing_to(root):
            for name in sorted(names, key=run_dir.is_events):  # which say that all is here
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(root / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    with suppress(UserError):  # the run may have ended before its first checkpoint
        link(folder.latest, folder.latest_alias)
