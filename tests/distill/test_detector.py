"""`--strategy Distill` on detection."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import runner
from detection_support import Middle, make_yolo, small_darknet
from runner_detect.distillation import YoloDistillLoss
from runner_detect.heads import Head, decode_heads
from runner_detect.task import DetectTask
from support import logged


def head(logits, anchors, stride):
    return Head(
        logits=logits, anchors=torch.tensor(anchors), stride=torch.full((2,), stride), scale_xy=1
    )


def test_a_student_with_other_anchors_reaches_the_surest_candidate():
    candidates = torch.tensor(
        [[[18, 2, 30, 10, 0.8, 0.7, 0.2], [17, 1, 31, 15, 0.3, 0, 1], [0, 16, 9, 30, 0, 1, 1]]]
    )
    logits = torch.zeros(1, 2, 2, 1, 7, requires_grad=True)
    heads, optimizer = [head(logits, [[20.0, 20.0]], 16.0)], torch.optim.Adam([logits], 0.2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for _ in range(200):
        optimizer.zero_grad()
        YoloDistillLoss()(heads, candidates)["YOLO"].backward()
        optimizer.step(), schedule.step()
    decoded = decode_heads(heads)[0].detach()
    assert decoded[1].tolist() == pytest.approx(candidates[0, 0].tolist(), abs=0.05)
    assert decoded[[0, 2, 3], 4].max() < 0.01
    assert not logits[0, 1, 0, 0, [0, 1, 2, 3, 5, 6]].any()  # The background has no box or class.


def test_the_loss_of_a_batch_is_the_mean_over_its_images():
    torch.manual_seed(0)
    logits = torch.randn(3, 2, 2, 1, 7)
    target = decode_heads([head(torch.randn(3, 4, 4, 1, 7), [[9.0, 9.0]], 8.0)])

    def loss(rows):
        return YoloDistillLoss()([head(logits[rows], [[12.0, 12.0]], 16.0)], target[rows])["YOLO"]

    assert loss([0, 1, 2]) == pytest.approx(sum(loss([row]) for row in range(3)) / 3)


def test_the_teacher_sees_the_same_mosaic_at_its_size_without_colour_jitter():
    rows, columns = np.indices((100, 120))
    dataset = [
        Image.fromarray(np.stack([columns, rows, 0 * rows + 50 * n], -1).astype("u1"))
        for n in range(4)
    ]
    plain, jittered = (DetectTask(image_size=96, hsv=hsv) for hsv in ((1e-9,) * 3, (0.5,) * 3))
    for task in (plain, jittered):
        task.adapt_to_teacher(DetectTask(image_size=192), [], clean_view=False)
    for seed in range(10):
        samples = []
        for task in (plain, jittered):
            random.seed(seed)
            samples.append(task.read_sample(dataset, 0, "training", 0))
        teacher = samples[1].extras["teacher_inputs"]
        assert (F.avg_pool2d(teacher, 2) - samples[0].inputs).abs().mean() < 3
        assert not torch.equal(samples[0].inputs, samples[1].inputs)


def test_a_detector_learns_boxes_at_its_own_size_from_images_without_labels(cli, register):
    register("model", Middle)
    data = f"--training_dataset_root {make_yolo()} -b 2 -nw 0"
    cli("--model Middle --image_size 128 --optimizer_lr 0 --total_steps 1 --save big", data)
    unlabelled = "--training_dataset_unlabelled --strategy Distill --teacher_weights big"
    student = "--model Middle --image_size 64 --optimizer_lr 0.05 --scheduler WarmupCosine"
    cli(
        student,
        data,
        unlabelled,
        "--total_steps 40 --total_epochs 40 --no_checkpoints --log_frequency 1",
    )
    # The teacher's box of 32 pixels is 16 for the student, which starts with 32.
    boxes = [row["distill_GIoU"] for row in logged(phase="training")]
    assert boxes[0] == pytest.approx(4 * 0.75, abs=1e-3) and boxes[-1] < 0.2


def test_a_darknet_student_mixes_the_teacher_with_its_labels(cli):
    flags = f"{small_darknet()} --training_dataset_root {make_yolo()} -b 2 -nw 0 --total_steps 1"
    cli(flags, "--save big")
    cli(flags, "--image_size 32 --multi_scale --strategy Distill --teacher_weights big")
    (row,) = logged(phase="training")
    assert row["total"] == pytest.approx(row["distill"] + row["YOLO"])
    assert runner.load_predictor(weights="work").facts["num_classes"] == 2


def test_a_mosaic_has_only_images_with_labels_or_only_images_without():
    white, black = (Image.new("RGB", (64, 64), colour) for colour in ("white", "black"))
    dataset, task = [(white, [[8, 8, 56, 56, 0]]), black], DetectTask(64, mosaic=1, hsv=(0, 0, 0))
    random.seed(0)
    for _ in range(10):
        labelled, bare = (task.read_sample(dataset, index, "training", 0) for index in (0, 1))
        assert labelled.target is not None and labelled.inputs.min() > 0
        assert bare.target is None and bare.inputs.max() < 255


def test_unlabelled_training_keeps_the_labels_of_the_validation_split(cli):
    flags = f"{small_darknet()} --training_dataset_root {make_yolo()} -b 2 -nw 0 --total_steps 1"
    cli(flags, "--save big")
    flags += " --training_dataset_unlabelled --strategy Distill --teacher_weights big"
    assert "needs labels" in cli.refusal(flags, "--weighted_sampling")
    cli(flags)
    assert "mAP50" in logged()[-1] and "YOLO" not in logged()[0]
