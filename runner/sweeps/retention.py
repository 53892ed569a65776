"""--keep: deleting the checkpoints of all but the best trials, locally and in the upload."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from runner.checkpoint.run_dir import RunDir, is_checkpoint, locked, own_files
from runner.checkpoint.upload import RemoteRun, Uploader
from runner.console import warn
from runner.errors import UserError
from runner.storage.files import writing_to
from runner.storage.remote import Remote, RemoteError
from runner.sweeps.process import read_mark, read_remote_token
from runner.sweeps.runs import read_run
from runner.sweeps.store import Trial


class Retention:
    """Deletes the checkpoints of all but the `keep` best trials. Failed trials keep theirs."""

    def __init__(self, folder: Path, upload: Remote | None, keep: int | Literal["all"]) -> None:
        self._folder, self.upload, self.keep = folder, upload, keep
        self._uploaded: set[int] = set()
        self._deleted_remotely: set[int] = set()

    def apply(self, ranked: Sequence[Trial]) -> None:
        kept, dropped = [trial for trial in ranked if trial.state == "done"], []
        if self.keep != "all":  # failed trials keep theirs, since --retry resumes them
            dropped = kept[self.keep :] + [trial for trial in ranked if trial.state == "pruned"]
            kept = kept[: self.keep]
        if self.upload:
            try:
                uploaded = [self._ensure_uploaded(self.upload / t.name, t) for t in kept]
                if all(uploaded):  # otherwise the upload could end up with no checkpoint
                    for trial in dropped:
                        self._delete_remote(self.upload / trial.name, trial)
            except RemoteError as error:
                warn(f"{error}; repeat the command to bring the upload up to date")
        for trial in dropped:
            folder = self._folder / trial.name
            if any(folder.glob("*.pth.tar")) and self._is_unchanged(trial):
                with suppress(UserError), locked(folder), writing_to(folder):  # skip it if in use
                    for name in filter(is_checkpoint, own_files(folder)):
                        (folder / name).unlink()

    def _is_unchanged(self, trial: Trial) -> bool:
        """Return whether the trial's local folder is still its own, and not trained further."""
        folder = self._folder / trial.name
        with suppress(UserError):
            steps = read_run(folder, trial.name).steps
            is_own = read_mark(folder).get("token") == trial.token
            return is_own and steps == trial.attrs.get("outcome", {"steps": steps})["steps"]
        return False

    def _ensure_uploaded(self, remote: Remote, trial: Trial) -> bool:
        """Upload any checkpoints that the trial failed to send. Return whether all are there."""
        if trial.number not in self._uploaded and not self._is_uploaded(remote, trial):
            if self._is_unchanged(trial):
                with suppress(UserError), locked(self._folder / trial.name):
                    Uploader(remote, RunDir(self._folder / trial.name, "", "training")).close()
            if not self._is_uploaded(remote, trial):
                return False
        self._uploaded.add(trial.number)
        return True

    def _is_uploaded(self, remote: Remote, trial: Trial) -> bool:
        if read_remote_token(remote) != trial.token:
            return False
        folder, sizes = self._folder / trial.name, RemoteRun.at(remote).sizes
        if not self._is_unchanged(trial):
            return any(map(is_checkpoint, sizes))
        checkpoints = filter(is_checkpoint, own_files(folder))
        return all(sizes.get(name) == (folder / name).stat().st_size for name in checkpoints)

    def _delete_remote(self, remote: Remote, trial: Trial) -> None:
        if trial.number in self._deleted_remotely:
            return
        is_unchanged = self._is_unchanged(trial) or not (self._folder / trial.name).exists()
        if is_unchanged and read_remote_token(remote) == trial.token:
            for name in filter(is_checkpoint, RemoteRun.at(remote).sizes):
                (remote / name).remove()
        self._deleted_remotely.add(trial.number)
