"""The older spellings of the vision plugins' flags work wherever the current ones do."""

from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from detection_support import SHAPES, make_yolo, small_darknet
from runner_classify import ClassifyTask
from runner_classify.datasets import ImageFolder, Shapes
from runner_detect import DetectTask
from runner_detect.metrics import Precision
from support import make_classes, result, same_weights, weights

CLASSIFIER = "--model CifarResNet --model_depth 8 --model_width 4 --image_size 8 -nw 0"
LATEST = "CifarResNet_checkpoint.pth.tar"
DATA = "training_dataset_validation"


@pytest.mark.parametrize(
    ("context", "old", "new", "value"),
    [
        ("--task classify", "least_area", "min_area", "0.5"),
        ("--task classify", "centre_share", "crop_pct", "0.5"),
        ("--task detect", "least_score", "score_threshold", "0.5"),
        ("--task detect", "shown_score", "display_threshold", "0.5"),
        ("--task detect", "most_detections", "max_detections", "5"),
        ("--task detect", "no_pictures", "no_images", "true"),
        ("--strategy Prune", "strategy_spare", "strategy_exclude", "fc"),
        ("--strategy Adversarial --strategy_pairs a", "strategy_spare", "strategy_exclude", "fc"),
        ("--task classify", f"{DATA}_share", f"{DATA}_fraction", "0.5"),
        ("--task detect", f"{DATA}_share", f"{DATA}_fraction", "0.5"),
    ],
)
def test_an_old_flag_or_config_key_gives_the_same_config(cli, context, old, new, value):
    expected = cli(context, f"--{new} {value} --print_config").out
    assert expected != cli(context, "--print_config").out
    assert cli(context, f"--{old} {value} --print_config").out == expected
    Path("a.yaml").write_text(f"{new}: {value}")
    expected = cli(context, "--config a.yaml --print_config").out
    Path("a.yaml").write_text(f"{old}: {value}")
    assert cli(context, "--config a.yaml --print_config").out == expected


def test_a_classify_subclass_with_old_parameter_names(cli, register):
    class Mine(ClassifyTask):
        def __init__(self, centre_share: float = 0.9, **kwargs):
            super().__init__(centre_share=centre_share, least_area=0.5, **kwargs)

    register("task", Mine)
    data = "--training_dataset Shapes --training_dataset_length 4 --total_epochs 1"
    cli(CLASSIFIER, data, "--crop_pct 0.5 --min_area 0.5 --crop resized --save plain")
    for flag in ("centre_share", "crop_pct"):
        cli("--task Mine", CLASSIFIER, data, f"--{flag} 0.5 --crop resized --save {flag}")
        assert same_weights(f"plain/{LATEST}", f"{flag}/{LATEST}")
        assert result(flag)["metrics"] == result("plain")["metrics"]
        assert runner.load_predictor(weights=flag).settings["centre_share"] == 0.5
    # The dataset's default, which the plugin gives under the new name, reaches the old one.
    assert "centre_share: 1.0" in cli("--task Mine", CLASSIFIER, data, "--print_config").out


def test_a_detect_subclass_and_metrics_with_old_parameter_names(cli, register):
    class Mine(DetectTask):
        def __init__(self, most_detections: int = 7, shown_score: float = 0.5, **kwargs):
            super().__init__(most_detections=most_detections, shown_score=shown_score, **kwargs)

    class Threshold:
        higher_is_better = None

        def __init__(self, shown_score):
            self.value = shown_score

        def update(self, prediction, target): ...

        def compute(self):
            return self.value

    class Strict(Precision):
        def __init__(self, shown_score):
            super().__init__(shown_score=shown_score)
            self.value = shown_score

        def compute(self):
            return self.value

    register("task", Mine)
    register("metric", Threshold)
    register("metric", Strict)
    flags = f"{small_darknet()} {SHAPES} --total_epochs 1 --metrics mAP Threshold Strict"
    for task, flag in (("detect", "display_threshold"), ("Mine", "shown_score")):
        cli(f"--task {task}", flags, f"--{flag} 0.125 --save {task}")
        assert result(task)["metrics"].items() >= {"Threshold": 0.125, "Strict": 0.125}.items()
    images = torch.zeros(1, 3, 64, 64)
    for task in ("detect", "Mine"):
        for name in ("most_detections", "max_detections"):
            assert runner.load_predictor(weights=task, **{name: 3})(images).shape == (1, 3, 6)


def test_a_dataset_subclass_with_the_old_parameter_name(cli, register):
    class Photos(ImageFolder):
        def __init__(self, root: Path, validation_share: float = 0.0, slot: str = ""):
            super().__init__(root, validation_share=validation_share, slot=slot)

    register("dataset", Photos)
    make_classes("images", "ab", 5)
    training = "--training_dataset Photos --training_dataset_root images --total_epochs 1"
    for validation in ("Photos", "ImageFolder"):
        data = f"--validation_dataset {validation} --validation_dataset_root images"
        cli(CLASSIFIER, training, data, "--training_dataset_validation_share 0.2")
        assert result()["samples"] == 2


def test_the_old_flag_holds_detection_images_out(cli):
    data = f"--training_dataset_root {make_yolo(parts=['images'], each=4)} --total_epochs 1 -nw 0"
    cli(small_darknet(), data, "--training_dataset_validation_share 0.25")
    assert result()["samples"] == 1


def test_runner_mask_takes_the_old_flag(cli):
    cli(CLASSIFIER, "--training_dataset Shapes --total_steps 1 --skip_validation")
    for flag in ("spare", "exclude"):
        cli(f"mask {flag}.pth --weights work --sparsity 0.5 --{flag} fc")
    assert same_weights("spare.pth", "exclude.pth") and "fc.weight" not in weights("spare.pth")


@pytest.mark.parametrize("method", ["picture", "load_image"])
def test_a_classification_dataset_may_override_either_name(method):
    def inverted(self, index):
        return 255 - np.asarray(getattr(Shapes, method)(self, index))

    plain, mine = Shapes(), type("Inverted", (Shapes,), {method: inverted})()
    assert plain.picture(1) == plain.load_image(1) == plain[1][0]
    assert np.array_equal(mine[1][0], 255 - np.asarray(plain[1][0]))
