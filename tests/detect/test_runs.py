import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import runner
from detection_support import CFG, SHAPES, Middle, make_coco, make_yolo, small_darknet
from runner_detect.datasets import ScatteredShapes
from runner_detect.loss import YoloLoss
from support import exports_onnx, logged, result, same_weights, write_frame

LATEST = "Darknet_checkpoint.pth.tar"


@pytest.fixture
def middle(register):
    """Save weights of `Middle` for cats and dogs, and return the flags that load them."""
    register("model", Middle)
    contents = {
        "runner_format": 1,
        "config": {"task": "detect", "model": "Middle", "image_size": 64},
    }
    facts = {"num_classes": 2, "classes": ["cat", "dog"]}
    torch.save(contents | {"facts": facts, "state_dict": Middle(2).state_dict()}, "middle.pth")
    return "--weights middle.pth -nw 0"


def test_a_detector_learns(cli):
    data = SHAPES.replace("length 8", "length 160").replace("length 4", "length 30")
    flags = "--single_class --total_epochs 4 -b 8 --optimizer_lr 0.01 --mosaic 0 --scale 0.1"
    cli(
        small_darknet(
            text=CFG.replace("filters=4", "filters=16")
            .replace("filters=8", "filters=32")
            .replace("filters=7", "size=3\npad=1\nfilters=7")
        ),
        data,
        flags,
    )
    assert result()["metrics"]["mAP50"] > 0.3
    assert {"YOLO", "GIoU", "objectness", "class"} <= {*logged(phase="training")[0]}
    assert [*result()["metrics"]][:6] == ["fitness", "mAP50", "mAP", "precision", "recall", "F1"]
    training, validation = (
        EventAccumulator(f"work/{part}").Reload() for part in ("train", "validation")
    )
    assert training.Tags()["images"] == ["training_sample_0/batch"]
    assert {"AP_by_class", "validation_sample_3/truth"} <= {*validation.Tags()["images"]}


def test_multi_scale_weighted_sampling_and_fp16_resume_exactly(cli, signal_at):
    flags = f"{small_darknet()} {SHAPES} --total_epochs 3 --validation_frequency 1 "
    flags += "--multi_scale --weighted_sampling --fp16 --scheduler_warmup 4 --no_bias_decay"
    cli(flags, "--save whole")
    assert cli.attempt(flags, signal_at(3)).status == 143
    cli("--resume work --callback none")
    assert same_weights(f"work/{LATEST}", f"whole/{LATEST}")
    progress = torch.load(f"work/{LATEST}")["training"]["progress"]
    assert progress["feedback"]["AP50"].keys() == {0, 1}


def test_the_loss_receives_the_training_progress(cli, monkeypatch):
    fractions = []
    monkeypatch.setattr(
        YoloLoss, "training_progressed", lambda self, value: fractions.append(value)
    )
    cli(small_darknet(), SHAPES, "--total_epochs 2")
    assert fractions == [0, 0.25, 0.5, 0.75]


def test_evaluation(cli, middle):
    data = f"--validation_dataset CocoDetection --validation_dataset_root {make_coco()}"
    cli("--evaluate", middle, data)
    assert (
        result()["metrics"]["mAP"] == pytest.approx(1) and result()["metrics"]["precision"] == 0.5
    )
    with Path("work/validation-report/classes.csv").open() as file:
        assert [*csv.reader(file)][1:] == [["1", "dog", "1", "0.5", "1.0", "0.6667", "1.0", "1.0"]]
    cli("--evaluate --resize stretch --single_class", middle, data)  # 64×48 of the 64×64
    assert result()["metrics"]["mAP"] == pytest.approx(0.6)


def test_inference_writes_what_pycocotools_loads(cli, middle):
    cli(
        "--inference",
        middle,
        "--inference_dataset CocoDetection --inference_dataset_root",
        make_coco(),
    )
    folder = Path("work/inference/run.epoch-0-detections")
    found = (
        COCO(folder / "images.json").loadRes(str(folder / "detections.json")).dataset["annotations"]
    )
    assert [(e["image_id"], e["category_id"], e["bbox"]) for e in found] == [
        (n, 18, [32, 16, 64, 64]) for n in (7, 3)
    ]
    assert sorted(path.name for path in folder.iterdir()) == [
        "detections.json",
        "images.json",
        "pictures",
    ]


def test_inference_on_a_folder_draws_on_the_images_themselves(cli, middle):
    for name in ("a.png", "a.jpg", "inner/b.JPG"):
        write_frame(f"new/{name}")
    Image.new("RGB", (800, 400)).save("new/a.png")
    assert "0.25 or more: 3 dog" in cli("--inference", middle, "--inference_dataset_root new").out
    folder = Path("work/inference/run.epoch-0-detections")
    names = [
        image["file_name"] for image in json.loads((folder / "images.json").read_text())["images"]
    ]
    assert names == ["a.jpg", "a.png", "inner/b.JPG"] and (folder / "pictures/inner/b.JPG").exists()
    columns = (np.asarray(Image.open(folder / "pictures/a.png.jpg"))[200].max(1) > 99).nonzero()[0]
    assert (columns.min(), columns.max()) == (200, 600)


