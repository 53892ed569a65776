import pytest
import torch
from torch import nn

from runner.builtin.conv_muon import ConvMuon, orthogonalize
from support import LATEST, QUICK, same_weights


def weight_change(optimizer, shape, as_shape=None, **options):
    torch.manual_seed(0)
    start, *gradients = torch.randn(4, *shape).view(4, *as_shape or shape)
    weight = nn.Parameter(start.clone())
    steps = optimizer([weight], lr=0.1, weight_decay=0.2, **options)
    for weight.grad in gradients:
        steps.step()
    return (weight.detach() - start).flatten()


@pytest.mark.parametrize("shape", [(40,), (3, 40), (40, 1, 3, 3)])
def test_non_matrix_weights_are_updated_as_by_adamw(shape):
    expected = weight_change(torch.optim.AdamW, shape, betas=(0.9, 0.99))
    torch.testing.assert_close(weight_change(ConvMuon, shape), expected)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (64, 20)])
def test_a_layer_is_updated_as_its_matrix_is_by_torch_muon(shape):
    options = {"momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    expected = weight_change(torch.optim.Muon, shape, (shape[0], -1), **options)
    assert (
        weight_change(ConvMuon, shape) - expected
    ).norm() < 0.02 * expected.norm()  # torch's is bf16


def test_batched_orthogonalization_equals_one_by_one():
    torch.manual_seed(0)
    matrices = [torch.randn(16, 90), 1e-6 * torch.randn(40, 16), torch.randn(20, 50)]
    for matrix, result in zip(matrices, orthogonalize(matrices), strict=True):
        torch.testing.assert_close(result, orthogonalize([matrix])[0])
        assert (torch.linalg.svdvals(result) - 1).abs().max() < 0.35
    assert not orthogonalize([torch.zeros(16, 16)])[0].any()


def test_a_resumed_run_equals_an_unbroken_one(cli):
    flags = f"{QUICK} --optimizer ConvMuon --optimizer_weight_decay 0.1 --no_bias_decay"
    cli(flags, "--total_epochs 2 --save whole")
    cli(flags, "--save parts")
    cli("--resume parts --total_epochs 2")
    assert same_weights(f"whole/{LATEST}", f"parts/{LATEST}")
