"""Why a detector fails: its mistakes, their images, and its scores on resampled images."""

from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from PIL import Image

from detection_support import Middle, make_yolo
from runner_detect.coco_eval import ImageResult, score_classes
from runner_detect.mistakes import BACKGROUND, find_mistakes
from runner_detect.resampling import load_resampler, save_matches
from runner_detect.viz import Box, ClassColours, draw_boxes


def random_image(generator):
    """Make objects of three classes, some of them crowds, and noisy detections of them."""
    corners = generator.uniform(0, 60, (generator.integers(5), 2))
    boxes = np.c_[corners, corners + generator.uniform(10, 40, corners.shape)]
    objects = np.c_[
        boxes, generator.integers(3, size=len(boxes)), generator.random(len(boxes)) < 0.15
    ]
    found = objects.repeat(3, 0)
    found[:, :4] += generator.normal(0, 2, (len(found), 4))
    labels = np.where(generator.random(len(found)) < 0.7, found[:, 4], 0)
    return ImageResult(np.c_[found[:, :4], generator.random(len(found)), labels], objects)


@pytest.mark.parametrize(("seed", "cap"), [(0, 100), (1, 2), (2, 100)])
def test_resampled_scores_equal_pycocotools_on_the_repeated_images(seed, cap):
    generator = np.random.default_rng(seed)
    images = [random_image(generator) for _ in range(12)]
    whole = score_classes(dict(enumerate(images)), 0.4, cap)
    save_matches(Path(), [each.matches for each in whole.values()], 0.4, [1, 0, 3, 0, 0])
    for draw in (np.arange(12), generator.integers(12, size=12), np.arange(12) % 2):
        classes = score_classes(dict(enumerate(images[n] for n in draw)), 0.4, cap).values()
        expected = {
            "fitness": fmean((c.precision + 3 * c.uncapped_AP50) / 4 for c in classes),
            "mAP50": fmean(c.AP50 for c in classes),
            "mAP": fmean(c.AP for c in classes),
            **{k: fmean(getattr(c, k) for c in classes) for k in ("precision", "recall", "F1")},
        }
        scores = load_resampler(Path())(np.bincount(draw, minlength=12)[None].astype(float))
        assert {label: score[0] for label, score in scores.items()} == pytest.approx(expected)


def test_the_marked_mistakes_are_those_that_precision_and_recall_count():
    generator = np.random.default_rng(3)
    images = [random_image(generator) for _ in range(40)]
    found = [find_mistakes(image, 0.4) for image in images]
    hits, alarms = (
        Counter(np.vstack([getattr(f, k) for f in found])[:, 5]) for k in ("hits", "false_alarms")
    )
    misses = Counter(np.vstack([each.misses for each in found])[:, 4])
    for label, scores in score_classes(dict(enumerate(images)), 0.4).items():
        assert scores.precision == hits[label] / (hits[label] + alarms[label])
        assert scores.recall == hits[label] / (hits[label] + misses[label])


def test_a_wrong_class_on_an_object_is_one_confusion():
    objects = np.array([[0, 0, 9, 9, 1, 0], [20, 0, 29, 9, 2, 0], [40, 0, 49, 9, 3, 0]], float)
    found = np.array([[0, 0, 9, 9, 0.9, 1], [20, 0, 29, 9, 0.8, 5], [0, 0, 9, 8, 0.7, 1]])
    pairs = find_mistakes(ImageResult(found, objects), 0.25).class_pairs()
    assert sorted(pairs) == [(BACKGROUND, 1), (1, 1), (2, 5), (3, BACKGROUND)]


def test_an_evaluation_draws_curves_confusions_and_mistakes_and_can_be_compared(cli, register):
    register("model", Middle)
    root = make_yolo(line="1 0.5 0.5 0.4 0.9\n0 0.1 0.2 0.1 0.2")
    flags = f"--evaluate --model Middle --validation_dataset_root {root} -nw 0"
    assert "The worst by mistakes: 0.png (1)" in cli(flags, "--image_size 64 --save a").out
    cli(flags, "--image_size 256 --save b")
    for name in ("pr-curves", "confusion"):
        assert Image.open(f"a/validation-report/{name}.png").width > 300
    red, yellow, blue = (255, 45, 45), (255, 214, 0), (0, 208, 255)
    for run, expected in (("a", {yellow, blue}), ("b", {yellow, red})):
        page = np.asarray(Image.open(f"{run}/validation-report/worst.png"), int)[:-90]  # no legend
        # The images are noise, so only a drawn line has one colour over a stretch.
        near = {c: (abs(page - c) < 12).all(2) for c in (red, yellow, blue)}
        assert {c for c, n in near.items() if (n[:-8] & n[8:]).sum() > 60} == expected
    out = " ".join(cli("compare a b").out.split())
    assert "mAP50 0.5000 0 -0.5 -0.5 to -0.5 a is better" in out and "side by side" in out


def test_classes_get_distinct_colours_that_they_keep():
    colours = ClassColours()
    first = [colours(label) for label in range(0, 400, 20)]
    assert len(set(first)) == 20 and colours(20) == first[1] and colours(1) in first


def test_labels_do_not_cover_each_other():
    boxes = [Box((50, 100, 200, 200), "name", colour) for colour in ("#ff0000", "#00ff00")]
    image = draw_boxes(Image.new("RGB", (400, 400)), boxes)
    areas = [(image[:, 53:120] == colour).all(2).sum() for colour in ((255, 0, 0), (0, 255, 0))]
    assert min(areas) > 150
