"""Models, losses and datasets that were written for flownet2-pytorch still work."""

import sys

import pytest
import torch

from runner_flow.formats import read_flow
from support import logged, result, same_weights, write_plugin

PLUGIN = """
import random
import torch
import torch.nn as nn
import torch.utils.data as data
from runner_flow.ops import ChannelNorm, Correlation, Resample2d

seen = {}

class OldNet(nn.Module):
    def __init__(self, args, batchNorm=False, div_flow=20):
        super(OldNet, self).__init__()
        seen["model"] = args
        self.rgb_max, self.div_flow, self.fp16 = args.rgb_max, div_flow, args.fp16
        self.features = nn.Conv2d(3, 4, 4, 4)
        self.corr = Correlation(pad_size=2, kernel_size=1, max_displacement=2, stride1=1,
                                stride2=2, corr_multiply=1)
        self.resample, self.norm = Resample2d(), ChannelNorm()
        self.head = nn.Conv2d(10, 2, 1)

    def forward(self, inputs):
        one, two = (self.features(inputs[:, :, i] / self.rgb_max) for i in (0, 1))
        error = self.norm(one - self.resample(two, one[:, :2]))
        x = torch.cat((self.corr(one, two), error), 1)
        fine = self.head(x.half() if self.fp16 else x)
        if self.training:
            return fine, nn.functional.avg_pool2d(fine, 2)
        return nn.functional.interpolate(fine * self.div_flow, scale_factor=4)

class OldScales(nn.Module):
    def __init__(self, args, startScale=4, l_weight=0.5):
        super(OldScales, self).__init__()
        self.start, self.weight = startScale, l_weight
        self.loss_labels = ['Scales', 'EPE'],

    def forward(self, output, target):
        if type(output) is not tuple:
            return [(output - target).abs().mean(), torch.norm(output - target, dim=1).mean()]
        seen["output"], seen["target"] = output, target
        total = 0
        for i, flow in enumerate(output):
            total += (flow - nn.AvgPool2d(self.start * 2**i)(target / 20)).abs().mean()
        return [self.weight * total, 7]

class OldL1(nn.Module):
    def __init__(self, args):
        super(OldL1, self).__init__()
        self.loss_labels = ['L1']

    def forward(self, output, target):
        return [torch.abs(output - target).mean()]

class OldPairs(data.Dataset):
    def __init__(self, args, is_cropped=False, root='', replicates=1, truth='flow'):
        seen.setdefault("data", []).append((is_cropped, list(args.inference_size)))
        self.size = args.crop_size if is_cropped else [64, 128]
        self.replicates, self.truth = replicates, truth
        args.inference_size[0], args.inference_size[1] = 64, 128

    def __len__(self):
        return 4 * self.replicates

    def __getitem__(self, index):
        images = torch.rand(3, 2, *self.size) * random.randint(200, 255)
        flows = {'flow': torch.ones(2, *self.size) * 3, 'still': torch.zeros(2, *self.size)}
        return [images], [flows.get(self.truth, torch.zeros(images.size()))]
"""
DATA = "--training_dataset OldPairs --validation_dataset OldPairs -b 2 -nw 0 --crop_size 64 64"
RUN = f"--model OldNet --loss OldScales {DATA} --total_epochs 1"


@pytest.fixture(autouse=True)
def seen(isolated):
    write_plugin(PLUGIN, "plugins/old.py")
    return lambda key: sys.modules["old"].seen[key]


def test_an_old_model_loss_and_dataset_train_and_resume_together(cli, seen):
    flags = "--training_dataset_replicates 5 --optimizer_lr 0.01 --rgb_max 128 --loss_l_weight 1"
    cli(RUN, flags, "--total_epochs 3 --save whole")
    first, *_, last = logged("whole", "training")
    assert last["Scales"] < first["Scales"] / 3 and last["EPE"] == 7
    assert result("whole")["metrics"]["EPE"] < result("whole")["metrics"]["zero_flow_EPE"] / 2
    assert seen("data") == [(True, [-1, -1]), (False, [-1, -1])]
    args = seen("model")
    assert (args.rgb_max, args.grads, args.effective_batch_size) == (128, {}, 2)
    assert (args.crop_size, args.inference_size) == ([64, 64], [-1, -1])

    cli(RUN, flags)
    cli("--resume work --total_epochs 3")
    assert same_weights("work/OldNet_checkpoint.pth.tar", "whole/OldNet_checkpoint.pth.tar")


def test_args_and_is_cropped_have_no_flags(cli):
    shown = cli(RUN, "--help").out
    assert "--model_div_flow" in shown and "_args" not in shown and "is_cropped" not in shown


def test_a_typed_parameter_called_args_is_a_flag(cli):
    write_plugin(
        PLUGIN.replace("args, batchNorm=False", "args: str, batchNorm=False"), "plugins/old.py"
    )
    assert "--model_args TEXT" in cli(RUN, "--help").out


@pytest.mark.parametrize("flags", ["--fp16", "--amp bf16"])
def test_args_fp16_is_false_unless_the_weights_are_fp16(cli, seen, flags):
    cli(RUN, flags, "--devices cpu")
    assert seen("model").fp16 is False


def test_old_classes_pass_runner_check(cli, seen):
    cli("check", RUN)


def test_a_loss_gets_any_model_s_predictions_in_the_old_unit(cli, seen):
    cli(RUN, "--model TinyFlow --model_levels 2 --crop_size 13 22 --optimizer_lr 0 --total_steps 1")
    cli("--resume work --total_steps 2 --loss OldL1")
    assert [flow.shape[-2:] for flow in seen("output")] == [(4, 6), (2, 3)]
    assert torch.equal(seen("target"), torch.full((2, 2, 16, 24), 3.0))


def test_a_loss_that_cannot_read_a_tuple_gets_the_final_flow(cli):
    assert "OldL1 cannot read several predictions" in cli(RUN, "--loss OldL1").err
    cli(RUN, "--loss L1Loss --save ours")
    assert logged()[0]["L1"] == pytest.approx(logged("ours")[0]["L1"])


@pytest.mark.parametrize("truth", ["none", "still"])
def test_placeholder_zeros_are_not_scored_in_inference(cli, truth):
    cli(
        "--model OldNet --inference --save_flow -nw 0 --inference_dataset OldPairs",
        "--inference_dataset_truth",
        truth,
    )
    assert result()["metrics"] == {}
    assert read_flow("work/inference/run.epoch-0-flow-field/000003.flo").shape == (2, 64, 128)


def test_training_on_placeholder_zeros_warns_or_is_refused(cli):
    assert "needs ground truth" in cli.refusal(RUN, "--training_dataset_truth none")
    assert "is zero in its first, middle" in cli(RUN, "--training_dataset_truth still").err
    assert not cli(RUN).err


def test_args_with_a_default_is_filled_in_too(cli, seen):
    write_plugin(
        PLUGIN.replace("args, batchNorm=False", "args=None, batchNorm=False"), "plugins/old.py"
    )
    cli(RUN)
    assert seen("model").rgb_max == 255
