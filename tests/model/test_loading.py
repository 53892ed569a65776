"""Initialising a model, loading weights into its parts, and freezing them."""

from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from runner.checkpoint.io import Checkpoint
from runner.model.loading import load_part
from runner_flow import models
from support import SYNTHETIC, weights

FLAGS = f"{SYNTHETIC} --crop_size 8 8 -b 2 -nw 0 --total_epochs 1"


class Single(nn.Sequential):
    size_multiple = 1

    def __init__(self):
        super().__init__(nn.Conv2d(6, 64, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 2, 1))

    def forward(self, frames):
        return super().forward(frames.flatten(1, 2) / 255)


class Stack(nn.Module):
    size_multiple = 1

    def __init__(self):
        super().__init__()
        self.first, self.second = Single(), Single()

    def forward(self, frames):
        return self.first(frames) + self.second(frames)


@pytest.fixture(autouse=True)
def toy_models(register):
    register("model", Single)
    register("model", Stack)


def test_a_net_is_trained_alone_and_then_frozen_inside_a_stack(cli):
    cli(FLAGS, "--model Single")
    single = weights("work/Single_model_best.pth.tar")
    cli(FLAGS, "--model Stack --part_weights first=work --part_weights second=work --freeze first")
    cli("--resume --total_epochs 2")
    stack = weights("work/Stack_checkpoint.pth.tar")
    assert all(torch.equal(stack[f"first.{name}"], tensor) for name, tensor in single.items())
    assert not any(torch.equal(stack[f"second.{name}"], tensor) for name, tensor in single.items())
    moved = Path("work/previous/1/Single_model_best.pth.tar").absolute()
    stored = yaml.safe_load(Path("work/config.yaml").read_text())
    assert stored["part_weights"] == [f"first={moved}", f"second={moved}"]


@pytest.mark.parametrize(
    ("model", "part", "source"),
    [
        ("FlowNet2CS", "flownetc", "FlowNet2C"),
        ("FlowNet2CSS", "", "FlowNet2CS"),
        ("FlowNet2", "", "FlowNet2CSS"),
        ("FlowNet2", "flownets_d", "FlowNet2SD"),
        ("FlowNet2", "flownets_1", "FlowNet2CS"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*meta parameter")
def test_each_flownet2_variant_loads_into_the_next_larger_one(model, part, source, capsys):
    with torch.device("meta"):
        whole, earlier = getattr(models, model)(), getattr(models, source)()
    load_part(whole, part, Checkpoint("part_weights", Path("file"), earlier.state_dict()))
    assert f"Weights of {part or len(earlier.state_dict())}" in capsys.readouterr().out


def test_freeze_batch_norm_keeps_the_statistics_through_validations(cli):
    cli(FLAGS, "--model Single --freeze_batch_norm --total_epochs 2 --validation_frequency 1")
    state = weights("work/Single_checkpoint.pth.tar")
    assert (state["1.running_var"] == 1).all() and (state["1.weight"] != 1).all()


def test_unfreezing_on_resume_keeps_the_optimizer_state_of_other_parameters(cli):
    cli(FLAGS, "--model Stack --freeze *.0.weight second")
    cli("--resume --total_epochs 2 --freeze second")
    updater = torch.load("work/Stack_checkpoint.pth.tar", weights_only=True)["training"]["updater"]
    steps = {updater["names"][n]: int(s["step"]) for n, s in updater["optimizer"]["state"].items()}
    assert steps.pop("model.first.0.weight") == 3
    assert len(steps) == 5 and set(steps.values()) == {6}


@pytest.mark.parametrize(
    ("scheme", "is_bounded"), [("xavier_uniform", True), ("xavier_normal", False)]
)
def test_init_draws_xavier_weights_and_zero_biases(cli, scheme, is_bounded):
    cli(FLAGS, "--model Single --optimizer_lr 0 --init", scheme)
    state, deviation = weights("work/Single_checkpoint.pth.tar"), (2 / (6 + 64)) ** 0.5
    assert (
        state["0.weight"].std() == pytest.approx(deviation, rel=0.15) and not state["0.bias"].any()
    )
    assert (state["0.weight"].abs().max() <= 3**0.5 * deviation) == is_bounded


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--freeze frist", "it matches no parameter; did you mean first?"),
        ("--freeze *", "--freeze: there are no parameters to train"),
        ("--part_weights third=single.pth", "no part third"),
        ("--part_weights single.pth", "write PART=single.pth"),
        ("--part_weights first.0=single.pth", "it does not fit first.0; tensors: 2 missing"),
        ("--part_weights first=.", ". holds no <Model>_checkpoint"),
        ("--part_weights first=gone.pth", "--part_weights gone.pth: no such file"),
    ],
)
def test_bad_freeze_and_part_weights_flags_are_refused(cli, flags, cause):
    torch.save(Single().state_dict(), "single.pth")
    assert cause in cli.refusal(FLAGS, "--model Stack", flags)
