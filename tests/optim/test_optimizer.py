"""Building optimizers, and restoring their state."""

import inspect
from pathlib import Path

import pytest
import torch

from support import LATEST, QUICK, flow_in

REFUSED = {"Muon": "2D", "SparseAdam": "sparse gradients"}
OPTIMIZERS = [name for name, _ in inspect.getmembers(torch.optim, inspect.isclass)]


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "Optimizer"])
def test_every_optimizer_trains_or_is_refused(cli, towards_3_4, name):
    flags = f"{towards_3_4} --total_epochs 1 --optimizer {name}"
    if name in REFUSED:
        assert REFUSED[name] in cli.refusal(flags)
    else:
        cli(flags)
        assert min(flow_in()) > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--optimizer_lr -1e-4", "--optimizer Adam: Invalid learning rate"),
        ("--optimizer_capturable --no_cuda", "--optimizer Adam: its step fails"),
        ("--optimizer_differentiable", "--optimizer Adam: its step fails"),
        ("--optimizer LBFGS --optimizer_line_search_fn wolfe", "strong_wolfe"),
    ],
)
def test_a_bad_optimizer_setting_is_refused_before_training(cli, flags, cause):
    assert cause in cli.refusal(QUICK, flags)
    assert not Path("work/args.txt").exists()


def test_no_bias_decay_exempts_biases_even_after_a_resume(cli):
    flags = f"{QUICK} --optimizer AdamW --optimizer_weight_decay 0.5 --no_bias_decay"
    cli(flags)
    cli("--resume --total_epochs 2 --optimizer_weight_decay 0.25")
    updater = torch.load(f"work/{LATEST}", weights_only=True)["training"]["updater"]
    decay_of = {
        updater["names"][number]: group["weight_decay"]
        for group in updater["optimizer"]["param_groups"]
        for number in group["params"]
    }
    assert decay_of == {name: 0.25 if name.endswith("weight") else 0 for name in decay_of}
    assert "has no effect" in cli(QUICK, "--no_bias_decay").err


@pytest.mark.parametrize(
    ("optimizer", "change"),
    [("Adam", "--optimizer_amsgrad"), ("RMSprop", "--optimizer_momentum 0.9")],
)
def test_optimizer_state_is_reset_only_if_a_new_flag_needs_more_of_it(cli, optimizer, change):
    cli(QUICK, "--optimizer", optimizer)
    assert "starts anew" in cli("--resume --total_epochs 2", change).out
    assert "starts anew" not in cli("--resume --total_epochs 3 --optimizer_eps 1e-7").out
