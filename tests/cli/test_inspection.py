"""`runner inspect`."""

import re

import torch

from runner_flow.models import TinyFlow
from support import QUICK, SMALL, make_sintel, result


def test_inspect_shows_the_history_of_every_fine_tuning(cli):
    torch.save({"state_dict": TinyFlow().state_dict(), "best_EPE": 2.5, "epoch": 9}, "theirs.pth")
    theirs = cli("inspect theirs.pth").out
    assert "Architecture: TinyFlow\n" in theirs and "best: EPE 2.5000" in theirs

    cli(QUICK, "--weights theirs.pth --save first")
    cli("--resume first --total_epochs 2")
    cli(SMALL, "--weights first/TinyFlow_checkpoint.pth.tar --training_dataset_root", make_sintel())
    out = cli("inspect work").out
    assert (
        "Architecture: TinyFlow (levels 2, design basic, passes 2)\nWeights: 64,084 values" in out
    )
    assert f"last, at epoch 1 on 3 samples: EPE {result()['metrics']['EPE']:.4f}" in out
    assert re.search(
        r"unknown data, behind the weights of theirs.pth\n"
        r"  6 steps on 6 samples of SyntheticFlow \(length 6.*\n"
        r"  1 steps? on 3 samples of MpiSintelFinal \(root /.*sintel/training.*\nConfig\n",
        out,
    )
    assert "\n  batch_size: 2\n" in out


def test_inspect_refuses_a_missing_argument_or_file(cli):
    assert "name a checkpoint" in cli.refusal("inspect")
    assert cli.refusal("inspect gone.pth") == "runner: gone.pth: no such file or directory"
    assert "--model: no such flag without --layers" in cli.refusal("inspect a.pth --model Net")


def listed_layers(out):
    return {line.split()[0]: line.split()[2] for line in out.splitlines()[1:]}


def test_the_layers_of_a_model_without_weights_are_listed_with_their_shapes(cli):
    flags = "inspect --layers --model CifarResNet --model_depth 8"
    screen = cli(flags)
    layers = listed_layers(screen.out)
    assert (layers["layer2"], layers["layer3.0"]) == ("1×32×16×16", "1×64×8×8") and not screen.err
    assert listed_layers(cli(flags, "--depth 1 --size 64").out).items() >= {
        ("layer3", "1×64×16×16")
    }
    assert "layer3.0" not in cli(flags, "--depth 1").out


def test_a_layer_that_runs_several_times_is_marked(cli):
    cli(QUICK)
    out = cli("inspect work --layers --size 32 48").out
    assert re.search(r"encoder +Sequential +2×48×8×12 \(the last of 2 calls\)", out)
