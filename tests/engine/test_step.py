"""One training step: its call depth, gradient clipping and mixed sample sizes."""

import inspect
from pathlib import Path

import pytest
import torch

from support import QUICK, Constant, flow_in, make_sintel


def test_the_loop_reaches_the_model_in_at_most_eight_calls(cli, register):
    stacks = []

    class Traced(Constant):
        def forward(self, frames):
            ours = [f for f in inspect.stack(0) if not f.filename.startswith(torch_folder)]
            stacks.append([frame.function for frame in ours])
            return super().forward(frames)

    torch_folder = str(Path(torch.__file__).parent)
    register("model", Traced)
    cli(QUICK.replace("TinyFlow --model_levels 2", "Traced"), "--total_steps 1 --skip_validation")
    (stack,) = stacks
    calls = stack[: stack.index("_train_epoch")]
    assert len(calls) <= 8, calls[::-1]


def test_gradients_are_clipped_by_norm(cli, towards_3_4):
    cli(towards_3_4, "--total_epochs 1 --train_n_batches 1 --optimizer_lr 1 --gradient_clip 0.1")
    assert flow_in() == pytest.approx([0.1 / 2**0.5] * 2, rel=1e-4)


def test_frames_of_different_sizes_share_one_step(cli, towards_3_4):
    make_sintel(scenes=[("b", 2)], size=(12, 14))
    cli(towards_3_4, "--total_epochs 1 -b 5 --crop_size -1 -1 --optimizer_lr 1")
    assert flow_in() == pytest.approx([0.5, 0.5])
