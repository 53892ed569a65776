import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import runner
from runner_classify.datasets import Shapes
from support import (
    exports_onnx,
    logged,
    make_classes,
    on_two_ranks,
    result,
    same_weights,
    weights,
    write_frame,
    write_plugin,
)

TINY = "--model CifarResNet --model_depth 8 --model_width 4 -nw 0"
ONCE = f"{TINY} --image_size 8 --total_epochs 1"
LATEST = "CifarResNet_checkpoint.pth.tar"


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_classifier_learns_and_logs_its_confusion_matrix(cli):
    data = "--training_dataset Shapes --training_dataset_kinds 2 --training_dataset_length 128"
    cli(
        TINY,
        data,
        "--model_width 8 --total_epochs 8 --optimizer_lr 0.01 -b 16 --scheduler Cyclical",
    )
    assert result()["metrics"]["top1"] > 90
    images = EventAccumulator("work/validation").Reload().Tags()["images"]
    assert {"confusion", "validation_sample_0/prediction"} <= {*images}
    cli("--evaluate --resume work -nw 0 --tta flip")
    _, disc, cross = table("work/evaluation/validation-report/classes.csv")
    assert (disc[:3], cross[:3]) == (["0", "disc", "60"], ["1", "cross", "60"])
    mean = (float(disc[3]) + float(cross[3])) / 2
    assert mean == pytest.approx(result("work/evaluation")["metrics"]["top1"], abs=0.01)


def test_class_names_are_stored_and_escaped_in_the_csv(cli):
    make_classes("data/train", ["=1+1", 'né, "x"', "z"])
    make_classes("data/val", "z")
    cli(ONCE, "--training_dataset_root data")
    assert result()["samples"] == 2
    write_frame("new/@a.png")
    write_frame("new/deep/b.jpg", seed=1)
    cli("--inference --resume work --inference_dataset_root new -nw 0 --inference_batch_size 1")
    (folder,) = Path("work/inference").glob("*-classes")
    assert [path.name for path in folder.iterdir()] == ["predictions.csv"]
    header, first, second = table(folder / "predictions.csv")
    assert header[:3] == ["file", "class1", "probability1"]
    assert (first[0], second[0]) == ("'@a.png", "deep/b.jpg")
    assert sorted(first[1::2]) == ["'=1+1", 'né, "x"', "z"]
    chances = [float(cell) for cell in first[2::2]]
    assert chances == sorted(chances, reverse=True) and sum(chances) == pytest.approx(1, abs=1e-5)
    assert "num_classes: 3" in cli("inspect work").out
    assert "comes from the data" in cli.refusal(ONCE, "--model_num_classes 5")


@pytest.mark.parametrize(("names", "keeps_head"), [("ab", True), ("cd", False), ("abc", False)])
def test_the_head_is_reinitialised_for_other_classes(cli, names, keeps_head):
    cli(ONCE, "--optimizer_lr 0.1 --save first --training_dataset_root", make_classes("one", "ab"))
    more = f"-nw 0 --total_epochs 1 --training_dataset_root {make_classes('two', names)}"
    cli("--weights first --optimizer_lr 0", more)
    before, after = weights(f"first/{LATEST}"), weights(f"work/{LATEST}")
    assert torch.equal(before["conv1.weight"], after["conv1.weight"])
    assert torch.equal(before["fc.weight"], after["fc.weight"]) == keeps_head
    assert runner.load_model("work").fc.out_features == len(names)


def test_a_damaged_image_is_named_and_no_finished_step_is_lost(cli):
    broken = make_classes("images", "ab", 10) / "b/2.png"
    broken.write_bytes(broken.read_bytes()[:200])
    data = "--training_dataset_root images"
    assert (
        "1 of 20 cannot be read. images/b/2.png" in cli.attempt("check --task classify", data).out
    )
    refusal, steps = cli.refusal(ONCE, data, "-b 2"), len(logged())
    assert (
        "images/b/2.png: the image is damaged" in refusal and f"Saved at step {steps};" in refusal
    )
    cli.refusal(
        "--inference --resume work --inference_dataset_root images --inference_batch_size 4"
    )
    assert [path.name for path in Path("work").glob("inference/*/*.csv")] == [
        "predictions-partial.csv"
    ]
    broken.unlink()
    assert f"Going on from step {steps}" in cli("--resume work").out


