"""The forward pass of model and loss: loss weighting and autocast."""

import pytest
import torch
from torch import nn

from runner import Task
from runner.model.model_and_loss import ModelAndLoss
from support import LATEST, QUICK, logged, weights


def test_uneven_replicas_are_weighted_by_their_sample_counts():
    module = ModelAndLoss(nn.Linear(1, 1), nn.L1Loss(), Task())
    inputs, target = torch.randn(10, 1), torch.arange(10.0)[:, None]
    chunks = zip(inputs.chunk(4), target.chunk(4), strict=True)  # 3, 3, 3 and 1
    gathered = torch.cat([module(x, y, {}, torch.empty(len(x)))[0]["L1Loss"] for x, y in chunks])
    torch.testing.assert_close(gathered.mean(), nn.L1Loss()(module.model(inputs), target))


@pytest.mark.parametrize(("amp", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_autocast_covers_the_model_but_not_the_loss(amp, dtype):
    seen = []
    model, loss = nn.Linear(1, 1), nn.MSELoss()
    for module in (model, loss):
        module.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    module = ModelAndLoss(model, loss, Task(), amp)
    losses, *_ = module(torch.ones(1, 1), torch.full((1, 1), 300.0), {}, torch.empty(1))
    assert seen == [dtype, torch.float32] and losses["MSELoss"].isfinite().all()


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_amp_trains_close_to_fp32(cli, amp):
    cli(QUICK, "--save full --optimizer_lr 1e-4")
    cli(QUICK, "--optimizer_lr 1e-4 --amp", amp)
    losses = [[row["L1"] for row in logged(folder)] for folder in ("full", "work")]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.05)
    assert {tensor.dtype for tensor in weights(f"work/{LATEST}").values()} == {torch.float32}
