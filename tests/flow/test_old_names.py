"""Names and flags of earlier releases do the same as their current spellings."""

from pathlib import Path

import numpy as np
import pytest
import torch

from footage import FLOW, PLACES, scene_image, write_frames
from runner_flow import FlowEstimator, FlowPairs, FlowTask, Predictions, datasets
from runner_flow.augmentation import Augmented
from runner_flow.inference.pipeline import InferencePipeline
from support import LATEST, SMALL, contents, result, same_weights, write_flo, write_frame


def test_no_pictures(cli, ruler):
    write_frames(PLACES[:3])
    cli("flow frames", FLOW, "--no_pictures")
    cli("flow frames --model Ruler --output new --no_images")
    assert contents("out") == contents("new") and not Path("out/pictures").exists()


def test_format_picture(cli):
    write_flo("in/a.flo")
    cli("convert in old --format picture")
    cli("convert in new --format image")
    assert contents("old") == contents("new") and "legend.png" in contents("old")


def test_validation_share_and_colour_apart(cli):
    for name in "abcd":
        write_frame(f"{name}/1.png"), write_frame(f"{name}/2.png", seed=1)
        write_flo(f"{name}/1.flo")
    Path("pairs.csv").write_text("".join(f"{n}/1.png,{n}/2.png,{n}/1.flo\n" for n in "abcd"))
    data = "--training_dataset FlowPairs --training_dataset_root pairs.csv"
    flags = f"{SMALL} {data} --training_dataset_colour 0.4 --training_dataset_"
    cli(flags + "validation_share 0.25 --training_dataset_colour_apart 1 --save old")
    cli(flags + "validation_fraction 0.25 --training_dataset_asymmetric_colour 1 --save new")
    assert same_weights(f"old/{LATEST}", f"new/{LATEST}") and result("old")["samples"] == 1

    pairs = FlowPairs(Path("pairs.csv"), validation_share=0.25, colour=0.4, colour_apart=0.5)
    assert len(pairs) == 3 and pairs.asymmetric_colour == pairs.colour_apart == 0.5


@pytest.mark.parametrize("method", ["holds_points", "has_sparse_flow"])
def test_a_dataset_may_override_either_sparse_hook(method):
    sparse = type("Sparse", (Augmented,), {method: lambda self, flow: True})
    _, flow = sparse(crop_size=(16, 16), scale=(1, 1)).augment(
        torch.zeros(3, 2, 8, 8), torch.ones(2, 8, 8)
    )
    assert flow.isnan().any()


def test_members_and_functions(ruler):
    estimator = FlowEstimator(model="Ruler")
    first, second = (scene_image(x).transpose(2, 0, 1) for x in (0, 2))
    with estimator.remembering_frames():
        assert np.array_equal(estimator.between(first, second), estimator.estimate(first, second))
    assert estimator.can_start_warm and estimator.tile_for((20, 30)) is None
    assert Predictions.of([torch.zeros(1, 2, 4, 4)]).units == (20,)
    assert datasets.companion_dataset is datasets.default_dataset


@pytest.mark.parametrize(
    "method",
    ["between", "estimate", "tile_for", "tile_size", "remembering_frames", "cache_features"],
)
def test_an_estimator_may_override_either_name(cli, ruler, monkeypatch, method):
    calls = []

    def override(self, *arguments):
        calls.append(method)
        return getattr(FlowEstimator, method)(self, *arguments)

    subclass = type("Mine", (FlowEstimator,), {method: override})
    monkeypatch.setattr("runner_flow.clips.command.FlowEstimator", subclass)
    write_frames(PLACES[:3])
    cli("flow frames", FLOW)
    assert calls
    if method in ("between", "estimate"):
        calls.clear()
        subclass(model="Ruler")(scene_image(0), scene_image(2))
        assert calls == [method]


def test_can_start_warm_can_be_set(ruler):
    estimator = FlowEstimator(model="Ruler")
    estimator.can_start_warm = False
    assert not estimator.supports_warm_start


def test_fitting_is_the_task_s_inference_pipeline():
    task = FlowTask(inference_scale=0.5)
    assert task.fitting is task.inference and task.fitting.scale == 0.5
    task.fitting = pipeline = InferencePipeline(scale=2)
    assert task.inference is pipeline
