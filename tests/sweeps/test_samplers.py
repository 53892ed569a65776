import math
from collections import Counter
from pathlib import Path
from statistics import fmean, pstdev

import numpy as np
import pytest

from runner.cli.arguments import split_command
from runner.config.config import COMMAND_LINE, Layer
from runner.config.options import Options
from runner.sweeps import process
from runner.sweeps.axes import Range, json_key, parse_axis
from runner.sweeps.options import SweepOptions
from runner.sweeps.preflight import Objective
from runner.sweeps.samplers import Evolution, Sampler, default_method
from runner.sweeps.space import Space
from runner.sweeps.store import Trial

PLANE = ("model_x=0.1..10", "model_y=0.01..5")
WIDE = Range("a", 1e-9, 1e9)
EVOLUTION = Evolution(SweepOptions())


def space_of(flags, *varied):
    layers = [Layer(COMMAND_LINE, split_command(flags.split())[1])]
    return Space(layers, [*map(parse_axis, varied)], Path("nowhere"))


def distance(values):
    return math.hypot(values.get("model_x", 9) - 3, values.get("model_y", 9) - 0.2)


def search(space, method, count, seed=0, parent="one", higher=False):
    options = SweepOptions(sampler=method, sampler_seed=seed, evolve_parent=parent)
    sampler, trials = Sampler(space, Objective("", higher), options), []
    while len(trials) < count and (values := sampler.propose(trials)):
        trials.append(Trial(len(trials) + 1, values, "done", distance(values) * (-1) ** higher))
    assert len({json_key(trial.values) for trial in trials}) == len(trials)
    assert all(trial.values in space for trial in trials)
    return [trial.values for trial in trials]


@pytest.mark.parametrize(("parent", "higher"), [("one", False), ("mean", True)])
def test_evolution_ends_nearer_than_mutation_alone(bowl, monkeypatch, parent, higher):
    def best_distances():
        return [
            min(map(distance, search(space, "evolve", 60, s, parent, higher))) for s in range(6)
        ]

    space = space_of(bowl, *PLANE)
    selected = best_distances()
    monkeypatch.setattr(Evolution, "select", lambda self, axes, scored, rng: scored[-1][1])
    drifted = best_distances()
    assert all(a < b for a, b in zip(selected, drifted, strict=True))
    assert fmean(selected) < fmean(drifted) / 2


def test_evolution_starts_from_the_run_s_own_values_within_the_limits(bowl):
    space = space_of(f"{bowl} --model_x 2", "model_x=0.1..10", "model_y=2..5", "gradient_clip=1..3")
    assert search(space, "evolve", 1) == [{"model_x": 2, "model_y": 2, "gradient_clip": 2}]


def test_mutation_probability_spread_and_limits():
    rng = np.random.default_rng(0)
    factors = [EVOLUTION.mutate(WIDE, 1.0, rng) for _ in range(4000)]
    changed = [factor for factor in factors if factor != 1]
    assert len(changed) / 4000 == pytest.approx(0.9, abs=0.02)
    assert (fmean(changed), pstdev(changed)) == pytest.approx((1, 0.2), abs=0.01)
    wild = [EVOLUTION.mutate(Range("a", 0, 99, gain=20), 1.0, rng) for _ in range(200)]
    assert (min(wild), max(wild)) == (0.3, 3)
    assert EVOLUTION.mutate(Range("a", 0, 9, gain=0), 1.0, rng) == 1
    assert max(EVOLUTION.mutate(Range("a", 0, 1), 0.0, rng) for _ in range(20)) > 0


def test_parents_are_the_five_best_weighted_by_their_lead():
    scored, rng = [(cost, {"a": cost + 1}) for cost in range(9)], np.random.default_rng(0)
    drawn = Counter(EVOLUTION.select([WIDE], scored, rng)["a"] for _ in range(3000))
    fractions = {a: count / 3000 for a, count in drawn.items()}
    assert fractions == pytest.approx({1: 0.4, 2: 0.3, 3: 0.2, 4: 0.1}, abs=0.03)
    assert Evolution(SweepOptions(evolve_parent="mean")).select([WIDE], scored, rng)[
        "a"
    ] == pytest.approx(2)


def test_tpe_converges_and_random_search_does_not(bowl):
    space = space_of(bowl, *PLANE)
    late = {m: fmean(map(distance, search(space, m, 40)[25:])) for m in ("tpe", "random")}
    assert late["tpe"] < late["random"] * 0.6


def test_a_logarithmic_range_is_sampled_log_uniformly(bowl):
    drawn = search(space_of(bowl, "model_x=1e-4..1:log"), "random", 60)
    assert 20 < sum(values["model_x"] < 1e-2 for values in drawn) < 40


@pytest.mark.parametrize("method", ["grid", "random", "tpe", "evolve"])
def test_a_conditional_space_is_exhausted(bowl, method):
    space = space_of(
        f"{bowl} --model_y 2", "model=Bowl,Flat", "model_width=1..3", "model_depth=5,6"
    )
    expected = [{"model": "Bowl", "model_width": width} for width in (1, 2, 3)]
    expected += [{"model": "Flat", "model_depth": depth} for depth in (5, 6)]
    assert sorted(search(space, method, 99), key=json_key) == expected
    assert space.resolve(space.layers(expected[0])).config["model_y"] == 2
    assert "model_y" not in space.resolve(space.layers(expected[-1])).config.settings


@pytest.mark.parametrize(
    ("varied", "method"),
    [
        ("seed=1..5", "grid"),
        ("model_x=1..5", "tpe"),
        ("model_x=1..5:3", "grid"),
        ("model_width=1..99", "tpe"),
    ],
)
def test_default_sampler(bowl, varied, method):
    assert default_method(space_of(bowl, varied).axes) == method


@pytest.mark.parametrize(
    ("parallel", "each", "expected"),
    [(None, 1, [(1,), (2,), (5,)]), (None, 2, [(1, 2)]), (4, 1, [(1,), (2,), (5,), (1,)])],
)
def test_gpus_are_divided_among_trials(monkeypatch, parallel, each, expected):
    monkeypatch.setattr(process, "allowed_gpus", lambda options: [1, 2, 5])
    assert process.assign_gpus(Options(), parallel, each) == expected
