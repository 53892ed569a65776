from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from runner import UserError
from runner_classify.metrics import Confusion, Top1, Top5
from runner_classify.task import ClassifyTask
from runner_classify.transforms import Transforms
from runner_classify.viz import draw_confusion

NO_AUGMENTATION = Transforms(16, 1.0, "nearest", "centre", 0.08, flip=False, lighting=0.0)


def gradient_image(width, height):
    """Make an image whose red value is the column, and whose green value is the row."""
    rows, columns = np.indices((height, width))
    return Image.fromarray(np.stack([columns, rows, 0 * rows + 128], -1).astype(np.uint8))


def augmented(transforms, image):
    return transforms.add_lighting(transforms.apply(image, transforms.random_view(image)))


def augment(transforms, image, count=200):
    torch.manual_seed(0)
    return torch.stack([augmented(transforms, image) for _ in range(count)])


def test_the_centre_crop():
    crop = replace(NO_AUGMENTATION, crop_pct=0.5).for_evaluation(gradient_image(64, 32))
    assert crop[:2, 0, 0].tolist() == [24, 8] and crop[:2, -1, -1].tolist() == [39, 23]


@given(st.integers(1, 3000), st.integers(1, 40), st.sampled_from(["resized", "padded"]))
def test_any_image_shape_gives_a_square(width, height, crop):
    transforms = replace(NO_AUGMENTATION, crop=crop)
    assert augmented(transforms, Image.new("RGB", (width, height))).shape == (3, 16, 16)


def test_padded_crops_shift_by_up_to_an_eighth_and_half_are_mirrored():
    shifted = augment(replace(NO_AUGMENTATION, crop="padded"), gradient_image(16, 16))
    assert {*shifted[:, 0, 8, 8].tolist()} == {6, 7, 8, 9, 10}
    mirrored = (
        augment(replace(NO_AUGMENTATION, flip=True), gradient_image(16, 16))[:, 0, 0, 0] == 15
    )
    assert 0.4 < mirrored.float().mean() < 0.6


def test_resized_crops_cover_at_least_min_area():
    crops = augment(
        replace(NO_AUGMENTATION, size=100, crop="resized", min_area=0.25), gradient_image(200, 200)
    )
    wide, high = (
        (crops[:, axis].amax((1, 2)) - crops[:, axis].amin((1, 2)) + 2) / 200 for axis in (0, 1)
    )
    assert 0.24 < (wide * high).min() < 0.3 and (wide * high).max() > 0.85
    assert 0.73 < (wide / high).min() < 0.8 and 1.25 < (wide / high).max() < 1.37


def test_lighting_tints_the_whole_image_along_the_principal_component():
    crops = augment(
        replace(NO_AUGMENTATION, lighting=0.1), Image.new("RGB", (16, 16), (128, 128, 128))
    )
    assert (crops == crops[..., :1, :1]).all()
    assert crops[:, 1, 0, 0].std() == pytest.approx(255 * 0.1 * 0.2175 * 0.58, rel=0.15)


@pytest.mark.parametrize(("tta", "count"), [("flip", 2), ("shifts", 10)])
def test_tta_averages_probabilities(tta, count):
    class Corner(nn.Module):
        def forward(self, images):
            seen.append(images)
            return images[:, :2, 0, 0] * 50

    seen, task = [], ClassifyTask(16, crop_pct=1, mean=(0, 0, 0), std=(1, 1, 1), tta=tta)
    inputs = task.prepare(gradient_image(16, 16), "inference").inputs[None]
    found = task.forward(Corner().eval(), inputs).exp()
    assert len(torch.cat(seen).unique(dim=0)) == count
    assert torch.allclose(found, (torch.cat(seen)[:, :2, 0, 0] * 50).softmax(1).mean(0))
    task.forward(Corner(), inputs)
    assert len(seen) == count + 1


def test_arrays_and_tensors_are_accepted_as_images():
    task, pixels = ClassifyTask(16), np.asarray(gradient_image(20, 30))
    expected = task.prepare((gradient_image(20, 30), 1), "validation")
    for image in (pixels, torch.tensor(pixels).permute(2, 0, 1)):
        assert torch.equal(task.prepare((image, np.int32(1)), "validation").inputs, expected.inputs)
    for item, cause in (((pixels / 255, 1), "not this float64"), ((pixels, "cat"), "not 'cat'")):
        with pytest.raises(UserError, match=cause):
            task.prepare(item, "validation")


def test_metrics_merge_across_processes():
    logits = torch.arange(6.0).repeat(4, 1)
    logits[3] = torch.nan
    target = torch.tensor([5, 1, 0, 0])
    halves = [[kind() for kind in (Top1, Top5, Confusion)] for _ in range(2)]
    for metrics, rows in zip(halves, (slice(1), slice(1, 4)), strict=True):
        for metric in metrics:
            metric.update(logits[rows], target[rows])
    for metric, other in zip(*halves, strict=True):
        metric.merge(other)
    assert [metric.compute() for metric in halves[0]] == [25, 50, None]
    assert halves[0][2].counts.total() == 4 and halves[0][2].counts[1, 5] == 1


def test_the_confusion_matrix_has_true_classes_in_rows():
    image = draw_confusion({(0, 1): 3, (1, 1): 1, (1, 0): 1}, ["a", "b"])
    assert image[-190:-132:48, image.shape[0] - 190 :: 48, 0][:, :2].tolist() == [
        [255, 8],
        [131, 131],
    ]
    assert max(draw_confusion({(n, n): 1 for n in range(1000)}, None).shape) < 1400
