"""The built-in models give the same results with their fast paths as with plain layers."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from runner import split_outputs
from runner_flow import models
from runner_flow.earlier_frames import earlier_frames_of
from runner_flow.ops import winograd
from support import settle_batch_norms


def plain_layers():
    """Return a context in which a hook on every module turns the fast paths off."""
    return register_module_forward_hook(lambda *_: None)


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def randomise_batch_norms(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.running_var, layer.weight):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (layer.running_mean, layer.bias):
                nn.init.normal_(tensor, std=0.1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.RAFT(iterations=2),
        lambda: models.RAFTSmall(iterations=2),
        lambda: models.FlowNet2C(batchNorm=True),
        lambda: models.FlowNet2SD(),
        lambda: models.NeuFlow2(iterations=2),
        lambda: models.SEARAFT("S", iterations=2),
        lambda: models.MEMFOF(iterations=1),
    ],
)
@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_models_give_the_flow_of_their_plain_layers(monkeypatch, build, batch):
    model = build().eval()
    frames = 255 * torch.rand(batch, 3, 2 + earlier_frames_of(model), 64, 128)
    randomise_batch_norms(model)
    if isinstance(model, models.MEMFOF):
        settle_batch_norms(model, frames)
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):  # It starts near zero, which would hide its branch.
            parameter.fill_(0.5)
    winograd_calls = []

    def always_faster(inputs, weight):
        winograd_calls.append(weight.shape)
        return True

    monkeypatch.setattr(winograd, "is_faster", always_faster)
    with plain_layers():
        expected = split_outputs(model(frames), ["flow"]).main
    assert not winograd_calls
    flow = split_outputs(model(frames), ["flow"]).main
    assert winograd_calls and flow.is_contiguous() and relative_error(flow, expected) < 1e-4


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.RAFTSmall(iterations=2),
        lambda: models.FlowNet2S(batchNorm=True),
        lambda: models.SEARAFT("S", iterations=1),
    ],
)
@torch.no_grad()
def test_in_bf16_the_fast_layers_are_as_close_to_fp32_as_the_plain_ones(build):
    model, frames = build().eval(), 255 * torch.rand(1, 3, 2, 64, 64)
    randomise_batch_norms(model)

    def flow():
        return split_outputs(model(frames), ["flow"]).main.float()

    exact = flow()
    with torch.autocast("cpu", torch.bfloat16):
        fast = flow()
        with plain_layers():
            plain = flow()
    assert not torch.equal(fast, plain)
    assert (fast - exact).abs().mean() < 1.5 * (plain - exact).abs().mean()


@pytest.mark.parametrize("model", [models.RAFT, models.RAFTSmall])
def test_raft_has_the_gradients_of_its_plain_layers(model):
    model, frames = model(iterations=2), 255 * torch.rand(1, 3, 2, 64, 64)

    def gradients():
        loss = sum(flow.square().mean() for flow in model(frames))
        return torch.autograd.grad(
            loss, [*model.update_block.parameters(), model.cnet.conv2.weight]
        )

    with plain_layers():
        expected = gradients()
    assert max(map(relative_error, gradients(), expected)) < 1e-4


def test_raft_convolves_its_context_once_unless_the_gru_is_hooked():
    model, frames = models.RAFTSmall(iterations=3), 255 * torch.rand(1, 3, 2, 64, 64)

    def count_convolutions():
        with torch.autograd.profiler.profile() as profile:
            model(frames)
        return sum(event.name == "aten::conv2d" for event in profile.function_events)

    fast, gru_calls = count_convolutions(), []
    model.update_block.gru.register_forward_hook(lambda *_: gru_calls.append(1))
    # Three gates in each iteration, against two in each and two for the context.
    assert count_convolutions() - fast == 3 * 3 - (3 * 2 + 2)
    assert len(gru_calls) == 3


@torch.no_grad()
def test_raft_keeps_the_signature_that_the_flow_task_inspects():
    model = models.RAFTSmall(iterations=1).eval()
    assert [*inspect.signature(model.forward).parameters] == ["frames", "start", "on_demand"]
    assert model(frames=torch.rand(1, 3, 2, 64, 64)).shape == (1, 2, 64, 64)


@torch.no_grad()
def test_outputs_that_a_hook_keeps_are_not_overwritten():
    block, kept = models.RAFTSmall().eval().cnet.layer1[0], []
    for name, layer in block.named_children():
        if name != "relu":  # a hook on it would turn the in-place ReLU off by itself
            layer.register_forward_hook(lambda _, inputs, out: kept.append((out, out.clone())))
    block(torch.randn(1, 32, 8, 8))
    assert len(kept) == 7 and all(torch.equal(*pair) for pair in kept)
