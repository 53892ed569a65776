import math
import random

import numpy as np
import pytest
import torch
from PIL import Image

from runner import Batch, UserError
from runner_detect.boxes import giou, iou, nms, to_corners
from runner_detect.heads import Head, decode_heads, select_detections
from runner_detect.loss import YoloLoss
from runner_detect.metrics import METRICS
from runner_detect.sampling import image_weights
from runner_detect.targets import pad_objects, parse_item, unpad_objects
from runner_detect.task import DetectTask
from runner_detect.transforms import to_original_pixels


def head(batch=1, anchors=((16, 16),), scale_xy=1.0):
    """Make a head of 2×2 cells of 16 pixels and two classes, with every logit 0."""
    logits = torch.zeros(batch, 2, 2, len(anchors), 7, requires_grad=True)
    stride, sizes = torch.tensor([16.0, 16]), torch.tensor(anchors).float()
    return Head(logits=logits, anchors=sizes, stride=stride, scale_xy=scale_xy)


def targets(*images):
    return torch.stack([pad_objects(torch.tensor(rows).float().view(-1, 6)) for rows in images])


def test_iou_and_giou_match_worked_values():
    box, others = torch.tensor([0.0, 0, 2, 2]), torch.tensor([[1.0, 1, 3, 3], [4, 0, 6, 2]])
    assert iou(box, others).tolist() == pytest.approx([1 / 7, 0])
    assert giou(box, others).tolist() == pytest.approx([1 / 7 - 2 / 9, -1 / 3])


@pytest.mark.parametrize("count", [0, 1, 40, 1300])
def test_nms_matches_the_greedy_algorithm(count):
    torch.manual_seed(count)
    boxes = to_corners(torch.rand(count, 2) * 60, torch.rand(count, 2) * 20 + 10)
    classes, kept = torch.randint(3, (count,)), []
    suppresses = ((iou(boxes[:, None], boxes) > 0.4) & (classes[:, None] == classes)).numpy()
    for index in range(count):
        if not suppresses[kept, index].any():
            kept.append(index)
    assert nms(boxes, classes, 0.4, 10_000).tolist() == kept
    assert nms(boxes, classes, 0.4, 5).tolist() == kept[:5]


def test_a_centre_may_leave_its_cell_by_scale_xy():
    stretched = head(scale_xy=1.5)
    stretched["logits"].data[0, 0, 1, 0, :4] = torch.tensor([50, -50, math.log(2), 0])
    assert decode_heads([stretched])[0, 1, :4].tolist() == pytest.approx([20, -12, 52, 4])


def test_detections_are_scored_sorted_and_padded():
    found = torch.tensor([[[0, 0, 9, 9, 0.5, 0.8, 0.4], [0, 0, 9, 8, 1, 0.1, 0.9], [math.nan] * 7]])
    expected = [[0, 0, 9, 8, 0.9, 1], [0, 0, 9, 9, 0.4, 0], [0] * 6]
    torch.testing.assert_close(select_detections(found, 0.05, 0.6, 3), torch.tensor([expected]))


def test_the_loss_matches_worked_values():
    loss = YoloLoss(giou_gain=2, objectness_gain=3, class_gain=5)
    terms = loss([head()], targets([16, 0, 32, 8, 1, 0]))  # the upper half of a cell's box
    expected = {"GIoU": 2 * 0.5, "objectness": 3 * math.log(2), "class": 5 * 2 * math.log(2)}
    assert {k: v.item() for k, v in terms.items()} == pytest.approx(
        {"YOLO": sum(expected.values()), **expected}
    )
    focal = YoloLoss(class_gain=5, focal_gamma=2)([head()], targets([16, 0, 32, 8, 1, 0]))
    assert focal["class"].item() == pytest.approx(expected["class"] / 4)


def objectness_target(loss, one, target):
    """Recover the objectness target from the gradient, which is (0.5 − target) ÷ anchors."""
    loss([one], target)["objectness"].backward()
    gradient = one["logits"].grad[0, ..., 4]
    return 0.5 - gradient * gradient.numel()


