"""Evolution: each trial is a mutation of one of the best so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from runner.sweeps.axes import Axis, Choices, Range
from runner.sweeps.space import Values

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
