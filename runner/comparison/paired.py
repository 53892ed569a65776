"""Telling whether the gap between two evaluations of one set is more than chance."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.comparison import bootstrap
from runner.comparison.bootstrap import Interval
from runner.components.lookup import candidates
from runner.console import notice, warn
from runner.hooks import MetricHooks, hooks_of
from runner.reports import sample_table
from runner.reports.report import short_path
from runner.reports.sample_table import SampleTable
from runner.sweeps.runs import Run, read_run

#: With fewer samples, a percentile interval is much too narrow.
MIN_SAMPLES = 10
_Resampler = Callable[[np.ndarray], Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class Evaluation:
    """One run's evaluation of one validation set, such as "validation2"."""

    run: Run
    set_name: str
    table: SampleTable

    @property
    def report_folder(self) -> Path:
        return Path(self.run.folder, f"{self.set_name}-report")

    def scores(self) -> dict[str, float]:
        """Return the set's recorded scores, without the set's prefix."""
        prefix = "" if self.set_name == _set_names(self.run)[0] else f"{self.set_name}/"
        others = tuple(f"{name}/" for name in _set_names(self.run) if name != self.set_name)
        return {
            label.removeprefix(prefix): score
            for label, score in self.run.scores.items()
            if label.startswith(prefix) and not label.startswith(others)
        }

    def component(self, kind: str, name: str) -> Any:
        """Find a task or a metric that is installed or in a plugin. It imports nothing."""
        found = candidates(kind, name, self.run.settings.get("task"))
        return found[0].factory if found else None


@dataclass(frozen=True)
class Gap:
    """One score's difference, second minus first. It has no interval if it cannot be tested."""

    label: str
    first: float
    second: float
    interval: Interval | None
    higher_is_better: bool | None

    def verdict(self, names: Sequence[str], samples: int) -> str:
        if self.interval is None:
            return "cannot be tested: it is not an average over samples"
        low, high = self.interval.low, self.interval.high
        if low == high == 0:
            return "no difference"
        if low <= 0 <= high:
            return "may be chance"
        if self.higher_is_better is None:
            text = f"{names[1] if low > 0 else names[0]} is higher"
        else:
            text = f"{names[1] if (low > 0) == self.higher_is_better else names[0]} is better"
        return text if samples >= MIN_SAMPLES else f"{text}, on too few samples to be sure"


def evaluation_in(run: Run) -> Run | None:
    """Return a run if it has samples' scores, or else its evaluation/, if that is up to date."""
    root = Path(run.folder)
    for folder in (root, root / "evaluation"):
        if any(folder.glob(f"validation*-report/{sample_table.FILE}")):
            evaluation = read_run(folder, run.name, last=True)
            if folder == root or _is_of_current_weights(evaluation, root):
                return evaluation
            warn(f"{folder} is not of that run's best or latest weights, so it is left out")
    return None


def _is_of_current_weights(evaluation: Run, root: Path) -> bool:
    sources = (Path(evaluation.settings.get(flag, "none")) for flag in ("resume", "weights"))
    is_own = any(source.parent.name == root.resolve().name for source in sources)
    path = root / "result.json"
    result = json.loads(path.read_bytes()) if path.exists() else {}
    best_step, last_step = (result.get("best") or {}).get("step"), result.get("step")
    # Without validation, result.json has no step, and the run's table no scores to contradict.
    return is_own and (last_step is None or evaluation.steps in (best_step, last_step))


def caveats(first: Evaluation, second: Evaluation) -> Iterator[str]:
    """Yield the differences between two evaluations that may cause a gap, other than the models."""
    checksums = [each.run.data.get(each.set_name, {}).get("checksum") for each in (first, second)]
    if None not in checksums and checksums[0] != checksums[1]:
        yield "their first samples differ, in the preprocessing or in the data itself"
    ours, theirs = first.run.settings, second.run.settings
    task = first.component("task", ours.get("task", ""))
    for flag in (flag for flag in ours if ours[flag] != theirs.get(flag, ours[flag])):
        if flag.startswith("metrics_") or (task and flag in task.metric_options):
            yield f"they were scored with different --{flag}"


def _set_names(run: Run) -> list[str]:
    return sorted(run.data, key=lambda name: (len(name), name)) or ["validation"]


