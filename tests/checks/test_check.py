"""Each mistake fails the check that is meant for it, and no other check."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import runner


class Correct(nn.Module):
    size_multiple = 1

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(6)
        self.conv = nn.Conv2d(6, 2, 3, padding=1)

    def forward(self, frames):
        return self.last(self.conv(self.norm(frames.flatten(1, 2) / 255)))

    def last(self, flow):
        return flow


def model(last=Correct.last, prepare=lambda self: None, **attributes):
    def __init__(self):
        Correct.__init__(self)
        prepare(self)

    runner.register(type("Checked", (Correct,), {"__init__": __init__, "last": last, **attributes}))


def failures(cli, *flags):
    screen = cli.attempt("check", *flags)
    failed = [" ".join(line.split()[1:]) for line in screen.out.splitlines() if "FAILED" in line]
    assert screen.status == bool(failed), screen.err
    return failed


def down_and_up(self, flow):
    return flow + F.interpolate(F.avg_pool2d(flow, 2), scale_factor=2)


def no_norm(self):
    self.norm = nn.Identity()


def zero_head(self):
    nn.init.zeros_(self.conv.weight)


@pytest.mark.parametrize(
    ("mistake", "check", "reason"),
    [
        (
            {"last": lambda self, flow: F.avg_pool2d(flow, 4)},
            "output shape",
            "(2, 2, 16, 32), but full-size flow is (2, 2, 64, 128). That is 1/4 of the size",
        ),
        ({"last": lambda self, flow: flow.permute(0, 2, 3, 1)}, "output shape", "permute(0, 3,"),
        ({"last": lambda self, flow: {"a": flow, "b": flow}}, "output shape", "--output_key"),
        ({"last": lambda self, flow: (F.avg_pool2d(flow, 4),)}, "output shape", "(2, 2, 16, 32)"),
        ({"prepare": lambda self: setattr(self, "conv", nn.LazyConv2d(2, 1))}, "builds", "lazy"),
        (
            {"last": lambda s, flow: [flow / 2, flow] if s.training else flow},
            "output shape",
            "Predictions(",
        ),
        (
            {"last": lambda s, flow: (flow,) if s.training else flow, "prepare": no_norm},
            "output shape",
            "Predictions(",
        ),
        ({"last": lambda self, flow: flow.squeeze()}, "batch independence", "it returned (2, 64"),
        ({"last": lambda self, flow: flow.log()}, "output shape", "not finite"),
        ({"forward": lambda self, one, two, three: one}, "output shape", "one tensor of B×3×2×H×W"),
        ({"size_multiple": 0}, "output shape", "must be whole numbers from 1"),
        ({"prepare": lambda self: 1 / 0}, "builds", "ZeroDivisionError"),
        ({"last": down_and_up}, "odd sizes", "size_multiple = 32"),
        (
            {"last": lambda self, flow: flow + F.avg_pool2d(flow, 16).mean((2, 3), keepdim=True)},
            "odd sizes",
            "at 9×13",
        ),
        ({"last": lambda self, flow: flow.detach()}, "gradients", "none reaches norm.weight"),
        ({"last": lambda self, flow: (9 * flow).round()}, "gradients", "all are zero"),
        ({"last": lambda self, flow: flow + (flow - flow).sqrt()}, "gradients", "not finite"),
        (
            {"prepare": lambda self: setattr(self, "spare", nn.Linear(1, 1))},
            "gradients",
            "none reaches spare.weight, spare.bias.",
        ),
        (
            {"last": lambda self, flow: flow - flow.mean()},
            "batch independence",
            "rest of its batch",
        ),
        (
            {"last": lambda self, flow: flow.flip(0), "prepare": zero_head},
            "batch independence",
            "rest of its batch",
        ),
        ({"last": lambda self, flow: F.dropout(flow)}, "batch independence", "self.training"),
        (
            {
                "last": lambda self, flow: flow * self.gain.to(flow),
                "prepare": lambda self: setattr(self, "gain", torch.rand(())),
            },
            "save and load",
            "register_buffer",
        ),
        (
            {"last": lambda self, flow: F.conv2d(flow, torch.ones(2, 2, 1, 1))},
            "half precision",
            "new_zeros",
        ),
        ({"last": lambda self, flow: (flow + 9) * 1e4}, "half precision", "65,504"),
    ],
)
def test_a_faulty_model_fails_the_right_check(cli, mistake, check, reason):
    model(**mistake)
    (failure,) = failures(cli, "--model Checked")
    assert failure.startswith(check) and reason in failure


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"last": lambda self, flow: (flow, flow[:, :1]) if self.training else flow},
        {"last": down_and_up, "size_multiple": 2},
        {
            "last": lambda self, flow: flow + F.avg_pool2d(flow, 16).mean(3, True)[:, :, :1],
            "smallest_size": 16,
        },
        {"last": lambda self, flow: (F.avg_pool2d(flow, 4),) if self.training else flow},
        {"last": lambda self, flow: flow.softmax(1), "prepare": zero_head},
    ],
)
def test_correct_models_pass(cli, variant):
    model(**variant)
    assert not failures(cli, "--model Checked")


@pytest.mark.parametrize(
    "flags",
    [
        "--model TinyFlow",
        "--model RAFT --model_iterations 2 --loss SequenceLoss",
        "--model RAFTSmall --model_iterations 2",
        *(f"--model FlowNet2{net}" for net in ("S", "C", "SD")),  # the stacks are made of these
        *(f"--loss {name}" for name in ("L1Loss", "L2Loss", "MultiScale")),
        "--dataset SyntheticFlow --dataset_size 300 300",
        "--config flow/quickstart",
    ],
)
def test_built_in_components_pass(cli, flags):
    assert not failures(cli, flags)


@pytest.mark.parametrize(
    ("value", "check", "reason"),
    [
        (lambda error: error.abs().sum(), "batch independence", "not a sum"),
        (lambda error: error.abs().mean().item(), "value", "returned float, not a tensor"),
        (lambda error: error.detach().abs().mean(), "gradients", "none reaches the model"),
        (lambda error: error.log().mean(), "value", "not finite"),
        (lambda error: error.square().sum(1).sqrt().mean(), "perfect prediction", "error is zero"),
        (lambda error: error.reshape(-1, 64).abs().mean(), "odd sizes", "every size"),
    ],
)
def test_a_faulty_loss_fails_the_right_check(cli, value, check, reason):
    class Checked(nn.Module):
        def forward(self, flow, target):
            return value(flow - target)

    runner.register(Checked)
    (failure,) = failures(cli, "--loss Checked")
    assert failure.startswith(check) and reason in failure


FRAMES, FLOW = 255 * torch.rand(3, 2, 8, 8), torch.ones(2, 8, 8)
ITEMS = {
    "unit": lambda index: (FRAMES / 255, FLOW),
    "stacked": lambda index: (FRAMES.flatten(0, 1), FLOW),
    "short": lambda index: [(FRAMES, FLOW)][index // 9],
    "nan": lambda index: (FRAMES * np.nan if index == 9 else FRAMES, FLOW),
    "unlabelled": lambda index: FRAMES,
    "masked": lambda index: (FRAMES, FLOW, torch.zeros(8, 8)),
    "unseeded": lambda index: (FRAMES, np.random.default_rng().normal(size=(2, 8, 8))),
    "closure": lambda index: (FRAMES, FLOW),
    "rows": lambda index: (torch.full([3], index / 9), index % 2),
}


class Items:
    def __init__(self, case: str):
        self.case, self.transform = case, ITEMS[case] if case == "closure" else None

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return ITEMS[self.case](index)


@pytest.mark.parametrize(
    ("case", "check", "reason"),
    [
        ("unit", "values", "frames are 0 to 255"),
        ("stacked", "samples", "must be 3×2×H×W"),
        ("short", "samples", "sample 9: IndexError"),
        ("nan", "values", "sample 9 holds NaN"),
        ("unlabelled", "values", "has no ground truth"),
        ("masked", "values", "no pixel has valid flow"),
        ("unseeded", "repeatable", "a generator of your own"),
        ("closure", "workers", "keep no lambda"),
    ],
)
def test_a_faulty_dataset_fails_the_right_check(cli, case, check, reason):
    runner.register(Items)
    (failure,) = failures(cli, "--dataset Items --crop_size 8 8 --dataset_case", case)
    assert failure.startswith(check) and reason in failure


def test_the_generic_task_checks_a_model_on_the_named_data(cli):
    runner.register(Items)
    flags = "--task generic --model torch.nn.Linear --model_out_features 2 --model_in_features"
    data = "--dataset Items --dataset_case rows --loss CrossEntropyLoss"
    assert not failures(cli, flags, "3", data)
    assert "cannot be multiplied" in failures(cli, flags, "4", data)[0]
    assert "name some with --dataset" in cli.refusal("check", flags, "3")


def test_a_component_must_be_named(cli):
    assert "usage: runner check" in cli.refusal("check")
    assert "did you mean TinyFlow?" in cli.refusal("check --model TinyFlo")
