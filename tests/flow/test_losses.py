import pytest
import torch
from torch import nn

from runner import UserError
from runner_flow.losses import L1Loss, L2Loss, MultiScale, RobustLoss, SequenceLoss
from runner_flow.padding import Padding
from runner_flow.predictions import Predictions
from runner_flow.task import FlowTask
from support import QUICK, SYNTHETIC, Constant, logged, write_flo

TARGET = torch.tensor([6.0, 8.0]).view(1, 2, 1, 1).expand(1, 2, 64, 64)
ZEROS = tuple(torch.zeros(1, 2, side, side) for side in (16, 8, 4, 2, 1))


@pytest.mark.parametrize(
    ("loss", "output", "value"),
    [
        (L1Loss(), ZEROS, 7),
        (L2Loss(), ZEROS, 10),
        (MultiScale(), torch.zeros_like(TARGET), 7),
        (MultiScale(), ZEROS, 7 / 20 * 0.62),
        (MultiScale(numScales=2, l_weight=1, norm="L2"), ZEROS, 10 / 20 * 1.5),
        (MultiScale(startScale=1), ZEROS, 7 / 20 * 0.62),
        (MultiScale(startScale=32), ZEROS, 7 / 20 * 0.62),
        (MultiScale(numScales=2), Predictions(ZEROS[:2], units=(1, 2)), 0.32 * 7 + 0.16 * 3.5),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_loss_values_ignore_invalid_pixels(loss, output, value, masked):
    valid = torch.ones(1, 64, 64, dtype=torch.bool)
    valid[:, :37, 5:] = not masked
    values = loss(output, TARGET.masked_fill(~valid, 999), valid)
    assert [tensor.item() for tensor in values.values()] == pytest.approx([value, 10], rel=1e-5)


def test_padding_does_not_count_or_shift_the_target():
    whole = torch.randn(1, 2, 16, 16).repeat_interleave(4, 2).repeat_interleave(4, 3)
    padding = Padding(left=5, right=6, top=9, bottom=2)
    perfect = Predictions([whole[..., ::4, ::4]], padding=padding)
    loss = MultiScale(numScales=1)(perfect, padding.remove(whole))["MultiScale-L1"]
    assert loss.item() == pytest.approx(0, abs=1e-6)


class Pyramid(Constant):
    def forward(self, frames):
        flow = super().forward(frames)
        return flow[..., ::4, ::4], flow[..., ::8, ::8]


def test_a_plain_loss_gets_the_final_flow_in_pixels():
    task = FlowTask()
    output = task.forward(Pyramid(0.3, 0.4), torch.zeros(1, 3, 2, 21, 35))
    losses = task.compute_loss(nn.MSELoss(), output, TARGET[..., :21, :35], {"valid": None})
    assert losses["MSELoss"].item() == pytest.approx(0, abs=1e-9)


def test_pointless_settings_warn_once(cli, register):
    register("model", Constant)
    screen = cli(SYNTHETIC, "--model Constant --loss MultiScale --total_epochs 2 --crop_size 8 8")
    assert screen.err.count("--loss_startScale, --loss_numScales and --loss_l_weight") == 1
    assert "the model makes only 2 scales" in cli(QUICK, "--loss MultiScale").err
    assert cli(QUICK, "--loss MultiScale --loss_numScales 2").err == ""


def rounded_power(error, power=0.7):
    return (error**2 + 0.01) ** (power / 2) - 0.1**power


def test_the_robust_loss_weighs_each_prediction_in_its_own_units():
    flows = [torch.zeros_like(TARGET), TARGET[..., :8, :8] / 16, torch.zeros(1, 2, 8, 8)]
    values = RobustLoss(gamma=0.5)(Predictions(flows, units=(1, 8, 8)), TARGET)
    assert values["Robust"] == pytest.approx(1.25 * rounded_power(10) + 0.5 * rounded_power(5))
    assert values["EPE"] == pytest.approx(10)


def test_the_robust_loss_samples_cell_centres_and_skips_padding_and_invalid_pixels():
    target, valid = TARGET[..., :8, :16].clone(), torch.ones(1, 8, 16, dtype=torch.bool)
    target[..., :3], target[..., 8:], valid[..., 8:] = 50, 99, False
    exact = TARGET[..., :1, :3].clone()
    exact[..., 0] = -7
    flow = Predictions([exact.requires_grad_()], padding=Padding(left=8))
    loss = RobustLoss()(flow, target, valid)["Robust"]
    assert (
        loss.item() == pytest.approx(0, abs=1e-6) and not torch.autograd.grad(loss, exact)[0].any()
    )
    assert RobustLoss()(flow, target, valid & False)["Robust"] == 0


class WithConfidence(Constant):
    def forward(self, frames):
        flow = super().forward(frames)
        return flow, flow[:, :1].sigmoid()


@pytest.mark.parametrize("loss", ["L1Loss", "MultiScale", "SequenceLoss", "RobustLoss"])
def test_flow_beside_its_confidence_is_in_pixels(cli, register, towards_3_4, loss):
    register("model", WithConfidence)
    flags = "--model WithConfidence --model_u 3 --model_v 3 --optimizer_lr 0 --total_epochs 1"
    cli(towards_3_4, flags, "--loss", loss)
    assert {row["phase"]: row["EPE"] for row in logged()} == {"training": 1, "validation": 1}


def test_a_loss_that_reads_all_predictions_gets_the_confidence():
    _, predictions = FlowTask().forward(WithConfidence().train(), torch.zeros(1, 3, 2, 8, 8))
    assert [each.shape[1] for each in predictions] == [2, 1]


@pytest.mark.parametrize(
    ("wrap", "value", "warning"),
    [
        (lambda flow: (flow, flow[:, 0]), 1, ""),
        (lambda flow: (flow, 2 * flow), 1, "return runner_flow.Predictions(flows)"),
        (lambda flow: (flow[..., :4, :4], flow[..., :2, :2]), 20, ""),
        (lambda flow: (flow,), 20, "it is multiplied by 20"),
    ],
)
def test_only_a_tuple_of_shrinking_flows_is_read_as_a_pyramid(capsys, wrap, value, warning):
    model = Constant(1.0, 1.0).eval()
    model.register_forward_hook(lambda module, inputs, flow: wrap(flow))
    flow, _ = FlowTask().forward(model, torch.zeros(1, 3, 2, 16, 16))
    assert flow.shape == (1, 2, 16, 16) and (flow == value).all()
    output = capsys.readouterr().err
    assert warning in output and bool(output) == bool(warning)


def test_small_flow_beside_its_confidence_is_refused():
    model = WithConfidence().eval()
    model.register_forward_hook(lambda module, inputs, out: [each[..., :4, :4] for each in out])
    with pytest.raises(UserError, match="That is 1/4 of the size"):
        FlowTask().forward(model, torch.zeros(1, 3, 2, 16, 16))


@pytest.mark.parametrize("loss", [L1Loss, MultiScale, SequenceLoss, RobustLoss])
def test_the_logged_epe_leaves_out_images_without_valid_pixels(loss):
    output, target = Predictions([torch.zeros(2, 2, 64, 64)]), TARGET.expand(2, -1, -1, -1)
    valid = torch.tensor([True, False]).view(2, 1, 1).expand(2, 64, 64)
    assert loss()(output, target, valid)["EPE"] == 10
    assert loss()(output, target, valid & False)["EPE"].isnan()


def test_a_step_without_valid_pixels_logs_no_epe(cli, towards_3_4):
    write_flo("sintel/training/flow/a/frame_0002.flo", vector=(1e10, 1e10))
    screen = cli(towards_3_4, "-b 1 --total_epochs 1 --optimizer_lr 0 --metrics zero_flow_EPE")
    assert sorted(row.get("EPE", -1) for row in logged(phase="training")) == [-1, 5, 5, 5]
    assert logged(phase="validation")[-1]["EPE"] == 5
    assert "EPE 5.0000" in next(line for line in screen.out.splitlines() if "Epoch 1/1:" in line)
