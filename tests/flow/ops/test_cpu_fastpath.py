"""The CPU fast paths give what the plain layers give, on blocks that know nothing of them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

from runner_flow.ops import winograd
from runner_flow.ops.concat import Concat
from runner_flow.ops.cpu_fastpath import accelerate, run_layers


class PlainBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.bn = nn.BatchNorm2d(4)
        self.relu = nn.ReLU()
        self.concat = Concat()
        self.head = nn.Sequential(nn.Conv2d(8, 2, 1), nn.BatchNorm2d(2))
        for norm in (self.bn, self.head[1]):
            for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        return self.head(self.concat(x, self.relu(self.bn(self.conv(x)))))


class FastBlock(PlainBlock):
    pass


accelerate(FastBlock, fuse={"conv": "bn"}, inplace=["relu"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def block():
    return FastBlock().eval()


@pytest.fixture
def inputs():
    return torch.randn(1, 4, 16, 16)


def operators(block, inputs):
    """Return the names of the ATen operators that one call runs."""
    with torch.autograd.profiler.profile() as profile:
        block(inputs)
    return {event.name.removeprefix("aten::") for event in profile.function_events}


def test_the_fast_paths_are_taken_only_in_inference(block, inputs):
    plain = {"batch_norm", "relu", "cat"}
    assert plain <= operators(block, inputs)
    with torch.no_grad():
        assert not plain & operators(block, inputs)
        assert "batch_norm" in operators(block.train(), inputs)


@torch.no_grad()
def test_a_call_leaves_the_block_unchanged(block, inputs):
    before = [*vars(block)], [*block.named_modules()], repr(block)
    block(inputs)
    assert ([*vars(block)], [*block.named_modules()], repr(block)) == before
    assert type(block.conv) is nn.Conv2d


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))])
@torch.no_grad()
def test_a_copy_is_fast_and_uses_its_own_weights(block, inputs, clone):
    expected, other = block(inputs), clone(block)
    other.load_state_dict(FastBlock().state_dict())
    assert "batch_norm" not in operators(other, inputs)
    torch.testing.assert_close(other(inputs), PlainBlock.forward(other, inputs))
    assert torch.equal(block(inputs), expected)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def add_one_hook(layer):
    layer.register_forward_hook(lambda _, inputs, outputs: outputs + 1)


CHANGES = {
    "none": lambda layer: None,
    "hook": add_one_hook,
    "pruned": lambda layer: (prune.identity(layer, "weight"), layer.weight_orig.mul_(2)),
    "parametrized": lambda layer: parametrize.register_parametrization(layer, "weight", Doubled()),
    "patched": lambda layer: setattr(layer, "forward", lambda inputs: inputs - 1),
    "reflected": lambda layer: setattr(layer, "padding_mode", "reflect"),
    "dilated": lambda layer: vars(layer).update(dilation=(2, 2), padding=(2, 2)),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_modified_convolution_is_not_bypassed(block, inputs, change):
    CHANGES[change](block.conv)
    torch.testing.assert_close(block(inputs), PlainBlock.forward(block, inputs))


@pytest.mark.parametrize("name", ["bn", "relu", "concat", "head", "head.1"])
@torch.no_grad()
def test_a_hooked_layer_is_not_bypassed(block, inputs, name):
    add_one_hook(block.get_submodule(name))
    torch.testing.assert_close(block(inputs), PlainBlock.forward(block, inputs))


@torch.no_grad()
def test_winograd_sees_weights_that_change_in_place(monkeypatch):
    monkeypatch.setattr(winograd, "_has_fast_matmul", lambda: True)
    layer, inputs = nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 40, 40)
    assert winograd.is_faster(inputs, layer.weight)
    run_layers([layer], inputs)
    layer.weight.data.neg_()
    expected = layer(inputs)
    assert (run_layers([layer], inputs) - expected).abs().max() < 5e-5 * expected.abs().max()


@pytest.mark.parametrize("size", [(1, 2), (2, 1), (7, 5), (544, 960)])
@torch.no_grad()
def test_instance_norm_stays_precise_on_a_large_frame(size):
    patches = F.interpolate(torch.randn(1, 16, 8, 8), size) + 2
    inputs = (patches + 0.01 * torch.randn_like(patches)).to(memory_format=torch.channels_last)
    outputs = run_layers([nn.InstanceNorm2d(16)], inputs)
    assert (outputs - F.instance_norm(inputs.double())).abs().mean() < 1e-6
