"""TinyFlow's default weights on still, flat and compressed footage, and their confidence."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from footage import index, texture, write_video
from runner_flow import FlowEstimator, Predictions
from runner_flow.formats import read_flow, read_frame
from runner_flow.losses import RobustLoss
from runner_flow.models import TinyFlow

BENCHMARK = Path(__file__).resolve().parents[3] / "benchmarks/real_pairs.py"


@pytest.fixture(scope="module")
def estimator():
    return FlowEstimator(devices="cpu")


def lengths(flow):
    return np.linalg.norm(flow, axis=0)


def scores(estimator, pairs):
    pair_scores = runpy.run_path(str(BENCHMARK))["pair_scores"]
    rows = [pair_scores(estimator.estimate(f[:, 0], f[:, 1]), truth) for _, f, truth in pairs]
    return np.array(rows).T


@pytest.mark.slow
def test_the_scores_on_real_footage(shared, estimator):
    pairs = runpy.run_path(str(BENCHMARK))["footage_pairs"](shared / "data/footage")
    errors, over_1px = scores(estimator, pairs)
    assert len(errors) == 39 and errors.mean() < 0.5 and over_1px.mean() < 0.05


def test_the_ground_around_a_cut_out_is_still(shared, estimator):
    frames = [read_frame(shared / f"cases/black-background/cutout/{n}.png") for n in (0, 1)]
    flow, is_square = estimator(*frames), frames[0].any(0)
    assert lengths(flow)[~is_square].mean() < 0.2
    assert np.median(flow[:, is_square], 1) == pytest.approx([6, 0], abs=0.2)


def test_a_faint_road_stays_still_in_a_compressed_clip_whose_exposure_drifts(cli):
    road, car = 90 + texture((192, 320))[0] / 25, texture((48, 64), seed=1)[0]
    generator, frames = torch.Generator().manual_seed(0), []
    for number in range(4):
        frame = road + 2 * torch.randn(192, 320, generator=generator)
        frame[:, 70:118, 40 + 9 * number : 104 + 9 * number] = car
        frames.append((frame * 0.96**number).permute(1, 2, 0).byte().contiguous().numpy())
    cli(
        "flow",
        write_video("clip.mp4", frames, lossless=False, options={"crf": "26"}),
        "--output out",
    )
    flow = read_flow("out/flow/000002.flo")
    assert lengths(flow)[:, 160:].mean() < 0.2
    assert np.median(flow[:, 80:110, 70:110], (1, 2)) == pytest.approx([9, 0], abs=0.3)
    assert 8 < index()["max_flow"] < 11


@torch.no_grad()
def test_the_model_itself_gives_zero_flow_for_identical_frames(estimator):
    scene = texture((64, 96))[0]
    pairs = [(scene, scene), (0 * scene, 0 * scene), (scene, scene.roll(3, -1))]
    frames = torch.stack([torch.stack(pair, 1) for pair in pairs])
    outputs = estimator.predictor.model(frames, with_expected_error=True)
    for name in ("flow", "expected_error"):
        assert outputs[name].flatten(1).any(1).tolist() == [False, False, True]


def test_a_long_shift_is_found_at_1080p(estimator):
    size = (1080, 2220)
    coarse = torch.nn.functional.interpolate(texture((90, 185), seed=1), size, mode="bilinear")
    scene = ((texture(size) + 2 * coarse) / 3)[0]
    flow = estimator(scene[..., 300:], scene[..., :1920])
    assert (np.hypot(flow[0] - 300, flow[1])[:, :1600] < 1).mean() > 0.9


def test_the_expected_error_is_high_where_frame_2_shows_something_else(estimator):
    first = texture((160, 256))[0]
    second = first.roll(5, -1)
    second[..., 128:] = texture((160, 128), seed=1)[0]
    _, error = estimator.with_confidence(first, second)
    assert np.median(error[:, :100]) < 0.3 and np.median(error[:, 150:]) > 1


@torch.no_grad()
def test_a_frames_features_do_not_depend_on_the_other_frame():
    model, seen = TinyFlow(design="video").eval(), []
    model.full.to_4.register_forward_hook(lambda _, inputs, output: seen.append(output[0]))
    first = texture((32, 32))
    for second in (first, first / 3):
        model(torch.stack([first, second], 2))
    assert torch.equal(seen[0], seen[2]) and not torch.equal(seen[1], seen[3])


def test_the_loss_teaches_a_mixture_the_size_of_the_errors():
    flow = torch.full((1, 2, 8, 8), 0.2, requires_grad=True)
    target, loss = torch.zeros(1, 2, 8, 8), RobustLoss(confidence_weight=1)

    def cost(narrow_scale):
        mixture = torch.tensor([-99, 0, 0, np.log(narrow_scale)]).float().view(1, 4, 1, 1)
        return loss(Predictions([flow]), target, mixtures={0: mixture})["Robust"]

    plain = loss(Predictions([flow]), target)["Robust"]
    assert (cost(0.2) - plain).item() == pytest.approx(np.log(0.4) + 1, abs=1e-5)
    assert cost(0.2) < min(cost(0.1), cost(0.4))
    torch.testing.assert_close(*(torch.autograd.grad(each, flow) for each in (cost(0.2), plain)))


def test_a_plain_call_of_the_loaded_model_gives_a_tensor():
    model = runner.load_model(TinyFlow.pretrained["video"].path)
    assert model(255 * torch.rand(1, 3, 2, 32, 64)).shape == (1, 2, 32, 64)


@pytest.mark.parametrize(
    ("flags", "is_complete", "design"),
    [
        ("", False, "full"),
        ("", True, "full"),
        ("--model TinyFlow --overwrite", False, "full"),
        ("--overwrite", True, "video"),
        ("--overwrite --stride 2", False, "video"),
    ],
)
def test_a_job_goes_on_with_the_weights_that_it_began_with(cli, flags, is_complete, design):
    scene = texture((32, 80))[0].permute(1, 2, 0).byte().numpy()
    write_video("clip.mp4", [scene[:, n : n + 64].copy() for n in range(4)])
    cli("flow clip.mp4 --output out --stop 3 --pretrained_name scenes")
    Path("out/index.json").write_text(json.dumps(index() | {"complete": is_complete}))
    screen = cli("flow clip.mp4 --output out", flags).out
    assert index()["settings"]["model_design"] == design
    assert ("Keeping the weights" in screen) == (design == "full")
    if design == "full":
        assert "--model_design full" in cli.refusal(
            "flow clip.mp4 --output out --pretrained_name video"
        )
