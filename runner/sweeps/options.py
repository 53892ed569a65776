"""The flags that a sweep has besides a run's."""

from dataclasses import dataclass
from typing import Annotated, Literal

from runner.components.values import Rule, at_least, between
from runner.config.options import Count, CountOrNever, FileName

Method = Literal["grid", "random", "tpe", "evolve"]
Parallel = Annotated[int, between(1, 1024)]
Probability = Annotated[float, Rule("above 0, up to 1", lambda value: 0 < value <= 1)]
Sigma = Annotated[float, Rule("above 0, up to 10", lambda value: 0 < value <= 10)]


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """Run many trials that differ in some flags, and rank them by the first of --metrics. It takes
    all flags of a run; --save is by default work/sweep. The same command again goes on.

    Args:
        vary: FLAG=A,B,C for a list, or FLAG=LOW..HIGH for a range. After a range may come :log,
            :5 for five points, and :gain=0.5 for gentler evolution. A value of several words
            goes in brackets: crop_size=[64,64],[96,128]. May be repeated.
        sampler: How values are chosen. By default a grid if they can be listed, or else tpe.
        trials: How many in all. By default the whole grid, or else 20.
        parallel: How many run side by side. By default as many as the GPUs allow, or else one.
        trial_gpus: How many GPUs each gets.
        prune: Give up a trial that is worse than the finished ones' median at its epoch; with a
            number, from that epoch on.
        keep: How many of the best trials keep their checkpoints. By default as in the sweep's
            earlier commands, or else 1.
        retry: Also run the trials that have failed before.
        storage: Shares the sweep between machines: a file that all of them see, or a database's
            URL such as postgresql://host/name. By default study.log in --save.
        study: The sweep's name in that storage.
        sampler_seed: Seeds the choice of values.
        evolve_parent: Mutate one of the best, or their weighted mean.
        evolve_parents: How many count as the best.
        evolve_probability: That a value is changed.
        evolve_sigma: The spread of the factor that it is scaled by.
    """

    vary: tuple[str, ...] = ()
    sampler: Method | None = None
    trials: Count | None = None
    parallel: Parallel | None = None
    trial_gpus: Count = 1
    prune: Literal[True] | Count | None = None
    keep: CountOrNever | Literal["all"] | None = None
    retry: bool = False
    storage: str | None = None
    study: FileName = "sweep"
    sampler_seed: Annotated[int, at_least(0)] = 0
    evolve_parent: Literal["one", "mean"] = "one"
    evolve_parents: Count = 5
    evolve_probability: Probability = 0.9
    evolve_sigma: Sigma = 0.2
