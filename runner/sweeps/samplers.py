"""Evolution: each trial is a mutation of one of the best so far."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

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
from runner.sweeps.options import Method
from runner.sweeps.preflight import Objective
from runner.sweeps.space import Space, Values
from runner.sweeps.store import Trial, direction_of

_FACTORS = (0.3, 3.0)


@dataclass(frozen=True)
class Evolution:
    """How values are bred.

    Args:
        parent: Whether one of the best is drawn, or their mean is taken.
        parents: How many count as the best.
        probability: That a value is changed.
        sigma: The spread of the factor that it is scaled by.
    """

    parent: Literal["one", "mean"] = "one"
    parents: int = 5
    probability: float = 0.9
    sigma: float = 0.2

    def child(
        self,
        axes: Sequence[Axis],
        first: Values,
        scored: Sequence[tuple[float, Values]],
        random: np.random.Generator,
    ) -> dict[str, Any]:
        """`scored` are costs with their values. `first` stands in for what those lack."""
        parent = self.select(axes, [(cost, {**first, **v}) for cost, v in scored], random)
        return {a.flag: self.mutated(a, (parent or first)[a.flag], random) for a in axes}

    def select(
        self,
        axes: Sequence[Axis],
        scored: Sequence[tuple[float, Values]],
        random: np.random.Generator,
    ) -> Values | None:
        best = sorted(scored, key=lambda each: each[0])[: self.parents]
        if not best:
            return None
        # Fitness is the lead over the last of them, so that any scale and sign of score will do.
        lead = best[-1][0] - np.array([cost for cost, _ in best])
        weights = lead / lead.sum() if lead.any() else np.full(len(best), 1 / len(best))
        drawn = best[random.choice(len(best), p=weights)][1]
        if self.parent == "one":
            return drawn
        ranges = [axis for axis in axes if isinstance(axis, Range)]
        return {**drawn, **{a.flag: weights @ [v[a.flag] for _, v in best] for a in ranges}}

    def mutated(self, axis: Axis, value: Any, random: np.random.Generator) -> Any:
        changes = random.random() < self.probability
        if isinstance(axis, Choices):  # which have no scale
            is_drawn = changes and random.random() < self.sigma
            return axis.values[random.integers(len(axis.values))] if is_drawn else value
        step = changes * axis.gain * self.sigma * random.standard_normal()
        if value == 0:  # which no factor would ever move
            value = step * (axis.high - axis.low)
        else:
            value = value * np.clip(1 + step, *_FACTORS)
        if axis.is_whole:  # up or down by chance, or a small number would seldom move
            value = np.floor(value + random.random())
        return axis.nearest(float(value))


def first_values(axes: Sequence[Axis], own: Values) -> dict[str, Any]:
    """The run's own, within the limits. Where there is none, the middle or the first choice."""
    first = {}
    for axis in axes:
        value: Any = own.get(axis.flag)
        if isinstance(axis, Choices):
            first[axis.flag] = value if axis.holds(value) else axis.values[0]
        else:
            first[axis.flag] = axis.nearest(value) if type(value) in (int, float) else axis.at(0.5)
    return first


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
        self, space: Space, objective: Objective, method: Method, seed: int, evolution: Evolution
    ) -> None:
        self.method = method
        self._space, self._goal, self._seed, self._evolution = space, objective, seed, evolution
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


def should_prune(
    reports: Mapping[int, float], trials: Sequence[Trial], objective: Objective, first_epoch: int
) -> bool:
    """Whether its best so far is worse than the finished trials' median at its epoch."""
    study = _new_study(objective, optuna.samplers.RandomSampler())
    study.add_trials(_frozen(trial, ()) for trial in trials if trial.state == "done")
    pruner = optuna.pruners.MedianPruner(_FINISHED_BEFORE_PRUNING, first_epoch)
    return pruner.prune(study, _frozen(Trial(0, {}, "running", reports=reports), ()))


def _new_study(objective: Objective, sampler: Any) -> optuna.Study:
    """In memory: the shared one also has interrupted attempts, and values from other ranges."""
    return optuna.create_study(direction=direction_of(objective), sampler=sampler)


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