def test_validating_on_training_images_is_reported(cli):
    make_classes("images", "ab", 5)
    data = "--training_dataset_root images --validation_dataset_root images"
    assert "flatters" in cli(ONCE, data).out
    assert "flatters" not in cli(ONCE, data, "--training_dataset_validation_fraction 0.2").out
    assert result()["samples"] == 2
    assert "flatters" in cli("--evaluate --weights work -nw 0 --validation_dataset_root images").err


def test_a_custom_model_and_dataset(cli):
    write_plugin("""
        import numpy as np
        from torch import nn

        class Flat(nn.Module):
            task = "classify"
            task_defaults = {"image_size": 8}

            def __init__(self, classes, image_size, extra: int = 0):
                super().__init__()
                self.layer = nn.Linear(3 * image_size**2, len(classes) + extra)

            def forward(self, images):
                return self.layer(images.flatten(1))

        class Shapes:
            classes = ["dark", "bright"]
            def __len__(self): return 8
            def __getitem__(self, index): return np.full((9, 9), 200 * (index % 2), "u1"), index % 2
    """)
    flags = (
        "--model Flat --training_dataset Shapes --validation_dataset Shapes -nw 0 --total_epochs 9"
    )
    cli(flags)
    assert result()["metrics"]["top1"] == 100
    assert "not logits of (8, 2)" in cli.refusal(flags, "--model_extra 1 --save wide")
    other = f"--training_dataset_root {make_classes('two', 'ab')} -nw 0 --total_epochs 1 --save new"
    assert "start anew: layer.weight, layer.bias" in cli("--weights work", other).out


@pytest.mark.parametrize("step", [3, 6, 7])
def test_progressive_resizing_resumes_exactly_in_half_precision(cli, signal_at, step):
    make_classes("small", "abc", 4)
    make_classes("large", "ac", 6)
    Path("grow.yaml").write_text("""
        scheduler: {class: Cyclical, cycle_epochs: 1.5}
        optimizer: {class: SGD, lr: 0.1, momentum: 0.9}
        training_dataset_validation_fraction: 0.01
        stages:
          - {epochs: 2, image_size: 8, batch_size: 3, training_dataset_root: small}
          - {epochs: 2, image_size: 16, batch_size: 5, training_dataset_root: large}
    """)
    flags = f"--config grow.yaml {TINY} --fp16 --lighting 0.1 --crop resized --save"
    cli(flags, "whole")
    assert cli.attempt(flags, "work", signal_at(step)).status == 143
    cli("--resume work --callback none")
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")
    rates = [[row["lr"] for row in logged(folder, "training")] for folder in ("whole", "work")]
    # Three steps an epoch and then two: the third cycle starts with the fourth epoch.
    assert rates[0] == rates[1] and len(rates[0]) == 10 and rates[0][8] == pytest.approx(0.01)


def test_extending_the_last_stage_keeps_the_position_in_the_cycle(cli):
    def train(last, flags):
        stages = [{"epochs": 2, "batch_size": 2}, {"epochs": last, "batch_size": 4}]
        Path("a.json").write_text(json.dumps({"stages": stages}))
        data = "--training_dataset Shapes --training_dataset_length 8 --skip_validation"
        cycles = "--scheduler Cyclical --scheduler_cycle_epochs 4"
        cli("--config a.json --image_size 8", TINY, data, cycles, flags)

    train(3, "--save whole")
    train(1, "--save work")
    train(3, "--resume work")
    rates = [[row["lr"] for row in logged(folder)] for folder in ("whole", "work")]
    assert len(rates[0]) == 14 and rates[1] == pytest.approx(rates[0])


