"""Choosing the next trial's values (grid, random, TPE or evolution), and median pruning."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import optuna
from optuna import distributions
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, create_trial

from runner.errors import UserError
from runner.sweeps.axes import Axis, Choices, Range, is_number, json_key
from runner.sweeps.options import Method, SweepOptions
from runner.sweeps.preflight import Objective
from runner.sweeps.space import Space, Values
from runner.sweeps.store import OPTUNA_STATES, Trial

_MAX_DRAWS = 100
_MAX_GRID_INTEGERS = 10
_MIN_TRIALS_TO_PRUNE = 3
_MUTATION_FACTOR_LIMITS = (0.3, 3.0)


def default_method(axes: Sequence[Axis]) -> Method:
    """Choose the default sampler: grid if all values can be listed, else TPE. Seeds are listed."""
    ranges = [a for a in axes if isinstance(a, Range) and not a.points and a.flag != "seed"]
    is_small = all(a.is_int and a.high - a.low < _MAX_GRID_INTEGERS for a in ranges)
    return "grid" if is_small else "tpe"


@dataclass(frozen=True)
class Evolution:
    """Evolutionary search: each trial is a mutation of one of the best so far."""

    options: SweepOptions

    def select(
        self, axes: Sequence[Axis], scored: Sequence[tuple[float, Values]], rng: np.random.Generator
    ) -> Values:
        """Pick the values to mutate from (cost, values) pairs: a top trial's, or their mean."""
        best = sorted(scored, key=lambda each: each[0])[: self.options.evolve_parents]
        # Weight each parent by its lead over the worst, so any scale and sign of score works.
        lead = best[-1][0] - np.array([cost for cost, _ in best])
        weights = lead / lead.sum() if lead.any() else np.full(len(best), 1 / len(best))
        drawn = best[rng.choice(len(best), p=weights)][1]
        if self.options.evolve_parent == "one":
            return drawn
        ranges = [axis for axis in axes if isinstance(axis, Range)]
        return {**drawn, **{a.flag: weights @ [v[a.flag] for _, v in best] for a in ranges}}

    def mutate(self, axis: Axis, value: Any, rng: np.random.Generator) -> Any:
        """Mutate a value: scale a number by a random factor, or sometimes redraw a choice."""
        mutates = rng.random() < self.options.evolve_probability
        if isinstance(axis, Choices):
            is_redrawn = mutates and rng.random() < self.options.evolve_sigma
            return axis.values[rng.integers(len(axis.values))] if is_redrawn else value
        step = axis.gain * self.options.evolve_sigma * rng.standard_normal()
        if mutates and value == 0:  # multiplying would never change a zero
            value = step * (axis.high - axis.low)
        elif mutates:
            value = value * np.clip(1 + step, *_MUTATION_FACTOR_LIMITS)
        if axis.is_int:  # round at random, since a small integer would otherwise seldom change
            value = np.floor(value + rng.random())
        return axis.nearest(float(value))


