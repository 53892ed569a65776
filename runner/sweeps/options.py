"""The flags that `runner sweep` takes in addition to those of a run."""

from dataclasses import dataclass
from typing import Annotated, Literal

from runner.components.values import Rule, at_least, between
from runner.config.options import Count, CountOrNever, FileName

Method = Literal["grid", "random", "tpe", "evolve"]
Probability = Annotated[float, Rule("above 0, up to 1", lambda value: 0 < value <= 1)]


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """Run many trials that differ in some flags, and rank them by the first of --metrics. It takes
    all flags of a run; --save defaults to work/sweep. Repeat the command to resume the sweep.

    Args:
        vary: FLAG=A,B,C for a list, or FLAG=LOW..HIGH for a range. A range may be followed by
            :log, :5 for five points, and :gain=0.5 for smaller mutations. Put a value of several
            words in brackets: crop_size=[64,64],[96,128]. May be repeated.
        sampler: How values are chosen. By default grid if they can be listed, otherwise tpe.
        trials: The total number of trials. By default the whole grid, otherwise 20.
        parallel: How many trials run at once. By default as many as the GPUs allow, or one.
        trial_gpus: The number of GPUs for each trial.
        prune: Stop a trial that is worse than the median of the finished trials at the same
            epoch. With a number, only from that epoch on.
        keep: How many of the best trials keep their checkpoints. By default as in the sweep's
            earlier commands, otherwise 1.
        retry: Run the failed trials again.
        storage: A file that all machines see, or a database URL such as postgresql://host/name,
            through which they share the sweep. By default study.log in --save.
        study: The sweep's name in that storage.
        sampler_seed: The seed for choosing values.
        evolve_parent: Mutate one of the best trials, or their weighted mean.
        evolve_parents: How many of the best trials can be parents.
        evolve_probability: The probability that a value is mutated.
        evolve_sigma: The standard deviation of the factor that a mutation multiplies by.
    """

    vary: tuple[str, ...] = ()
    sampler: Method | None = None
    trials: Count | None = None
    parallel: Annotated[int, between(1, 1024)] | None = None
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
    evolve_sigma: Annotated[float, Rule("above 0, up to 10", lambda value: 0 < value <= 10)] = 0.2
