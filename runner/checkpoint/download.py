"""Downloading an uploaded run, or one of its checkpoints, from a URL."""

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

_MAX_ARGS_BYTES = 2**20


@dataclass(frozen=True)
class RemoteRun:
    """A listing of a run's folder at a URL."""

    remote: Remote
    model: str | None  # as its args.txt names it
    sizes: dict[str, int]  # of the run's own files, by relative name
    names: list[str]  # of all files

    @classmethod
    def at(cls, remote: Remote) -> "RemoteRun":
        sizes = remote.sizes(run_dir.holds_records)
        arguments = (remote / "args.txt").read_head(_MAX_ARGS_BYTES) if "args.txt" in sizes else b""
        model = run_dir.model_named_in(arguments.decode(errors="replace"))
        own = {name: size for name, size in sizes.items() if run_dir.is_own(name, model)}
        return cls(remote, model, own, list(sizes))

    @property
    def is_training_run(self) -> bool:
        return "args.txt" in self.sizes and any(name.startswith("train/") for name in self.sizes)

    def is_no_further_than(self, local: Path) -> bool:
        """Return whether this is the run in `local`, at the same step or an earlier one.

        Each start of a run opens event files with names of their own, which only ever grow.
        """
        events = {local / name: n for name, n in self.sizes.items() if run_dir.is_events(name)}
        return bool(events) and all(p.exists() and p.stat().st_size >= n for p, n in events.items())


def download_checkpoint(remote: Remote, best: bool) -> Path:
    """Download a checkpoint, or that of a run's folder, unless the cached copy is current."""
    if _require_info(remote)["type"] == "directory":
        run = RemoteRun.at(remote)
        name = run_dir.checkpoint_among(run.names, run.model, best, remote.url)
        if name is None:
            raise run_dir.no_checkpoint_error(str(remote))
        remote = remote / name
    folder = Path(torch.hub.get_dir(), "runner", hashlib.sha256(remote.url.encode()).hexdigest())
    path, stamp, partial = folder / remote.name, folder / ".version", folder / ".partial"
    with writing_to(path):
        folder.mkdir(parents=True, exist_ok=True)
        with Lock(folder / ".lock"):  # one process downloads for all
            version = ascii(sorted(_require_info(remote).items()))
            if not (path.exists() and stamp.exists() and stamp.read_text() == version):
                notice(f"Downloading {remote.url}")
                remote.download(partial)
                partial.replace(path)
                write_text(stamp, version)
    return path


def restore_run(remote: Remote, root: Path, world: World, is_required: bool) -> bool:
    """Download an uploaded training run into `root`, unless `root` is at least as far along.

    Return whether there is such a run. With `is_required`, a missing URL is an error.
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


def check_upload_not_ahead(remote: Remote, root: Path) -> None:
    """Raise if the uploaded copy of the run in `root` is further along, to protect that copy."""
    with suppress(RemoteError):  # the uploader will warn of it
        run = RemoteRun.at(remote)
        if run.is_training_run and _is_same_run(run, root) and not run.is_no_further_than(root):
            raise UserError(
                f"{remote}: the run has continued there since {root} was written; fetch it with "
                f"--resume {remote.url} --save {root}, or name another --upload"
            )


def _require_info(remote: Remote) -> dict[str, object]:
    info = remote.info()
    if info is None:
        raise UserError(f"{remote}: there is no such file or folder")
    return info


def _restore(remote: Remote, root: Path, is_required: bool) -> bool:
    has_checkpoint = run_dir.find_checkpoint(root, best=False) is not None
    try:
        if is_required and _require_info(remote)["type"] != "directory":
            return False
        run = RemoteRun.at(remote)
    except RemoteError as error:
        if is_required or not has_checkpoint:  # starting over could throw away days
            raise
        warn(f"{error}; resuming from {root} without checking the upload")
        return False
    if not run.is_training_run:
        return False
    if run.is_no_further_than(root) and has_checkpoint:
        notice(f"{root} has come at least as far as {remote.url}, so nothing is downloaded")
    elif is_required or not has_checkpoint or _is_same_run(run, root):
        with run_dir.locked(root):
            _download(run, root)
    return True


def _is_same_run(run: RemoteRun, root: Path) -> bool:
    return any((root / name).exists() for name in run.sizes if run_dir.is_events(name))


def _download(run: RemoteRun, root: Path) -> None:
    notice(f"Downloading the run at {run.remote.url} into {root}")
    folder, staging = RunDir(root, run.model or "", "training"), root / ".download"
    # The latest first: a run that is still live must not have records that end before it.
    names = sorted({*run.sizes} - {folder.latest_alias.name}, key=lambda n: n != folder.latest.name)
    try:
        for name in names:
            (run.remote / name).download(staging / name)
        folder.archive_previous_run([])
        with writing_to(root):
            for name in sorted(names, key=run_dir.is_events):  # last, as they mark it complete
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(root / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    with suppress(UserError):  # the run may have ended before its first checkpoint
        link(folder.latest, folder.latest_alias)