class Sampler:
    """Proposes the next trial's values. Given the same past trials, all processes get the same."""

    def __init__(self, space: Space, objective: Objective, options: SweepOptions) -> None:
        self._space, self._objective, self._seed = space, objective, options.sampler_seed
        self.method = options.sampler or default_method(space.axes)
        self._evolution = Evolution(options)
        self.grid = space.grid() if self.method == "grid" else []
        # The other samplers treat a range with :POINTS as a list of choices.
        self._axes = [
            Choices(axis.flag, axis.values) if isinstance(axis, Range) and axis.points else axis
            for axis in space.axes
        ]

    def propose(self, trials: Sequence[Trial]) -> Values | None:
        """Return values that no trial has had, or None if the space is exhausted."""
        tried = {json_key(trial.values) for trial in trials}
        candidates = self.grid or self._draw(trials)
        return next((values for values in candidates if json_key(values) not in tried), None)

    def _draw(self, trials: Sequence[Trial]) -> Iterator[Values]:
        rng = np.random.default_rng([self._seed, len(trials)])
        seed = int(rng.integers(2**31))
        history = [trial for trial in trials if trial.values in self._space]
        if self.method == "evolve":
            yield from map(self._space.active_values, self._evolve(history, rng))
        elif self.method == "tpe":
            yield from self._ask_optuna(TPESampler(seed=seed), history, draws=5)
        # Random draws are also the fallback when the other methods find nothing new.
        yield from self._ask_optuna(RandomSampler(seed), [], _MAX_DRAWS)
        with suppress(UserError):  # only a finite space has a grid
            yield from self._space.grid()

    def _evolve(self, history: Sequence[Trial], rng: np.random.Generator) -> Iterator[Values]:
        base = self._space.base_values()
        start = {axis.flag: _start_value(axis, base.get(axis.flag)) for axis in self._axes}
        yield start
        scored = [
            (self._objective.cost(trial.score), {**start, **trial.values})
            for trial in history
            if trial.state == "done" and trial.score is not None
        ]
        if not scored and any(trial.state == "failed" for trial in history):
            return  # small mutations of the start would most likely fail too
        for _ in range(_MAX_DRAWS):
            parent = self._evolution.select(self._axes, scored, rng) if scored else start
            yield {a.flag: self._evolution.mutate(a, parent[a.flag], rng) for a in self._axes}

    def _ask_optuna(self, sampler: Any, history: Sequence[Trial], draws: int) -> Iterator[Values]:
        study = _scratch_study(self._objective, sampler)
        scores = [trial.score for trial in history if trial.score is not None]
        worst = max(scores, key=self._objective.cost, default=None)
        for trial in history:
            if trial.state == "failed" and worst is not None:  # keeps TPE away from failing values
                trial = replace(trial, state="done", score=worst, reports={})
            if trial.state not in ("failed", "stopped"):
                with suppress(ValueError):  # the trial's value is not among the current choices
                    study.add_trial(_to_optuna(trial, self._axes))
        for _ in range(draws):
            asked = study.ask()
            point = {axis.flag: _suggest(asked, axis) for axis in self._space.branch_axes}
            for axis in self._axes:
                if axis.flag not in point and self._space.has_flag(axis.flag, point):
                    point[axis.flag] = _suggest(asked, axis)
            yield self._space.active_values(point)


def should_prune(
    reports: Mapping[int, float], trials: Sequence[Trial], objective: Objective, first_epoch: int
) -> bool:
    """Return whether to prune: the best of `reports` is worse than the done trials' median then."""
    study = _scratch_study(objective, RandomSampler())
    study.add_trials(_to_optuna(trial) for trial in trials if trial.state == "done")
    pruner = optuna.pruners.MedianPruner(_MIN_TRIALS_TO_PRUNE, first_epoch)
    return pruner.prune(study, _to_optuna(Trial(0, {}, "running", reports=reports)))


def _start_value(axis: Axis, base: Any) -> Any:
    """Return evolution's first value: `base` (clipped), or else the first choice or midpoint."""
    if isinstance(axis, Choices):
        return base if base in axis else axis.values[0]
    return axis.nearest(base) if is_number(base) else axis.interpolate(0.5)


def _scratch_study(objective: Objective, sampler: Any) -> optuna.Study:
    """Create an empty, temporary Optuna study in memory, for sampling or pruning."""
    # The shared study is unsuitable: it also holds interrupted attempts and old ranges.
    direction: Any = "maximize" if objective.higher_is_better else "minimize"
    return optuna.create_study(direction=direction, sampler=sampler)


def _to_optuna(trial: Trial, axes: Sequence[Axis] = ()) -> FrozenTrial:
    known = [(axis, trial.values[axis.flag]) for axis in axes if axis.flag in trial.values]
    return create_trial(
        state=OPTUNA_STATES[trial.state],
        value=trial.score,
        params={a.flag: json_key(value) if isinstance(a, Choices) else value for a, value in known},
        distributions={axis.flag: _distribution(axis) for axis, _ in known},
        intermediate_values=dict(trial.reports),
    )


def _distribution(axis: Axis) -> distributions.BaseDistribution:
    if isinstance(axis, Choices):
        return distributions.CategoricalDistribution([json_key(value) for value in axis.values])
    if axis.is_int:
        return distributions.IntDistribution(int(axis.low), int(axis.high), log=axis.is_log)
    return distributions.FloatDistribution(axis.low, axis.high, log=axis.is_log)


def _suggest(trial: optuna.Trial, axis: Axis) -> Any:
    if isinstance(axis, Choices):
        by_key = {json_key(value): value for value in axis.values}
        return by_key[trial.suggest_categorical(axis.flag, list(by_key))]
    if axis.is_int:
        return trial.suggest_int(axis.flag, int(axis.low), int(axis.high), log=axis.is_log)
    return axis.nearest(trial.suggest_float(axis.flag, axis.low, axis.high, log=axis.is_log))