@pytest.mark.parametrize(("fraction", "expected"), [(0, 1), (0.25, 0.75), (0.5, 0.5), (0.9, 0.5)])
def test_the_objectness_target_moves_to_the_giou(fraction, expected):
    loss = YoloLoss(objectness_gain=1)
    loss.training_progressed(fraction)
    found = objectness_target(loss, head(), targets([16, 0, 32, 8, 1, 0]))
    assert found.flatten().tolist() == pytest.approx([0, expected, 0, 0])


@pytest.mark.parametrize(("threshold", "matched"), [(0.2, [1, 1, 0]), (0.9, [1, 0, 0])])
def test_anchors_match_by_shape_and_the_best_one_always_matches(threshold, matched):
    loss = YoloLoss(objectness_gain=1, anchor_iou=threshold)
    three = head(1, [(8, 10), (16, 16), (2, 2)])
    found = objectness_target(loss, three, targets([0, 16, 8, 24, 0, 0]))
    assert found[1, 0].tolist() == pytest.approx(matched) and found.sum().item() == pytest.approx(
        sum(matched)
    )


def test_a_crowd_is_neither_object_nor_background():
    found = objectness_target(YoloLoss(objectness_gain=1), head(), targets([0, 0, 32, 16, 0, 1]))
    assert found.flatten().tolist() == pytest.approx([0.5, 0.5, 0, 0])  # 0.5 is no gradient


def test_the_loss_is_a_mean_over_images():
    images = [[16, 0, 32, 8, 1, 0]], [], [[0, 0, 9, 9, 0, 0], [20, 20, 31, 30, 1, 0]]
    each = [YoloLoss()([head()], targets(rows))["YOLO"].item() for rows in images]
    assert YoloLoss()([head(3)], targets(*images))["YOLO"].item() == pytest.approx(np.mean(each))


def test_the_metrics_match_worked_values():
    """Class 0 has a hit, a miss and a hit; class 1 a hit at IoU 0.72, and one in a crowd."""
    truth = (
        [[0, 0, 10, 10, 0, 0], [20, 0, 30, 10, 0, 0]],
        [[0, 0, 10, 10, 1, 0], [50, 50, 99, 99, 1, 1]],
    )
    found = [
        [[0, 0, 10, 10, 0.9, 0], [40, 0, 50, 10, 0.8, 0], [20, 0, 30, 10, 0.1, 0]],
        [[60, 60, 70, 70, 0.95, 1], [0, 0, 10, 7.2, 0.9, 1], [0] * 6],
    ]
    scores = {}
    for name, build in METRICS.items():
        first, second = build(fitness_weights=(1, 0, 0, 3, 0)), build()
        for index, metric in enumerate((first, second)):
            extras = {"placement": torch.tensor([[0, 0, 100, 100, 100, 100]])}
            metric.update(
                torch.tensor([found[index]]), Batch(None, targets(truth[index]), extras, [index])
            )
        first.merge(second)
        scores[name] = first.compute()
    average = (51 + 50 * 2 / 3) / 101
    expected = {"mAP50": (average + 1) / 2, "mAP": (average + 0.5) / 2, "precision": 0.75}
    expected |= {"recall": 0.75, "F1": 0.75, "fitness": (0.75 + 3 * expected["mAP"]) / 4}
    assert scores == pytest.approx(expected)


def test_no_detections_score_zero_and_no_objects_give_no_score():
    for rows, score in (([[0, 0, 9, 9, 0, 0]], 0), ([], None)):
        metric, extras = METRICS["fitness"](), {"placement": torch.tensor([[0, 0, 9, 9, 9, 9]])}
        metric.update(torch.zeros(1, 3, 6), Batch(None, targets(rows), extras, [0]))
        assert metric.compute() == score


def white_box(size=(120, 60), box=(10, 20, 70, 50)):
    image = Image.new("RGB", size)
    image.paste("white", box)
    return image, [[*box, 0]]


@pytest.mark.parametrize(
    ("resize", "box"), [("letterbox", [8, 40, 56, 64]), ("stretch", [8, 32, 56, 80])]
)
def test_the_evaluation_transform_can_be_undone(resize, box):
    sample = DetectTask(64, 96, resize).prepare(white_box(), "validation")
    objects = unpad_objects(sample.target)
    assert sample.inputs.shape == (3, 96, 96) and objects[0, :4].tolist() == pytest.approx(box)
    assert to_original_pixels(objects, sample.extras["placement"])[0, :4].tolist() == pytest.approx(
        [10, 20, 70, 50]
    )
    assert sample.inputs[0, 0, 0] == (114 if resize == "letterbox" else 0)


