"""Confidence: the mixture of Laplace, the expected error in files, and its AUSE."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Laplace

from footage import FLOW, PLACES, Ruler, index, motions, scene_image, write_frames
from runner import Batch, UserError
from runner_flow import FlowEstimator, Predictions
from runner_flow.confidence import forward_backward_error
from runner_flow.formats import read_frame
from runner_flow.losses import LaplaceMixtureLoss
from runner_flow.metrics import AUSE
from runner_flow.mixture import expected_error
from runner_flow.task import FlowTask
from runner_flow.viz.errors import colour_epe
from support import Constant, contents, make_sintel, result

SINTEL = "-nw 0 --validation_dataset MpiSintelClean --validation_dataset_root sintel"


class Doubting(nn.Module):
    """Is off from (3, 4) by its column's number, and expects `sign` times that."""

    size_multiple = 1

    def __init__(self, sign: float = 1.0):
        super().__init__()
        self.sign = sign

    def forward(self, frames):
        columns = torch.arange(frames.shape[-1]).expand(len(frames), *frames.shape[-2:]).float()
        flow = torch.stack([3 + columns, torch.full_like(columns, 4)], 1)
        return {"flow": flow, "expected_error": self.sign * columns}


class BothWays(Ruler):
    def forward(self, frames):
        flow = super().forward(frames)
        return {"flow": flow, "backward_flow": 0.5 - flow}


@pytest.fixture(autouse=True)
def models(register, ruler):
    for model in (Doubting, BothWays, Constant):
        register("model", model)


def mixture_of(wide_share, scale, size=(1, 1)):
    channels = torch.tensor([math.log(wide_share), math.log(1 - wide_share), math.log(scale), 7])
    return channels.view(1, 4, 1, 1).repeat(1, 1, *size)


def test_the_loss_is_the_negative_log_likelihood_of_the_counted_pixels():
    def cost(*errors):
        wide, narrow = (Laplace(0, b).log_prob(torch.tensor(errors)).exp() for b in (5.0, 1.0))
        return -(0.25 * wide + 0.75 * narrow).log().mean()

    target = torch.tensor([[2.0, 500, 2], [0, 0, 0]]).view(1, 2, 1, 3)
    valid, mixture = torch.tensor([[[True, True, False]]]), mixture_of(0.25, 5, (1, 3))
    flows = Predictions([target + 1, target - 4])
    loss = LaplaceMixtureLoss(gamma=0.5)
    value = loss(flows, target, valid, [mixture, mixture])["LaplaceMixture"]
    assert value == pytest.approx(cost(1.0) + cost(4.0) / 2)
    assert loss(target, target, valid & False, mixture)["LaplaceMixture"] == 0

    past = {"past_flow": target + 3, "past_mixture": mixture, "past_target": target}
    both = loss(target + 1, target, valid, mixture, **past)["LaplaceMixture"]
    assert both == pytest.approx(cost(1.0, 3.0, 3.0))
    with pytest.raises(UserError, match="`mixture` for each"):
        loss(flows, target, valid)


def test_mixtures_follow_the_order_of_a_list_of_iterations():
    class Iterating(nn.Module):
        size_multiple = 1

        def forward(self, first, second):
            mixtures = [mixture_of(0.999, 9, (4, 4)), mixture_of(1e-9, 9, (4, 4))]
            return {"flow": [first[:, :2] + 9, first[:, :2]], "mixture": mixtures}

    task = FlowTask()
    main, others = task.forward(Iterating(), torch.zeros(1, 3, 2, 4, 4))
    losses = task.compute_loss(LaplaceMixtureLoss(gamma=0), main, torch.zeros(1, 2, 4, 4), others)
    assert losses["LaplaceMixture"] == pytest.approx(math.log(2))


def test_the_expected_error_mixes_the_two_scales_within_their_limits():
    errors = [expected_error(mixture_of(0.25, scale)).item() for scale in (5, 0.1, 1e9)]
    assert errors == pytest.approx([2, 1, 0.25 * math.exp(10) + 0.75])


def test_the_round_trip_reads_the_backward_flow_where_the_flow_points():
    forward = torch.tensor([2.0, 0]).view(1, 2, 1, 1).repeat(1, 1, 1, 30)
    backward = -forward
    backward[0, :, 0, 17] = torch.tensor([1.0, 4])  # Pixel 15 lands here, and misses by 5 px.
    expected = [1.7 * 5 / 11 if abs(x - 15) <= 5 else 0 for x in range(30)]
    error = forward_backward_error(forward, backward).flatten().tolist()
    assert error == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("expected", "area"), [([0.0, 1], 0), ([1.0, 0], 0.5)])
def test_ause_of_two_pixels(expected, area):
    # With errors of 1 and 3 px, half of each curve is 1. The rest is 1/2 at best and 3/2 at worst.
    flow = torch.tensor([[1.0, 3], [0, 0]]).view(1, 2, 1, 2)
    outputs = {"expected_error": torch.tensor(expected).view(1, 1, 2)}
    metric = AUSE()
    metric.update(flow, Batch(None, torch.zeros_like(flow), {}, [0], outputs))
    assert metric.compute() == pytest.approx(area)


