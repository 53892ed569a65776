"""Splitting a command line into flags, and the errors for bad ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner import UserError
from runner.cli.arguments import split_command

MUON = "Muon, " if hasattr(torch.optim, "Muon") else ""


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("--loss=L1Loss --optimizer_lr -1e-4", {"loss": ["L1Loss"], "optimizer_lr": ["-1e-4"]}),
        ("--inference-size -1 -1 --save-flow", {"inference_size": ["-1", "-1"], "save_flow": []}),
        ("-b8 -ng=0 -s a=b", {"batch_size": ["8"], "number_gpus": ["0"], "save": ["a=b"]}),
        ("-nw 1 --num_workers 2", {"number_workers": ["2"]}),
        ("--summ_iter 5 -ng-1", {"log_frequency": ["5"], "number_gpus": ["-1"]}),
        ("--name=--odd --x -inf", {"name": ["--odd"], "x": ["-inf"]}),
    ],
)
def test_every_flag_spelling_is_accepted(line, flags):
    assert split_command(line.split()) == ([], flags)


@given(st.lists(st.text("-=abs1_ ", max_size=6), max_size=6))
def test_any_command_line_is_split_or_refused(arguments):
    try:
        leading, flags = split_command(arguments)
    except UserError:
        return
    assert leading == arguments[: len(leading)]
    for word in (word for words in flags.values() for word in words):
        assert any(argument.endswith(word) for argument in arguments)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--batchsize 4", "--batchsize: no such flag; did you mean --batch_size?"),
        ("--lr 4", "did you mean --optimizer_lr?"),
        ("--model_batchnorm", "did you mean --model_batchNorm?"),
        ("--model_rgb_max 1", "did you mean --rgb_max?"),
        ("--model_zzz 1", "`runner --model FlowNet2 --help` lists"),
        ("--model flownet2s", "no model named 'flownet2s'; did you mean FlowNet2S?"),
        ("--training_dataset Zzz", "choose from ChairsSDHomTest, ChairsSDHomTrain,"),
        ("--loss_norm L2", "it is a flag of MultiScale, but this run has --loss L1Loss"),
        (
            "--optimizer_momentum 1",
            f"a flag of ConvMuon, {MUON}RMSprop, SGD, but this run has --optimizer Adam",
        ),
        ("-b x", "--batch_size: expected a whole number, at least 1; got x"),
        ("-b 0", "at least 1; got 0"),
        ("--crop_size 256", "--crop_size: expected 2 values"),
        ("--model", "--model: expected"),
        ("--save_flow out", "--save_flow: expected true or false; got out"),
        ("--name ../up", "without slashes"),
        ("train", "'train' is not a flag"),
        ("-model X", "long flags start with two hyphens"),
        ("--inference --evaluate", "exclude each other"),
        ("--resume a --weights b", "exclude each other"),
        ("--skip_training --skip_validation", "nothing to do"),
        ("--start_epoch 3 --total_epochs 2", "--start_epoch 3 is past --total_epochs 2"),
        (
            "--inference --inference_dataset ImagesFromFolder",
            "--inference_dataset_root is required",
        ),
    ],
)
def test_a_bad_command_line_is_refused_with_one_line(cli, line, message):
    assert message in cli.refusal(line)