def test_training_finds_its_validation_split(cli):
    cli(small_darknet(), "--training_dataset_root", make_yolo(), "--total_epochs 1 -nw 0")
    assert result()["samples"] == 2
    assert runner.load_predictor(weights="work")(torch.zeros(1, 3, 64, 96)).shape == (1, 300, 6)


def test_check_passes_and_explains(cli, register):
    cli(
        "check --model YoloNano --model_width 0.1 --loss YoloLoss --image_size 64",
        "--dataset YoloDataset --dataset_root",
        make_yolo(),
    )

    class Narrow(Middle):
        def __init__(self):
            super().__init__(2)
            self.anchors = [[(1, 1), (2, 2)]]

    register("model", Narrow)
    assert "5 + classes for each anchor" in cli.attempt("check --model Narrow --task detect").out


@exports_onnx
def test_export_gives_the_boxes_before_nms(cli, middle):
    said = cli("export middle.onnx --weights middle.pth").out
    assert "×1×7, float" in said and "agrees" in said
    images = torch.zeros(1, 3, 64, 64)
    exported, own = (runner.load_predictor(weights=f"middle.{e}")(images) for e in ("onnx", "pth"))
    assert own[0, 0, 4] > 0 and torch.allclose(exported, own, atol=1e-3)


def test_workers_give_the_same_sizes_and_mosaics(cli):
    flags = f"{small_darknet()} {SHAPES} --total_epochs 2 --multi_scale --mosaic 1"
    cli(flags, "--save none")
    cli(flags, "-nw 2")
    assert same_weights(f"work/{LATEST}", f"none/{LATEST}")


def test_weighted_sampling_needs_a_labels_method(cli, monkeypatch):
    monkeypatch.delattr(ScatteredShapes, "labels")
    line = cli.refusal(small_darknet(), SHAPES, "--weighted_sampling")
    assert (
        "give ScatteredShapes a method labels(index)" in line and not Path("work/args.txt").exists()
    )


def test_a_missing_validation_split_can_be_held_out_instead(cli):
    (make_yolo(each=4) / "data.yaml").write_text("train: images/train\nval: images/absent")
    flags = f"{small_darknet()} --training_dataset_root set --total_epochs 1 -nw 0"
    refusal = cli.refusal(flags)
    assert "'images/absent' does not exist; --training_dataset_validation_fraction" in refusal
    cli(flags, "--training_dataset_validation_fraction 0.25")
    assert result()["samples"] == 1


@pytest.mark.parametrize(("splits", "samples"), [("", 1), ("val: images/val", 4)])
def test_the_training_root_as_validation_root_gives_no_training_images(cli, splits, samples):
    (make_yolo(each=4) / "data.yaml").write_text(f"train: images/train\n{splits}")
    roots = "--training_dataset_root set --validation_dataset_root set"
    cli(small_darknet(), roots, "--training_dataset_validation_fraction 0.25 --total_steps 1 -nw 0")
    assert result()["samples"] == samples


def test_a_real_export_without_its_validation_split_trains(cli, shared):
    flags = (
        "--training_dataset_validation_fraction 0.2 --total_epochs 1 -nw 0 --training_dataset_root"
    )
    screen = cli(small_darknet(), flags, shared / "cases/yolo-without-val")
    assert "a single image cannot be split" in screen.err
    assert [row["phase"] for row in logged()] == ["training"]


@pytest.mark.slow
def test_a_short_fine_tuning_keeps_most_of_the_map(cli, shared):
    cli(
        "--config detect/finetune --total_steps 12 -b 4 -nw 0 --save work --weights",
        shared / "data/darknet/yolo-fastest-1.1.weights",
        "--training_dataset_root",
        shared / "data/detection/coco128/data.yaml",
    )
    before, after = logged(phase="validation")
    assert after["step"] == 12 and after["mAP50"] > 0.9 * before["mAP50"] > 0.3


def test_one_metric_gives_all_six_scores(cli):
    flags = f"{small_darknet()} {SHAPES} --evaluate --score_threshold 0"
    cli(flags, "--save apart")
    cli(flags, "--metrics detection")
    apart = result("apart")["metrics"]
    assert apart["mAP50"] > 0 and result()["metrics"] == {"detection": apart["fitness"], **apart}


def test_without_data_it_trains_on_generated_shapes(cli):
    flags = "--task detect --model_width 0.25 --image_size 32 --total_steps 1 --skip_validation"
    assert "using runner_detect.ScatteredShapes" in cli(flags, "-b 2 -nw 0").out