def evaluations_of_same_sets(first: Run, second: Run) -> Iterator[tuple[Evaluation, Evaluation]]:
    """Yield both runs' evaluations of each set that they share, whichever slot it was in."""
    ours, theirs = _evaluations(first), _evaluations(second)
    for one in ours:
        other = next((each for each in theirs if _is_same_set(one, each)), None)
        if other:
            yield one, other
        else:
            notice(f"{second.name} has no evaluation of the samples in {one.report_folder}")


def _evaluations(run: Run) -> list[Evaluation]:
    folders = {name: Path(run.folder, f"{name}-report") for name in _set_names(run)}
    return [
        Evaluation(run, name, SampleTable.read(folder))
        for name, folder in folders.items()
        if (folder / sample_table.FILE).exists()
    ]


def _is_same_set(first: Evaluation, second: Evaluation) -> bool:
    ours, theirs = (each.run.data.get(each.set_name, {}) for each in (first, second))
    names = [[*map(short_path, each.table.names)] for each in (first, second)]
    if first.table.indices != second.table.indices or names[0] != names[1]:
        return False
    # The checksum survives a move of the data, and the settings a change of the image size.
    return any(key in ours and ours[key] == theirs.get(key) for key in ("checksum", "settings"))


def measure_gaps(first: Evaluation, second: Evaluation, labels: Sequence[str]) -> list[Gap]:
    """Bootstrap the difference in each score. Both models always get the same draw of samples."""
    ours, theirs = first.scores(), second.scores()
    labels = [label for label in labels if label in ours and label in theirs]
    resamplers = [_resampler(each, labels) for each in (first, second)]
    differences: dict[str, list[np.ndarray]] = {}
    for counts in bootstrap.resamples(len(first.table.indices)):
        before, after = (resample(counts) for resample in resamplers)
        for label in before.keys() & after.keys():
            differences.setdefault(label, []).append(after[label] - before[label])
    intervals = {}
    for label, parts in differences.items():
        draws = np.hstack(parts)
        if label not in first.table.values:
            # A mean over classes is biased in the draws, which lack some of the rare classes.
            draws += theirs[label] - ours[label] - np.nanmean(draws)
        intervals[label] = bootstrap.percentile_interval(draws)
    return [
        Gap(label, ours[label], theirs[label], intervals.get(label), _direction(first, label))
        for label in labels
    ]


def _resampler(evaluation: Evaluation, labels: Sequence[str]) -> _Resampler:
    """Return a function of counts that gives those scores which it can reproduce exactly."""
    table, recorded = evaluation.table, evaluation.scores()
    task = evaluation.component("task", evaluation.run.settings.get("task", ""))
    task_resampler = task.resampler(evaluation.report_folder) if task else None
    means = {
        label: bootstrap.weighted_mean(table.values[label], table.weights[label])
        for label in labels
        if label in table.values
    }

    def resample(counts: np.ndarray) -> dict[str, np.ndarray]:
        scores = {label: mean(counts) for label, mean in means.items()}
        if task_resampler:
            scores.update(task_resampler(counts))
        return scores

    whole = resample(np.ones((1, len(table.indices))))
    exact = [
        label
        for label in labels
        if label in whole
        and math.isclose(whole[label][0], recorded[label], rel_tol=1e-5, abs_tol=1e-9)
    ]
    return lambda counts: {k: scores for k, scores in resample(counts).items() if k in exact}


def _direction(evaluation: Evaluation, label: str) -> bool | None:
    if label == evaluation.run.main and evaluation.run.higher_is_better is not None:
        return evaluation.run.higher_is_better
    direction = hooks_of(evaluation.component("metric", label), MetricHooks).higher_is_better
    return direction if isinstance(direction, bool) else None


def largest_changes(
    first: SampleTable, second: SampleTable, count: int
) -> tuple[list[int], list[int]]:
    """Return the positions of the samples where the second gained most, and where it lost most."""
    if first.ranked_by != second.ranked_by:
        return [], []
    with np.errstate(invalid="ignore"):
        gains = np.nan_to_num(first.badness() - second.badness())
    order = np.argsort(-gains, kind="stable").tolist()
    gained, lost = order[:count], order[::-1][:count]
    return [row for row in gained if gains[row] > 0], [row for row in lost if gains[row] < 0]
