"""Custom training steps."""

import pytest
import torch

from support import (
    LATEST,
    QUICK,
    flow_in,
    logged,
    on_two_ranks,
    same_weights,
    weights,
    write_plugin,
)

PLUGIN = """
import dataclasses, runner

class Same(runner.Strategy): ...

class Towards:
    def __init__(self, value: float = 0.0):
        self.value = value

    def take_step(self, step):
        def losses_of(batch):
            losses, flow = step.forward(batch)
            return {"pull": (flow - self.value).abs().mean(), "number": step.number, **losses}

        step.update(losses_of)

class Consistent:
    '''A consistency loss from two forward passes, with a weight that is saved as state.'''
    weight = 1.0

    def take_step(self, step):
        def losses_of(batch):
            losses, flow = step.forward(batch)
            _, dimmed = step.forward(dataclasses.replace(batch, inputs=batch.inputs / 2))
            return {"both": losses["L1"] + self.weight * (flow - dimmed).square().mean()}

        self.weight *= 1.5
        step.update(losses_of)

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]

class Idle:
    def take_step(self, step): ...

class Unlabelled:
    def take_step(self, step):
        step.update(lambda batch: step.forward(batch)[0]["L1"])
"""


@pytest.fixture(autouse=True)
def plugin(isolated):
    write_plugin(PLUGIN)


def test_the_base_class_is_the_supervised_step(cli):
    cli(QUICK, "--strategy Same")
    cli(QUICK, "--save plain")
    assert same_weights(f"work/{LATEST}", f"plain/{LATEST}")


@pytest.mark.parametrize("flags", ["", "--fp16", "-b 1 --accumulate 2"])
def test_the_loss_of_a_strategy_updates_the_weights(cli, towards_3_4, flags):
    cli(
        towards_3_4,
        flags,
        "--strategy Towards --strategy_value -9 --optimizer_lr 1 --total_steps 2",
    )
    assert flow_in() == [-1, -1]
    rows = logged(phase="training")
    assert [(row["pull"], row["number"], row["L1"]) for row in rows] == [(9, 1, 3.5), (8.5, 2, 4)]


def test_strategy_state_is_resumed(cli):
    cli(QUICK, "--strategy Consistent --total_epochs 2 --save whole")
    cli(QUICK, "--strategy Consistent")
    cli("--resume work --total_epochs 2")
    assert same_weights(f"work/{LATEST}", f"whole/{LATEST}")


def test_two_ranks_equal_one_larger_batch(cli):
    flags = f"{QUICK} --strategy Consistent --optimizer SGD --training_dataset_length 12"
    cli(flags, "-b 4 --save one --devices cpu")
    on_two_ranks(f"{flags} -b 1 --accumulate 2")
    torch.testing.assert_close(
        weights(f"one/{LATEST}"), weights(f"work/{LATEST}"), rtol=0, atol=1e-6
    )


@pytest.mark.parametrize(
    ("name", "cause"), [("Idle", "never called step.update"), ("Unlabelled", "a dict of losses")]
)
def test_a_misuse_of_step_update_is_reported(cli, name, cause):
    assert cause in cli.refusal(QUICK, "--strategy", name)
