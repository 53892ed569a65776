"""Which trials keep their checkpoints, in the sweep's folder and behind --upload."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from runner.checkpoint.download import RemoteRun
from runner.checkpoint.run_dir import RunDir, is_checkpoint, locked, own_files
from runner.checkpoint.upload import Uploader
from runner.console import warn
from runner.errors import UserError
from runner.storage.files import writing_to
from runner.storage.remote import Remote, RemoteError
from runner.sweeps.process import mark_at, mark_in
from runner.sweeps.runs import read_run
from runner.sweeps.store import Trial

Keep = int | Literal["all"]


@dataclass
class Retention:
    """A trial that has failed keeps its own, for --retry to go on from."""

    folder: Path
    upload: Remote | None
    keep: Keep
    _uploaded: set[int] = field(default_factory=set)
    _dropped_there: set[int] = field(default_factory=set)

    def tidy(self, ranked: Sequence[Trial]) -> None:
        done = [trial for trial in ranked if trial.state == "done"]
        kept = done if self.keep == "all" else done[: self.keep]
        pruned = [trial for trial in ranked if trial.state == "pruned" and self.keep != "all"]
        spare = [*done[len(kept) :], *pruned]
        if self.upload:
            try:
                lacking = [trial for trial in kept if not self._is_uploaded(self.upload, trial)]
                for trial in () if lacking else spare:  # or the URL could be left with none
                    self._drop_there(self.upload, trial)
            except RemoteError as error:
                warn(f"{error}; the same command again brings the upload up to date")
        for trial in spare:
            folder = self.folder / trial.name
            if any(folder.glob("*.pth.tar")) and self._is_as_it_ended(trial):
                with suppress(UserError), locked(folder), writing_to(folder):  # unless it is in use
                    for name in filter(is_checkpoint, own_files(folder)):
                        (folder / name).unlink()

    def _is_as_it_ended(self, trial: Trial) -> bool:
        """Someone may have trained it further since."""
        folder = self.folder / trial.name
        with suppress(UserError):
            steps = read_run(folder, trial.name).steps
            is_own = mark_in(folder).get("token") == trial.token
            return is_own and steps == trial.notes.get("outcome", {"steps": steps})["steps"]
        return False

    def _is_uploaded(self, upload: Remote, trial: Trial) -> bool:
        """What the trial has failed to send is sent now."""
        folder, remote = self.folder / trial.name, upload / trial.name

        def is_there() -> bool:
            if mark_at(remote).get("token") != trial.token:
                return False
            there = RemoteRun.at(remote).sizes
            if not self._is_as_it_ended(trial):
                return any(map(is_checkpoint, there))
            own = filter(is_checkpoint, own_files(folder))
            return all(there.get(name) == (folder / name).stat().st_size for name in own)

        if trial.number not in self._uploaded and not is_there():
            if self._is_as_it_ended(trial):
                with suppress(UserError), locked(folder):
                    Uploader(remote, RunDir(folder, "", "training")).close()
            if not is_there():
                return False
        self._uploaded.add(trial.number)
        return True

    def _drop_there(self, upload: Remote, trial: Trial) -> None:
        remote = upload / trial.name
        if trial.number in self._dropped_there:
            return
        is_untouched = self._is_as_it_ended(trial) or not (self.folder / trial.name).exists()
        if is_untouched and mark_at(remote).get("token") == trial.token:
            for name in filter(is_checkpoint, RemoteRun.at(remote).sizes):
                (remote / name).remove()
        self._dropped_there.add(trial.number)
