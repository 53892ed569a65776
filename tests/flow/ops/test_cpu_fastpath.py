"""The quick ways are held against the plain layers, which a hook on every module brings back."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize, prune

from runner_flow import models
from runner_flow.ops import winograd
from runner_flow.ops.cpu_fastpath import rectified, through


@contextmanager
def plainly():
    with register_module_forward_hook(lambda *_: None):
        yield


def off_by(ours, expected):
    return ((ours - expected).abs().max() / expected.abs().max()).item()


def with_statistics(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.running_var, layer.weight):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (layer.running_mean, layer.bias):
                nn.init.normal_(tensor, std=0.1)
    return model.eval()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("size", [(1, 1), (4, 8), (5, 7), (70, 66), (3, 1030)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_winograd_is_a_convolution(size, has_bias):
    inputs, weight = torch.randn(2, 5, *size), torch.randn(7, 5, 3, 3)
    bias = torch.randn(7) if has_bias else None
    expected = F.conv2d(inputs, weight, bias, padding=1)
    assert off_by(winograd.winograd(inputs, weight, bias), expected) < 2e-5


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.RAFT(iterations=2),
        lambda: models.RAFTSmall(iterations=2),
        lambda: models.FlowNet2C(batchNorm=True),
        lambda: models.FlowNet2SD(),
    ],
)
@pytest.mark.parametrize("pairs", [1, 2])
@torch.no_grad()
def test_models_give_the_flow_of_their_plain_layers(monkeypatch, build, pairs):
    model, frames = with_statistics(build()), 255 * torch.rand(pairs, 3, 2, 64, 128)
    used = []
    monkeypatch.setattr(winograd, "pays", lambda *_: not used.append(1))
    with plainly():
        expected = model(frames)
    assert not used
    flow = model(frames)
    assert used and flow.is_contiguous() and off_by(flow, expected) < 1e-4


@pytest.mark.parametrize("model", [models.RAFT, models.RAFTSmall])
def test_raft_has_the_gradients_of_its_plain_layers(model):
    model, frames = model(iterations=2), 255 * torch.rand(1, 3, 2, 64, 64)

    def gradients():
        loss = sum(flow.square().mean() for flow in model(frames))
        return torch.autograd.grad(
            loss, [*model.update_block.parameters(), model.cnet.conv2.weight]
        )

    with plainly():
        expected = gradients()
    assert max(map(off_by, gradients(), expected)) < 1e-4


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "none": lambda layer: None,
    "hook": lambda layer: layer.register_forward_hook(lambda _, inputs, outputs: outputs + 1),
    "pruned": lambda layer: (prune.identity(layer, "weight"), layer.weight_orig.mul_(2)),
    "parametrized": lambda layer: parametrize.register_parametrization(layer, "weight", Doubled()),
    "patched": lambda layer: setattr(layer, "forward", lambda inputs: inputs - 1),
    "reflected": lambda layer: setattr(layer, "padding_mode", "reflect"),
    "dilated": lambda layer: setattr(layer, "dilation", (2, 2)),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_layer_does_as_it_was_changed_to(change):
    layers = with_statistics(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)))
    inputs = torch.randn(1, 4, 16, 16)
    CHANGES[change](layers[0])
    torch.testing.assert_close(through(inputs, layers), layers(inputs))


@torch.no_grad()
def test_what_a_hook_keeps_is_not_written_over():
    block, kept = models.RAFTSmall().eval().cnet.layer1[0], []
    for layer in block.children():
        layer.register_forward_hook(lambda _, inputs, out: kept.append((out, out.clone())))
    block(torch.randn(1, 32, 8, 8))
    assert len(kept) == 7 and all(torch.equal(*pair) for pair in kept)


@torch.no_grad()
def test_nothing_is_kept_of_weights_that_change(monkeypatch):
    monkeypatch.setattr(winograd, "_products_keep_up", lambda: True)
    layer, inputs = nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 40, 40)
    assert winograd.pays(inputs, layer.weight)
    rectified(inputs, layer)
    layer.weight.data.neg_()
    assert off_by(rectified(inputs, layer), layer(inputs).relu()) < 5e-5


@torch.no_grad()
def test_raft_encodes_each_frame_of_a_clip_once():
    model, clip = models.RAFTSmall(iterations=1).eval(), 255 * torch.rand(1, 3, 4, 64, 64)
    pairs = [clip[:, :, order] for order in ([0, 1], [1, 0], [1, 2], [2, 1], [2, 3])]
    encoded = []
    model.fnet.register_forward_hook(lambda *_: encoded.append(1))
    with model.remembering_frames():
        flows = [model(pair) for pair in pairs]
    assert len(encoded) == 4
    assert all(torch.equal(flow, model(pair)) for flow, pair in zip(flows, pairs, strict=True))
    assert len(encoded) == 14


@pytest.mark.parametrize("size", [(1, 2), (2, 1), (7, 5), (544, 960)])
@torch.no_grad()
def test_instance_norm_loses_no_digits_on_a_large_frame(size):
    patches = F.interpolate(torch.randn(1, 16, 8, 8), size) + 2
    inputs = (patches + 0.01 * torch.randn_like(patches)).to(memory_format=torch.channels_last)
    outputs = through(inputs, nn.InstanceNorm2d(16))
    assert (outputs - F.instance_norm(inputs.double())).abs().mean() < 1e-6
