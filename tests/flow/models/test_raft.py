"""RAFT and RAFTSmall: their size, weight keys, look-up order and training outputs."""

import pytest
import torch

from runner import Choice
from runner_flow import Predictions, models
from runner_flow.losses import SequenceLoss
from runner_flow.models.raft_weights import convert_state_dict
from runner_flow.ops import CorrelationPyramid
from runner_flow.task import FlowTask
from support import SYNTHETIC, logged


@pytest.mark.parametrize(
    ("name", "count", "keys"), [("RAFT", 5_257_536, 179), ("RAFTSmall", 990_162, 106)]
)
def test_parameter_count_and_recognition(name, count, keys):
    model = getattr(models, name)()
    assert (sum(map(torch.numel, model.parameters())), len(model.state_dict())) == (count, keys)
    assert models.recognise_model(model.state_dict()) == Choice(name)
    assert model.translate_weights(model.state_dict()).keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    ("torchvision", "ours"),
    [
        ("feature_encoder.convnormrelu.0", ["fnet.conv1"]),
        ("feature_encoder.conv", ["fnet.conv2"]),
        ("context_encoder.layer2.0.convnormrelu2.1", ["cnet.layer2.0.norm2"]),
        (
            "context_encoder.layer2.0.downsample.1",
            ["cnet.layer2.0.downsample.1", "cnet.layer2.0.norm3"],
        ),
        ("update_block.motion_encoder.convflow2.0", ["update_block.encoder.convf2"]),
        ("update_block.recurrent_block.convgru1.convz", ["update_block.gru.convz"]),
        ("update_block.recurrent_block.convgru2.convq", ["update_block.gru.convq2"]),
        ("mask_predictor.conv", ["update_block.mask.2"]),
    ],
)
def test_torchvision_keys_are_converted(torchvision, ours):
    assert convert_state_dict({f"{torchvision}.bias": 1}) == {f"{name}.bias": 1 for name in ours}


def test_the_look_up_has_x_as_its_slower_index():
    second = torch.arange(81.0).view(1, 1, 9, 9)
    pyramid = CorrelationPyramid(torch.ones(1, 1, 9, 9), second, levels=2)
    windows = pyramid.look_up(torch.zeros(1, 2, 9, 9), radius=4)[0, :, 4, 4]
    assert windows[[40, 41, 49, 81 + 40, 81]].tolist() == pytest.approx(
        [40, 49, 41, 45, 0], abs=1e-4
    )


@pytest.mark.parametrize("size", [(1, 1), (24, 40), (120, 127)])
@pytest.mark.parametrize("model", [models.RAFT, models.RAFTSmall])
@torch.no_grad()
def test_small_frames_give_finite_flow(model, size):
    flow, _ = FlowTask().forward(model(iterations=2).eval(), 255 * torch.rand(1, 3, 2, *size))
    assert flow.shape == (1, 2, *size) and flow.isfinite().all()


@torch.no_grad()
def test_training_returns_each_iteration_with_the_last_first():
    model, frames = models.RAFTSmall(iterations=3), 255 * torch.rand(1, 3, 2, 16, 24)
    flows = model(frames)
    for model.iterations, flow in zip((3, 2, 1), flows, strict=True):
        assert torch.equal(model.eval()(frames), flow)


def test_sequence_loss_matches_a_worked_example():
    target = torch.tensor([[2.0, 2, 500, 2], [0, 0, 0, 0]]).view(1, 2, 1, 4)
    valid = torch.tensor([[[True, True, True, False]]])
    flows = Predictions([target + 1, target - 4, target + 8])
    losses = SequenceLoss(gamma=0.5)(flows, target, valid)
    assert losses["Sequence"] == (1 + 4 / 2 + 8 / 4) / 2 and losses["EPE"] == pytest.approx(2**0.5)
    assert SequenceLoss()(target + 1, target)["Sequence"] == 0.75


@pytest.mark.parametrize("precision", ["--fp16", "--amp bf16"])
def test_half_precision_gives_nearly_the_same_loss(cli, precision):
    flags = f"--model RAFT --model_iterations 2 --loss SequenceLoss {SYNTHETIC} --crop_size 16 16"
    flags += " -b 1 -nw 0 --total_steps 1 --skip_validation --no_checkpoints"
    cli(flags, precision)
    cli(flags, "--save plain")
    assert logged()[0]["Sequence"] == pytest.approx(logged("plain")[0]["Sequence"], rel=0.02)


@pytest.mark.heavy
def test_compiled_training_returns_each_iteration():
    model, frames = models.RAFTSmall(iterations=2), 255 * torch.rand(1, 3, 2, 16, 24)
    flows = torch.compile(model, backend="eager")(frames)
    torch.testing.assert_close([*flows], [*model(frames)], atol=1e-4, rtol=0)
