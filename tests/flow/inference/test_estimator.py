import numpy as np
import pytest
import torch
from PIL import Image

import runner
from footage import texture
from runner import UserError
from runner_flow import FlowEstimator, estimate_flow
from runner_flow.formats import read_flow
from runner_flow.formats.arrays import as_frames
from runner_flow.models import RAFTSmall

PIXELS = [texture((40, 56), seed)[0].byte().permute(1, 2, 0).numpy() for seed in (0, 1)]


def test_python_the_command_and_a_run_agree(cli, capsys):
    flags = {"model": "TinyFlow", "pretrained": True, "model_levels": 2, "inference_scale": 0.75}
    typed = " ".join(f"--{flag} {value}" for flag, value in flags.items())
    for name, pixels in zip(("a.png", "b.png"), PIXELS, strict=True):
        Image.fromarray(pixels).save(name)
    cli("flow a.png b.png --output out", typed)
    written = read_flow("out/flow/a.flo")
    assert written.std() > 0.1
    state = torch.get_rng_state()
    assert (estimate_flow("a.png", "b.png", **flags) == written).all()
    assert not capsys.readouterr().out and torch.equal(torch.get_rng_state(), state)
    assert (FlowEstimator(**flags)(*PIXELS) == written).all()
    folder = "--inference_dataset ImagesFromFolder --inference_dataset_root . -nw 0"
    cli("--inference --save_flow", folder, typed)
    assert (read_flow("work/inference/run.epoch-0-flow-field/000000.flo") == written).all()


@pytest.mark.parametrize(
    ("form", "white"),
    [
        (lambda a: a.transpose(2, 0, 1), None),
        (lambda a: a[..., ::-1].copy()[..., ::-1], None),
        (lambda a: np.dstack([a, a[..., 0]]), None),
        (lambda a: a.astype(np.uint16) * 257, None),
        (lambda a: a.astype(np.int64), None),
        (lambda a: a.astype(np.float64), None),
        (lambda a: a / 255, 1),
        (lambda a: torch.tensor(a).permute(2, 0, 1)[None], None),
        (lambda a: (torch.tensor(a) / 255).requires_grad_(), 1),
        (Image.fromarray, None),
        (Image.fromarray, 1),
    ],
)
def test_frames_in_any_form(form, white):
    assert np.allclose(
        as_frames([form(PIXELS[0])], white)[0], PIXELS[0].transpose(2, 0, 1), atol=1e-3
    )


@pytest.mark.parametrize(
    ("frame", "white", "cause"),
    [
        (PIXELS[0] / 255, None, "pass white=1"),
        (torch.tensor(PIXELS[0]) / 127.5 - 1, None, "pass white=1"),
        (PIXELS[0] / 127.5 - 1, 1, "undo any normalisation"),
        (PIXELS[0], 1, "not from 0 to 1"),
        (PIXELS[0] * np.nan, None, "runs from nan"),
        (np.zeros((2, 3, 40, 56)), None, "not \\(2, 3, 40, 56\\)"),
        (np.zeros((3, 9, 3)), None, "first or last"),
        (None, None, "not NoneType"),
    ],
)
def test_an_ambiguous_frame_is_refused(frame, white, cause):
    with pytest.raises(UserError, match=cause):
        as_frames([frame], white)


def test_frames_of_two_sizes_are_refused(ruler):
    with pytest.raises(UserError, match="40×56 and 39×56"):
        estimate_flow(PIXELS[0], PIXELS[1][1:], model="Ruler")


@pytest.mark.parametrize(
    "flags", [{"model": "RAFTSmall"}, {"model_iterations": 3}, {"pretrained_name": "things"}]
)
def test_raft_small_and_its_flags_select_its_published_weights(monkeypatch, tmp_path, flags):
    asked, model = [], RAFTSmall()
    torch.save(model.state_dict(), "published.pth")
    monkeypatch.setattr(
        "runner.checkpoint.pretrained.fetch",
        lambda weights: asked.append(weights) or tmp_path / "published.pth",
    )
    predictor = FlowEstimator(**flags).predictor
    assert asked == [RAFTSmall.pretrained["things"]] and isinstance(predictor, runner.Predictor)
    assert torch.equal(predictor.model.fnet.conv1.weight, model.fnet.conv1.weight)