@pytest.mark.parametrize("mosaic", [0, 1])
def test_boxes_follow_the_pixels_through_augmentation(mosaic):
    task = DetectTask(96, hsv=(0.1, 0.5, 0.1), mosaic=mosaic, translate=0.3)
    counts, lefts = set(), set()
    for seed in range(40):
        random.seed(seed)
        sample = task.read_sample([white_box()], 0, "training", seed)
        objects = unpad_objects(sample.target)
        counts.add(len(objects))
        for left, top, right, bottom in objects[:, :4].round().int().tolist():
            assert (sample.inputs[:, top + 1 : bottom - 1, left + 1 : right - 1] > 200).all()
            lefts.add(left)
            if not mosaic:
                assert (sample.inputs[0] > 170).sum() <= (right - left + 1) * (bottom - top + 1)
    assert max(counts) == (4 if mosaic else 1) and len(lefts) > 10


def test_multi_scale_picks_one_size_for_each_step():
    task = DetectTask(192, multi_scale=True, mosaic=0)
    sizes = [
        {task.read_sample([white_box()], 0, "training", seed).inputs.shape[1] for _ in range(2)}
        for seed in range(30)
    ]
    assert {size for (size,) in sizes} == {128, 160, 192, 224, 256, 288}


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ([[1, 2, 3, 4]], "N×5"),
        ([[9, 9, 4, 4, 0]], "not a size"),
        ([[1, 2, 3, 4, 2]], "not 2"),
        ("ab", "N×5"),
        ([[0.1, 0.1, 0.5, 0.5, 0]], "not fractions"),
    ],
)
def test_invalid_objects_are_refused(objects, cause):
    with pytest.raises(UserError, match=cause):
        parse_item((Image.new("RGB", (9, 9)), objects), 2)


def test_rare_and_low_ap_classes_are_sampled_more():
    class Listed(list):
        labels = list.__getitem__

    data = [Listed([[0], [0]]), Listed([[0, 0], [1], []])]
    assert image_weights(data, {}).tolist() == pytest.approx([0.25, 0.25, 0.5, 1, 0.04])
    assert image_weights(data, {0: 0.0, 1: 0.5})[:4].tolist() == pytest.approx(
        [0.25, 0.25, 0.5, 0.25]
    )
    assert image_weights(data, {0: 1.0, 1: 1.0}).tolist() == [1] * 5


def crowd_scores(kept=300, **options):
    """Score a perfect detector that may return `kept` boxes, on 256 objects of one class."""
    boxes = [[x, y, x + 5, y + 5] for x in range(0, 96, 6) for y in range(0, 96, 6)]
    found = torch.tensor([[*box, 0.9, 0] for box in boxes] + [[0] * 6] * 44)[None, :kept]
    extras = {"placement": torch.tensor([[0, 0, 100, 100, 100, 100]])}
    batch = Batch(None, targets([[*box, 0, 0] for box in boxes]), extras, [0])
    metrics = {name: build(**options) for name, build in METRICS.items()}
    for metric in metrics.values():
        metric.update(found, batch)
    return {name: metric.compute() for name, metric in metrics.items()}


def test_only_map_has_the_coco_cap_and_warns_about_it(capsys):
    capped = {"mAP50": 40 / 101, "mAP": 40 / 101}
    assert crowd_scores() == pytest.approx(dict.fromkeys(METRICS, 1) | capped)
    assert "--ap_detections counts more" in capsys.readouterr().err


def test_the_cap_can_be_raised(capsys):
    assert crowd_scores(ap_detections=300) == pytest.approx(dict.fromkeys(METRICS, 1))
    assert not capsys.readouterr().err


def test_more_objects_than_kept_detections_get_a_warning(capsys):
    assert crowd_scores(kept=64)["recall"] == 0.25
    assert "raise --max_detections" in capsys.readouterr().err
