"""The way from the training loop to the model."""

import inspect
from pathlib import Path

import torch

from support import QUICK, Constant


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
