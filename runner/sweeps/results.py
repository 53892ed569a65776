"""What a sweep leaves in its folder, and says at its end."""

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
from runner.storage.remote import Remote
from runner.sweeps.backup import RESULTS
from runner.sweeps.comparison import (
    Cell,
    Group,
    Score,
    Table,
    best_first,
    caveats,
    comparison_table,
    grouped,
    score_labels,
)
from runner.sweeps.plots import draw_curves, draw_scores
from runner.sweeps.preflight import Objective, described
from runner.sweeps.process import mark_in
from runner.sweeps.retention import Retention
from runner.sweeps.runs import Run, as_text
from runner.sweeps.space import Space
from runner.sweeps.store import Trial, TrialStore

_MOST_SHOWN = 20
_MOST_CURVES = 50
_ORDER = ("done", "pruned", "running", "stopped", "failed")


@dataclass
class Results:
    """They are made from the ledger, so that each machine has those of all.

    Args:
        upload: Where the folder's copy is.
    """

    folder: Path
    space: Space
    objective: Objective
    store: TrialStore
    retention: Retention
    upload: Remote | None

    def ranked(self) -> list[Trial]:
        """The best first, and those that are done before all others."""

        def place(trial: Trial) -> tuple[int, bool, float]:
            return (
                _ORDER.index(trial.state),
                trial.score is None,
                self.objective.cost(trial.score or 0),
            )

        # One that has never started is from a race for the last place.
        return sorted((t for t in self.store.trials() if "is_spare" not in t.notes), key=place)

    def update(self) -> list[Trial]:
        """The table, the best config and the checkpoints, as the trials stand now."""
        with self._alone():
            ranked = self.ranked()
            self._table(ranked, with_causes=True).write_csv(self.folder / "trials.csv")
            if done := [trial for trial in ranked if trial.state == "done"]:
                title = (
                    f"# {done[0].name}, with {self.objective} of the {len(done):,} that are done\n"
                )
                write_text(self.folder / "best.yaml", title + done[0].notes["config"])
            self.retention.tidy(ranked)
        return ranked

    def conclude(self) -> list[Trial]:
        ranked = self.update()
        done = [trial for trial in ranked if trial.state == "done"]
        groups = best_first(grouped([*map(self._run, done)], self.space.flags))
        self._show(ranked, groups)
        if done:
            self._draw(ranked, groups)
        written = [name for name in RESULTS if (self.folder / name).exists()]
        notice(f"Results are in {self.folder}: {', '.join(written)}")
        return ranked

    def _show(self, ranked: Sequence[Trial], groups: list[Group]) -> None:
        counts = Counter(trial.state for trial in ranked)
        title = ", ".join(f"{count:,} {state}" for state, count in counts.items()) or "none"
        with console.section(f"Trials: {title}", timed=False):
            self._table(ranked[:_MOST_SHOWN], with_causes=False).show()
            if len(ranked) > _MOST_SHOWN:
                notice(f"and {len(ranked) - _MOST_SHOWN:,} more")
        if not groups:
            return
        runs = [run for group in groups for run in group.runs]
        if len(groups) < len(runs):
            with console.section("Over seeds", timed=False):
                comparison_table(groups[:_MOST_SHOWN], score_labels(runs)).show()
            self._warn_of_lost_seeds(ranked, groups)
        for caveat in caveats(groups):
            warn(caveat)
        best = ranked[0]
        line = (
            f"{best.name} has {self.objective}, {Score(best.score or 0)}: {described(best.values)}"
        )
        console.say(line, Fore.GREEN)
        notice(self._whereabouts(best, has_others=len(ranked) > 1))

    def _warn_of_lost_seeds(self, ranked: Sequence[Trial], groups: Sequence[Group]) -> None:
        """Pruning takes the worst seeds, which flatters the others' mean."""
        averaged = [group.settings for group in groups]
        lost = [
            f"{trial.name} ({trial.state})"
            for trial in ranked
            if trial.state != "done"
            and grouped([self._run(trial)], self.space.flags)[0].settings in averaged
        ]
        if lost:
            warn(f"these means leave out the seeds of {format_names(lost)}")

    def _whereabouts(self, trial: Trial, has_others: bool) -> str:
        folder = Path(self._run(trial).folder or Path(trial.notes["owner"]["sign"]).parents[1])
        if not self._run(trial).folder:
            if self.upload:
                return f"Its run is at {(self.upload / trial.name).url}"
            return f"It was run on {trial.notes['owner']['host']}, in {folder / trial.name}"
        if not any(folder.glob("*.pth.tar")):
            return f"Its records are in {folder}"
        deleted = f"; all but the best {self.retention.keep} lose theirs (--keep)"
        return f"Its checkpoints are in {folder}" + deleted * (
            has_others and self.retention.keep != "all"
        )

    def _table(self, trials: Sequence[Trial], with_causes: bool) -> Table:
        runs = [*map(self._run, trials)]
        labels = score_labels(runs)
        rows: list[list[Cell]] = [
            [
                trial.number,
                trial.state,
                *(run.settings.get(flag, "") for flag in self.space.flags),
                *(Score(run.scores[label]) if label in run.scores else None for label in labels),
                *[trial.notes.get("cause", "")] * with_causes,
            ]
            for trial, run in zip(trials, runs, strict=True)
        ]
        return Table(["trial", "state", *self.space.flags, *labels, *["cause"] * with_causes], rows)

    def _run(self, trial: Trial) -> Run:
        run = Run(**trial.notes["outcome"]) if trial.score is not None else Run(trial.name)
        settings = {flag: as_text(value) for flag, value in trial.values.items()}
        is_here = mark_in(self.folder / trial.name).get("token") == trial.token
        return replace(run, settings=settings, folder=str(self.folder / trial.name) * is_here)

    def _draw(self, ranked: Sequence[Trial], groups: Sequence[Group]) -> None:
        if not find_spec("matplotlib"):
            notice("Install matplotlib to get scores.png and curves.png as well")
            return
        label = self.objective.name or groups[0].runs[0].main or "loss"
        scored = [trial for trial in ranked if trial.score is not None]
        failed = [trial for trial in ranked if trial.state == "failed"]
        with self._alone():
            draw_scores([*scored, *failed], self.space.axes, label, self.folder / "scores.png")
            draw_curves(groups[:_MOST_CURVES], [label], self.folder / "curves.png")

    def _alone(self) -> Lock:
        """Several processes may share the folder."""
        return Lock(self.folder / ".results.lock")