def test_without_data_the_stored_size_is_the_one_that_was_used(cli):
    failure = cli.attempt("--model resnet18 -nw 0 --optimizer_lr -1 --verbose")
    assert "input (3, 224, 224)" in failure.out and "image_size: 224" in failure.out
    assert "BatchNorm cannot train on a single" in cli.refusal(
        "--model resnet18 --image_size 8 -b 1"
    )


@pytest.mark.slow
def test_two_processes_train_score_and_infer(cli):
    make_classes("images", "abc", 3)
    data = "--validation_dataset_root images --inference_dataset_root images --render_validation"
    on_two_ranks(f"{ONCE} -b 2 --training_dataset_root images {data}")
    together = table("work/inference/run.epoch-1-classes/predictions.csv")
    cli("--evaluate --weights work --save alone -nw 0", data)
    alone = table(next(Path("alone/inference").glob("*/predictions.csv")))
    assert [row[:2] for row in together] == [row[:2] for row in alone] and len(alone) == 10
    assert result()["metrics"] == pytest.approx(result("alone")["metrics"])


@exports_onnx
@pytest.mark.draws
def test_plots_profile_and_export(cli):
    flags = f"{ONCE} --training_dataset Shapes --training_dataset_length 4 --validation_n_batches 1"
    cli(flags)
    cli(flags, "--profile")
    assert Path("work/curves.png").exists() and Path("work/profile/trace.json").exists()
    cli("export a.safetensors --weights work")
    cli("export a.onnx --weights a.safetensors")
    session, images = (
        onnxruntime.InferenceSession("a.onnx"),
        torch.randint(256, (3, 3, 8, 8)).float(),
    )
    (logits,) = session.run(None, {"input": images.numpy()})
    assert np.allclose(logits, runner.load_predictor(weights="work")(images.byte()), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == Shapes().classes
    image = Shapes()[0][0]
    exported, own = (runner.load_predictor(weights=file)(image) for file in ("a.onnx", "work"))
    assert exported == pytest.approx(own, abs=1e-4)
    for file in ("a.onnx", "a.safetensors"):
        cli(f"--evaluate --weights {file} --save {file}-scores --validation_dataset Shapes -nw 0")
    assert result("a.onnx-scores")["metrics"] == pytest.approx(
        result("a.safetensors-scores")["metrics"], abs=1e-5
    )


@pytest.mark.parametrize("recipe", ["cifar10", "finetune", "imagenet"])
def test_each_stage_of_a_recipe_takes_a_step(cli, recipe):
    make_classes("data/train", "ab", 1)
    make_classes("data/val", "a", 1)
    small = "--model CifarResNet --model_depth 8 --model_width 2 --pretrained false --image_size 8"
    length = "--total_steps 1" if recipe == "cifar10" else "--stage_steps 1"
    data = "--training_dataset ImageFolder --training_dataset_root data -nw 0 --save work"
    cli(f"--config classify/{recipe}", small, length, data)
    assert result()["step"] == {"cifar10": 1, "finetune": 2, "imagenet": 3}[recipe]


def test_the_gallery_has_the_most_confident_mistakes_first(cli, register):
    class Redness(torch.nn.Module):
        task = "classify"

        def forward(self, images):
            return torch.stack([0 * images[:, 0, 0, 0], images[:, 0, 0, 0]], 1)

    register("model", Redness)
    for name, red in (("a/1", 200), ("a/2", 10), ("a/3", 250), ("b/1", 100), ("b/2", 240)):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (red, 77, 0)).save(f"images/{name}.png")
    out = cli("--evaluate --model Redness --image_size 8 --validation_dataset_root images -b 2").out
    probability = 1 / (1 + np.exp((250 / 255 - 0.485) / 0.229))
    assert f"The worst by true_probability: a/3.png ({probability:.4f}), a/1.png" in out
    line = np.asarray(Image.open("work/validation-report/mistakes.png"))[-60]
    assert list(dict.fromkeys(line[line[:, 1] == 77, 0].tolist())) == [250, 200, 100]