def test_evaluation_scores_and_plots_a_model_s_own_confidence(cli):
    make_sintel()
    cli("--evaluate --model Doubting", SINTEL)
    cli("--evaluate --model Doubting --model_sign -1 --save wrong", SINTEL)
    assert result()["metrics"]["AUSE"] == 0 and result("wrong")["metrics"]["AUSE"] > 0.9
    with Path("wrong/validation-report/sparsification.csv").open(encoding="utf-8-sig") as file:
        half = [*csv.DictReader(file)][50]
    assert [*map(float, half.values())] == pytest.approx([0.5, 22 / 14.5, 7 / 14.5])
    assert read_frame("wrong/validation-report/sparsification.png").std() > 0


def test_evaluation_derives_a_confidence_only_when_asked(cli):
    make_sintel()
    assert "--confidence derives" in cli("--evaluate --model Constant --metrics AUSE", SINTEL).err
    assert "AUSE" not in result()["metrics"] and not [*Path("work").rglob("sparsification*")]
    cli("--evaluate --model Constant --confidence --save derived", SINTEL)
    assert result("derived")["metrics"]["AUSE"] == 0  # All its errors are the same.


@pytest.mark.parametrize(
    ("model", "first_row"), [("Doubting", range(30)), ("Constant --model_u 3", [1.7 * 6] * 30)]
)
def test_inference_saves_and_draws_it(cli, model, first_row):
    data = (
        f"--inference_dataset ImagesFromFolder --inference_dataset_root {write_frames(PLACES[:2])}"
    )
    screen = cli(f"--inference --confidence -nw 0 --model {model}", data)
    (folder,) = Path("work/inference").glob("*-confidence")
    error = np.load(folder / "000000.npy")
    assert error.shape == (20, 30) and error[0] == pytest.approx([*first_row], abs=1e-4)
    assert (read_frame(folder / "000000-vis.png").transpose(1, 2, 0) == colour_epe(error)).all()
    assert (folder / "legend.png").exists() and "no flow is written" not in screen.err


def test_runner_flow_saves_and_draws_it_and_can_add_it_later(cli, ruler):
    cli("flow", write_frames(PLACES[:3]), FLOW)
    ruler.clear()
    cli("flow frames", FLOW, "--confidence --backward --occlusion")
    assert len(ruler) == 4 and np.load("out/confidence/1.npy").max() < 1e-4
    drawn = {"confidence_images/0.png", "confidence_images/1.png", "confidence-legend.png"}
    assert drawn <= contents("out").keys() and "confidence" in index()["units"]
    cli("flow frames", FLOW, "--confidence --no_images --overwrite")
    assert not drawn & contents("out").keys() and "confidence/0.npy" in contents("out")


def test_a_model_s_own_backward_flow_saves_the_second_pass(cli, ruler):
    cli("flow", write_frames(PLACES[:2]), "--model BothWays --output out --backward --confidence")
    assert len(ruler) == 1 and motions("out/backward") == {"0.flo": (-0.5, 0.5)}
    assert np.load("out/confidence/0.npy") == pytest.approx(1.7 * 0.5**0.5, abs=1e-4)


def test_the_expected_error_is_in_the_pixels_of_the_frames():
    estimator = FlowEstimator(model="Doubting", inference_scale=0.5)
    flow, error = estimator.with_confidence(scene_image(), scene_image(1))
    np.testing.assert_allclose(error, flow[0] - 6, atol=1e-4)
    assert error.max() == pytest.approx(28)


def test_an_expected_error_of_another_shape_is_refused(cli, monkeypatch):
    monkeypatch.setattr(
        Doubting, "forward", lambda _, x: {"flow": x[:, :2, 0], "expected_error": x[:, :2, 0]}
    )
    message = cli.refusal("flow", write_frames(PLACES[:2]), "--model Doubting --confidence")
    assert "expected_error must be one map of (1, 1, 20, 30)" in message
    make_sintel()
    cli("--evaluate --model Doubting", SINTEL)  # Nothing asks for it here.
    assert "AUSE" not in result()["metrics"]


def test_a_coarse_backward_flow_and_an_unchosen_flow_are_not_taken(cli, monkeypatch):
    def forward(self, frames):
        flow = Ruler.forward(self, frames)
        return {"flow": 0 * flow, "refined": flow, "backward_flow": -flow[..., ::2, ::2] / 2}

    monkeypatch.setattr(BothWays, "forward", forward)
    flags = "--model BothWays --output_key refined --output out --backward"
    cli("flow", write_frames([(0, 0), (4, 2)]), flags)
    assert motions() == {"0.flo": (4, 2)} and motions("out/backward") == {"0.flo": (-4, -2)}
