"""What all built-in flow models have in common, and the FlowNet2 family's settings."""

import pytest
import torch

from runner import Choice
from runner.model.model_and_loss import run_model
from runner_flow import models
from runner_flow.earlier_frames import earlier_frames_of
from runner_flow.losses import L1Loss, MultiScale
from runner_flow.task import FlowTask
from support import settle_batch_norms

PARAMETERS = {
    "FlowNet2S": 38_676_506,
    "FlowNet2C": 39_175_298,
    "FlowNet2SD": 45_371_666,
    "FlowNet2CS": 77_870_620,
    "FlowNet2CSS": 116_565_942,
    "FlowNet2": 162_518_834,
}


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_count_and_recognition(name):
    with torch.device("meta"):
        plain, normed = getattr(models, name)(), getattr(models, name)(batchNorm=True)
    assert count_parameters(plain) == PARAMETERS[name]
    assert models.recognise_model(plain.state_dict()) == Choice(name, {"batchNorm": False})
    assert models.recognise_model(normed.state_dict()) == Choice(name, {"batchNorm": True})


def test_tinyflow_is_tiny():
    model = models.TinyFlow()
    assert count_parameters(model) < 1_000_000
    assert models.recognise_model(model.state_dict()) == Choice("TinyFlow")


@pytest.mark.parametrize("model_class", models.MODELS)
def test_an_odd_size_trains_with_each_loss_and_gives_the_same_flow_in_eval(model_class):
    torch.manual_seed(0)
    model, task = model_class(), FlowTask()
    if model_class is models.NeuFlow2:
        model.training_iterations = (model.coarse_iterations, model.iterations)
    frames, target = 255 * torch.rand(2, 3, 2, 37, 51), torch.randn(2, 2, 37, 51)
    frames[1] = 0  # the norm of a zero brightness error must still have a finite gradient
    if model_class in (models.SEARAFT, models.MEMFOF):
        model.iterations = 2
        settle_batch_norms(model, 255 * torch.rand(1, 3, 2 + earlier_frames_of(model), 64, 64))
    for layer in model.train().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # its statistics differ between the modes
            layer.eval()
    output = run_model(task, model, frames).main
    values = [task.compute_loss(loss, output, target, {}) for loss in (L1Loss(), MultiScale())]
    sum(next(iter(value.values())) for value in values).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with torch.no_grad():
        single = task.prediction(run_model(task, model.eval(), frames[:1]).main)
    assert single.shape == (1, 2, 37, 51)
    torch.testing.assert_close(single, task.prediction(output)[:1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_class", [models.FlowNet2C, models.TinyFlow])
@torch.no_grad()
def test_half_precision_in_gives_half_precision_out(model_class):
    torch.manual_seed(0)
    model, frames = model_class().eval(), 255 * torch.rand(1, 3, 2, 64, 64)
    expected = model(frames)
    flow = model.half()(frames.half())
    assert flow.dtype == torch.float16
    assert (flow - expected).abs().mean() < 0.02 * expected.abs().mean()


@torch.no_grad()
def test_rgb_max_and_div_flow_scale_input_and_output():
    model, frames = models.FlowNet2S().eval(), torch.rand(1, 3, 2, 64, 64)
    expected = model(255 * frames) / 2
    with torch.device("meta"):
        other = models.FlowNet2S(div_flow=10, rgb_max=1).eval()
    other.load_state_dict(model.state_dict(), assign=True)
    torch.testing.assert_close(other(frames), expected)
