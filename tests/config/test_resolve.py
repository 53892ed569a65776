"""Resolving layers of flags into a config."""

import enum
from pathlib import Path

import pytest
import torch
import yaml

from runner import UserError
from runner.cli.arguments import split_command
from runner.components.lookup import names
from runner.config.config import COMMAND_LINE, Layer
from runner.config.resolve import resolve
from runner.config.slots import SLOTS
from support import SYNTHETIC, Constant


def command_line(line):
    return Layer(COMMAND_LINE, split_command(line.split())[1])


def test_the_defaults_match_flownet2_pytorch():
    expected = {
        "model": "FlowNet2",
        "loss": "L1Loss",
        "optimizer": "Adam",
        "training_dataset": "MpiSintelFinal",
        "validation_dataset": "MpiSintelClean",
        "inference_dataset": "MpiSintelClean",
        "training_dataset_root": Path("MPI-Sintel/flow/training"),
        "start_epoch": 1,
        "total_epochs": 10000,
        "batch_size": 8,
        "train_n_batches": -1,
        "crop_size": (256, 256),
        "gradient_clip": None,
        "schedule_lr_frequency": 0,
        "schedule_lr_fraction": 10,
        "rgb_max": 255,
        "number_workers": 8,
        "number_gpus": -1,
        "seed": 1,
        "name": "run",
        "save": Path("work"),
        "validation_frequency": 5,
        "validation_n_batches": -1,
        "inference_size": (-1, -1),
        "inference_batch_size": 1,
        "inference_n_batches": -1,
        "log_frequency": 1,
        "fp16_scale": 1024,
        "model_batchNorm": False,
        "model_div_flow": 20,
    }
    config = resolve([])
    assert {flag: config[flag] for flag in expected} == expected


@pytest.mark.parametrize(("words", "value"), [("", True), ("False", False), ("true", True)])
def test_a_boolean_flag_takes_an_optional_value(words, value):
    assert resolve([command_line(f"--model_batchNorm {words}")])["model_batchNorm"] is value


def test_changing_a_class_drops_the_flags_from_lower_layers():
    lower = Layer("stored", {"optimizer": "Adam", "optimizer_lr": 0.5, "optimizer_amsgrad": True})
    assert resolve([lower, command_line("--optimizer Adam")])["optimizer_lr"] == 0.5
    assert resolve([lower, command_line("--optimizer SGD")])["optimizer_lr"] == 0.001


def test_an_error_names_the_layer():
    with pytest.raises(UserError, match=r"old\.pth: seed: expected"):
        resolve([Layer("old.pth", {"seed": [1, 2]})])


def test_no_core_flag_begins_with_a_slot_prefix():
    flags = [
        flag for flag, setting in resolve([]).settings.items() if flag == setting.parameter.name
    ]
    assert {flag for flag in flags for slot in SLOTS.values() if slot.owns(flag)} == set(SLOTS)


@pytest.mark.parametrize("slot", SLOTS.values(), ids=SLOTS)
def test_the_settings_of_every_component_round_trip_through_yaml(slot):
    assert names(slot.kind, "flow") or slot.kind == "strategy"
    for name in names(slot.kind, "flow"):
        stored = resolve([command_line(f"--{slot.name} {name}")]).stored(("training",))
        again = resolve([Layer("file", yaml.safe_load(yaml.safe_dump(stored)))])
        assert again.stored(("training",)) == stored


def test_flags_reach_the_constructor_and_are_restored_from_a_checkpoint(cli, register):
    class Mode(enum.Enum):
        A = 1
        B = 2

    calls = []

    class Probe(Constant):
        def __init__(
            self, first: int, /, mode=Mode.A, act=torch.relu, rgb_max=0, *, where: Path, **rest
        ):
            super().__init__(**rest)
            calls.append((first, mode, act, rgb_max, where.absolute(), rest))

    register("model", Probe)
    flags = f"--model Probe {SYNTHETIC} -nw 0 --total_epochs 1 --crop_size 8 8 --model_first 3"
    assert "--model_where is required by --model Probe" in cli.refusal(flags)
    assert "did you mean Tanh?" in cli.refusal(flags, "--model_act tanh")
    cli(flags, "--model_where here --model_mode b --model_u -2 --rgb_max 1")
    cli("--evaluate --weights work", SYNTHETIC)
    assert calls == [(3, Mode.B, torch.relu, 1.0, Path("here").absolute(), {"u": -2, "v": 0})] * 2
