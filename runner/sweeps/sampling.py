"""Which values to try next, and which trials to give up."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from runner.errors import UserError
from runner.sweeps.axes import Axis, Choices, Range, key_of
from runner.sweeps.evolution import Evolution, first_values
from runner.sweeps.ledger import Trial
from runner.sweeps.options import Method
from runner.sweeps.space import Space, Values
from runner.sweeps.storage import direction_of
from runner.sweeps.vetting import Goal

_TRIES = 100
_MOST_LISTED = 10
_FINISHED_BEFORE_PRUNING = 3
_STATES = {"done": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "running": TrialState.RUNNING}


def usual_method(axes: Sequence[Axis]) -> Method:
    ranges = [axis for axis in axes if isinstance(axis, Range) and not axis.points]
    wide = [axis for axis in ranges if not axis.is_whole or axis.high - axis.low >= _MOST_LISTED]
    return "tpe" if any(axis.flag != "seed" for axis in wide) else "grid"  # no seed is better


class Sampler:
    """It keeps nothing between calls, so any process proposes the same after the same trials."""

    def __init__(
        self, space: Space, goal: Goal, method: Method, seed: int, evolution: Evolution
    ) -> None:
        self.method = method
        self._space, self._goal, self._seed, self._evolution = space, goal, seed, evolution
        self.grid = space.grid() if method == "grid" else None
        # Outside a grid, a range with points is a list like any other.
        self._axes = [
            Choices(axis.flag, axis.values) if isinstance(axis, Range) and axis.points else axis
            for axis in space.axes
        ]

    def propose(self, trials: Sequence[Trial]) -> Values | None:
        """Values that no trial has had. None if there are no more."""
        tried = {key_of(trial.values) for trial in trials}
        return next((v for v in self._candidates(trials) if key_of(v) not in tried), None)

    def _candidates(self, trials: Sequence[Trial]) -> Iterator[Values]:
        if self.grid is not None:
            yield from self.grid
            return
        random = np.random.default_rng([self._seed, len(trials)])
        seed = int(random.integers(2**31))
        known = [trial for trial in trials if self._space.holds(trial.values)]
        if self.method == "evolve":
            yield from map(self._space.applied, self._children(known, random))
        elif self.method == "tpe":
            yield from self._asked(optuna.samplers.TPESampler(seed=seed), known, tries=5)
        # Also for when the others come up with nothing new.
        yield from self._asked(optuna.samplers.RandomSampler(seed), [], _TRIES)
        with suppress(UserError):  # only a space with an end can be used up
            yield from self._space.grid()

    def _children(self, known: Sequence[Trial], random: np.random.Generator) -> Iterator[Values]:
        first = first_values(self._axes, self._space.own_values())
        yield first
        scored = [
            (self._goal.cost(trial.score), trial.values)
            for trial in known
            if trial.state == "done" and trial.score is not None
        ]
        if not scored and any(trial.state == "failed" for trial in known):
            return  # its near relatives would most likely fail too
        for _ in range(_TRIES):
            yield self._evolution.child(self._axes, first, scored, random)

    def _asked(self, sampler: Any, known: Sequence[Trial], tries: int) -> Iterator[Values]:
        study = _new_study(self._goal, sampler)
        scores = [trial.score for trial in known if trial.score is not None]
        worst = max(scores, key=self._goal.cost, default=None)
        for trial in known:
            if trial.state == "failed" and worst is not None:  # or it would be drawn to the gap
                trial = replace(trial, state="done", score=worst, reports={})
            if trial.state in _STATES:
                with suppress(ValueError):  # a value between the points that there are now
                    study.add_trial(
                        _frozen(trial, [a for a in self._axes if a.flag in trial.values])
                    )
        for _ in range(tries):
            asked, point = study.ask(), {}
            for shaping in self._space.shaping:
                point[shaping.flag] = _suggested(asked, shaping)
            for axis in self._axes:
                if axis.flag not in point and self._space.has(axis.flag, point):
                    point[axis.flag] = _suggested(asked, axis)
            yield self._space.applied(point)


def is_hopeless(
    reports: Mapping[int, float], trials: Sequence[Trial], goal: Goal, first_epoch: int
) -> bool:
    """Whether its best so far is worse than the finished trials' median at its epoch."""
    study = _new_study(goal, optuna.samplers.RandomSampler())
    study.add_trials(_frozen(trial, ()) for trial in trials if trial.state == "done")
    pruner = optuna.pruners.MedianPruner(_FINISHED_BEFORE_PRUNING, first_epoch)
    return pruner.prune(study, _frozen(Trial(0, {}, "running", reports=reports), ()))


def _new_study(goal: Goal, sampler: Any) -> optuna.Study:
    """In memory: the shared one also has interrupted attempts, and values from other ranges."""
    return optuna.create_study(direction=direction_of(goal), sampler=sampler)


def _frozen(trial: Trial, axes: Sequence[Axis]) -> FrozenTrial:
    values = trial.values
    return create_trial(
        state=_STATES[trial.state],
        value=trial.score,
        params={
            a.flag: key_of(values[a.flag]) if isinstance(a, Choices) else values[a.flag]
            for a in axes
        },
        distributions={axis.flag: _distribution(axis) for axis in axes},
        intermediate_values=dict(trial.reports),
    )


def _distribution(axis: Axis) -> BaseDistribution:
    if isinstance(axis, Choices):
        return CategoricalDistribution([*map(key_of, axis.values)])
    if axis.is_whole:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.is_log)
    return FloatDistribution(axis.low, axis.high, log=axis.is_log)


def _suggested(trial: optuna.Trial, axis: Axis) -> Any:
    if isinstance(axis, Choices):
        by_key = {key_of(value): value for value in axis.values}
        return by_key[trial.suggest_categorical(axis.flag, list(by_key))]
    if axis.is_whole:
        return trial.suggest_int(axis.flag, int(axis.low), int(axis.high), log=axis.is_log)
    return axis.nearest(trial.suggest_float(axis.flag, axis.low, axis.high, log=axis.is_log))
