"""A sweep's results: trials.csv, best.yaml, the plots, and the summary on the screen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from colorama import Fore

from runner.console import console, notice, warn
from runner.errors import format_names
from runner.storage.files import write_text
from runner.storage.locks import Lock
from runner.sweeps import comparison
from runner.sweeps.backup import RESULTS
from runner.sweeps.comparison import Group, Score, Table, group_runs, score_labels
from runner.sweeps.plots import plot_curves, plot_scores
from runner.sweeps.preflight import Objective
from runner.sweeps.process import read_mark
from runner.sweeps.retention import Retention
from runner.sweeps.runs import Run, as_text, format_values
from runner.sweeps.space import Space
from runner.sweeps.store import Trial, TrialStore

_MAX_ROWS_SHOWN = 20
_MAX_CURVES = 50
_STATE_ORDER = ("done", "pruned", "running", "stopped", "failed")
_LOCK_FILE = ".results.lock"  # several processes may share the folder


@dataclass
class Results:
    """Writes and shows a sweep's results. It reads the trial store, to include all machines."""

    folder: Path
    space: Space
    objective: Objective
    store: TrialStore
    retention: Retention

    def ranked(self) -> list[Trial]:
        """Return the trials by state, with the done ones first, and then from best to worst."""
        # A spare trial was claimed beyond --trials in a race, and never started.
        trials = [trial for trial in self.store.trials() if "is_spare" not in trial.attrs]
        trials.sort(key=lambda trial: (trial.score is None, self.objective.cost(trial.score or 0)))
        return sorted(trials, key=lambda trial: _STATE_ORDER.index(trial.state))

    def update(self) -> list[Trial]:
        """Rewrite trials.csv and best.yaml, apply --keep, and return the ranked trials."""
        with Lock(self.folder / _LOCK_FILE):
            ranked = self.ranked()
            table = self._table(ranked)
            table.add_column("cause", [trial.attrs.get("cause", "") for trial in ranked])
            table.write_csv(self.folder / "trials.csv")
            if done := [trial for trial in ranked if trial.state == "done"]:
                title = f"{done[0].name}, with {self.objective} of the {len(done):,} that are done"
                write_text(self.folder / "best.yaml", f"# {title}\n{done[0].attrs['config']}")
            self.retention.apply(ranked)
        return ranked

    def summarize(self, ranked: Sequence[Trial]) -> None:
        """Show the table of trials and the best of them, and draw the plots."""
        counts = Counter(trial.state for trial in ranked)
        title = ", ".join(f"{count:,} {state}" for state, count in counts.items()) or "none"
        with console.section(f"Trials: {title}", timed=False):
            self._table(ranked[:_MAX_ROWS_SHOWN]).show()
            if len(ranked) > _MAX_ROWS_SHOWN:
                notice(f"and {len(ranked) - _MAX_ROWS_SHOWN:,} more")
        if runs := [self._to_run(trial) for trial in ranked if trial.state == "done"]:
            groups = group_runs(runs, self.space.flags)
            if len(groups) < len(runs):
                self._show_means_over_seeds(ranked, groups)
            for caveat in comparison.caveats(groups):
                warn(caveat)
            best, values = ranked[0], format_values(ranked[0].values)
            line = f"{best.name} has {self.objective}, {Score(best.score or 0)}: {values}"
            console.print(line, Fore.GREEN)
            notice(self._describe_location(best, has_others=len(ranked) > 1))
            self._plot(ranked, groups)
        written = [name for name in RESULTS if (self.folder / name).exists()]
        notice(f"Results are in {self.folder}: {', '.join(written)}")

    def _show_means_over_seeds(self, ranked: Sequence[Trial], groups: Sequence[Group]) -> None:
        labels = score_labels([run for group in groups for run in group.runs])
        with console.section("Over seeds", timed=False):
            comparison.comparison_table(groups[:_MAX_ROWS_SHOWN], labels).show()
        # Pruning removes the worst seeds, which makes the mean of the others look too good.
        averaged = [group.settings for group in groups]
        missing = [
            f"{trial.name} ({trial.state})"
            for trial in ranked
            if trial.state != "done"
            and group_runs([self._to_run(trial)], self.space.flags)[0].settings in averaged
        ]
        if missing:
            warn(f"these means leave out the seeds of {format_names(missing)}")

    def _describe_location(self, trial: Trial, has_others: bool) -> str:
        folder, owner = self.folder / trial.name, trial.attrs["owner"]
        if not self._to_run(trial).folder:
            if upload := self.retention.upload:
                return f"Its run is at {(upload / trial.name).url}"
            return f"It ran on {owner['host']}, in {Path(owner['sign']).parents[1] / trial.name}"
        if not any(folder.glob("*.pth.tar")):
            return f"Its records are in {folder}"
        if has_others and (keep := self.retention.keep) != "all":
            return f"Its checkpoints are in {folder}; only the best {keep} keep theirs (--keep)"
        return f"Its checkpoints are in {folder}"

    def _table(self, trials: Sequence[Trial]) -> Table:
        runs, table = [self._to_run(trial) for trial in trials], Table()
        table.add_column("trial", [trial.number for trial in trials])
        table.add_column("state", [trial.state for trial in trials])
        for flag in self.space.flags:
            table.add_column(flag, [run.settings.get(flag, "") for run in runs])
        for label in score_labels(runs):
            table.add_column(label, [Group([run], {}).score(label) for run in runs])
        return table

    def _to_run(self, trial: Trial) -> Run:
        """Convert a trial to a `Run`, which has a folder only if the trial's files are here."""
        run = Run(**trial.attrs["outcome"]) if trial.score is not None else Run(trial.name)
        settings = {flag: as_text(value) for flag, value in trial.values.items()}
        folder = self.folder / trial.name
        is_here = read_mark(folder).get("token") == trial.token
        return replace(run, settings=settings, folder=str(folder) if is_here else "")

    def _plot(self, ranked: Sequence[Trial], groups: Sequence[Group]) -> None:
        if not find_spec("matplotlib"):
            notice("Install matplotlib to get scores.png and curves.png as well")
            return
        label = self.objective.name or groups[0].runs[0].main or "loss"
        trials = [trial for trial in ranked if trial.score is not None or trial.state == "failed"]
        with Lock(self.folder / _LOCK_FILE):
            plot_scores(trials, self.space.axes, label, self.folder / "scores.png")
            plot_curves(groups[:_MAX_CURVES], [label], self.folder / "curves.png")
