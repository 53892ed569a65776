"""`--strategy Distill` on the generic task and on classification."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import runner
from runner_classify.task import ClassifyTask
from runner_distill.losses import SoftTargetLoss
from support import logged, make_classes, on_two_ranks, result, same_weights, weights

LATEST = "Net_checkpoint.pth.tar"


class Line(nn.Module):
    """y = slope · x. It counts the samples that it sees in eval mode."""

    seen = 0

    def __init__(self, slope: float = 0.0):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(slope))

    def forward(self, x):
        Line.seen += 0 if self.slope.requires_grad else len(x)
        return self.slope * x


class Points:
    """Four inputs of ±1, whose labels have the slope 1."""

    def __init__(self, form: str = "pair", noise: float = 0.0):
        self.form, self.noise = form, noise

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x = torch.tensor([1.0 if index & 1 else -1.0, 1.0 if index & 2 else -1.0])
        x = x + self.noise * torch.randn(2)
        forms = {"pair": (x, x), "bare": x, "dict": {"point": x}, "both": {"point": x, "label": x}}
        return forms[self.form]


@pytest.fixture
def line(register):
    """Return the flags of one SGD step towards a teacher of slope 3."""
    register("model", Line), register("dataset", Points)
    torch.save({"slope": torch.tensor(3.0)}, "three.pth")
    Line.seen = 0
    return (
        "--task generic --model Line --training_dataset Points -b 4 -nw 0 --total_steps 1 "
        "--optimizer SGD --optimizer_lr 0.1 --strategy Distill --teacher Line "
        "--teacher_weights three.pth"
    )


def slope(folder="work"):
    return weights(f"{folder}/Line_checkpoint.pth.tar")["slope"].item()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--training_dataset_form bare", 0.6),
        ("--training_dataset_form dict --loss MSELoss", 0.6),
        ("--training_dataset_form both", 0.6),
        ("--loss MSELoss", 0.8),
        ("--loss MSELoss --strategy_task_weight 0", 0.6),
        ("--loss MSELoss --strategy_task_weight 2 --strategy_distill_weight 0.5", 0.7),
    ],
)
def test_one_step_follows_the_teacher_and_any_labels(cli, line, flags, expected):
    cli(line, "--distill_loss MSELoss", flags)
    assert slope() == pytest.approx(expected) and logged()[0]["distill"] == 9


def test_without_labels_the_distance_to_the_teacher_picks_the_best_checkpoint(cli, line):
    data = "--training_dataset_form bare --validation_dataset Points --validation_dataset_form bare"
    out = cli(line, data, "--distill_loss L1Loss --total_steps 3 --validation_frequency 1").out
    assert [row["distill"] for row in logged(phase="validation")] == pytest.approx([2.9, 2.8, 2.7])
    assert result()["best"]["step"] == 3 and "no labels" in out and "--evaluate" not in out
    assert "has finished" in cli("--resume work").out


def test_samples_with_and_without_labels_make_one_batch_each(cli, line):
    mixed = "--loss MSELoss --training_dataset2 Points --training_dataset2_form bare -b 8"
    calls = []
    hook = nn.modules.module.register_module_forward_pre_hook(
        lambda module, x: calls.append(len(x[0])) if type(module) is Line else None
    )
    with hook:
        assert (
            "only some training samples have labels"
            in cli(line, mixed, "--distill_loss MSELoss").err
        )
    assert slope() == pytest.approx(0.7) and calls[-4:] == [4] * 4


def test_a_teacher_with_another_shape_of_output_is_refused(cli, line, register):
    class Sum(Line):
        def forward(self, x):
            return self.slope * x.sum(1, keepdim=True)

    register("model", Sum)
    line = cli.refusal(line, "--teacher Sum --distill_loss MSELoss")
    assert "the student's output is (1, 2), but the teacher's is (1, 1)" in line


def test_the_cache_runs_the_teacher_once_for_each_sample_and_teacher(cli, line):
    flags = f"{line} --distill_loss MSELoss --total_steps 3"
    cli(flags, "--save plain")
    for folder, runs in (("first", 4), ("second", 0)):
        Line.seen = 0
        assert not cli(flags, "--strategy_cache cache --save", folder).err
        assert Line.seen == runs and slope(folder) == slope("plain")
    torch.save({"slope": torch.tensor(-3.0)}, "three.pth")
    cli(flags, "--strategy_cache cache --save other")
    assert slope("other") == -slope("plain")


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_damaged_cache_file_is_computed_again(cli, line, kept):
    flags = f"{line} --distill_loss MSELoss --strategy_cache cache"
    cli(flags)
    for path in Path("cache").rglob("*.npz"):
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert "damaged" in cli(flags).err and slope() == pytest.approx(0.6)
    assert "damaged" not in cli(flags).err


def test_a_cache_of_augmented_inputs_gets_a_warning(cli, line):
    flags = "--distill_loss MSELoss --strategy_cache cache --training_dataset_noise 1"
    assert "grows with every epoch" in cli(line, flags, "--total_steps 2").err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--distill_loss is required"),
        ("--distill_loss CrossEntropyLoss", "wants probabilities"),
        ("--distill_loss KLDivLoss", "wants probabilities"),
        ("--distill_loss SoftTargetLoss --distill_loss_dim 2", "no classes in dimension 2"),
        ("--distill_loss MSELoss --strategy_clean_view", "--strategy_clean_view: this task has no"),
        ("--distill_loss MSELoss --strategy_distill_weight 0", "--strategy none"),
        ("--distill_loss MSELoss --teacher_weights none", "--teacher_weights is required"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(cli, line, flags, cause):
    assert cause in cli.refusal(line, flags) and not Path("work/config.yaml").exists()


@pytest.mark.parametrize(
    "flags", ["--strategy_cache cache", "--strategy_target_sparsity 0.5 --fp16"]
)
def test_it_resumes_exactly(cli, small, distilling, signal_at, flags):
    strategy = "--strategy Distill --teacher_weights big --distill_loss MSELoss"
    flags = f"{small} {strategy} {flags} --total_epochs 4 --model_dropout 0.2"
    assert cli.attempt(flags, signal_at(1)).status == 143
    assert cli.attempt("--resume work", signal_at(5)).status == 143
    cli("--resume work --callback none")
    cli(flags, "--save whole")
    assert same_weights(f"work/{LATEST}", f"whole/{LATEST}")


@pytest.mark.slow
def test_two_ranks_that_share_a_cache_equal_one_larger_batch(cli, small, distilling):
    strategy = "--strategy Distill --teacher_weights big --distill_loss MSELoss"
    flags = f"{small} {strategy} --optimizer SGD --optimizer_lr 0.1 --total_epochs 2"
    cli(flags, "--save one --devices cpu")
    on_two_ranks(f"{flags} -b 1 --accumulate 2 --strategy_cache cache --save work")
    one, two = weights(f"one/{LATEST}"), weights(f"work/{LATEST}")
    torch.testing.assert_close(one, two, rtol=0, atol=1e-6)


def test_soft_targets_are_the_scaled_kl_divergence():
    student, teacher = torch.zeros(1, 2), torch.tensor([[2 * math.log(3), 0]])
    expected = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert SoftTargetLoss(2)(student, teacher) == pytest.approx(expected)
    tokens = SoftTargetLoss(2, dim=-1)({"logits": student.expand(3, 5, 2)}, teacher.expand(3, 5, 2))
    assert tokens == pytest.approx(expected)


TINY = "--model CifarResNet --model_depth 8 --model_width 2 -b 3 -nw 0 --total_epochs 1"


@pytest.fixture
def classifying(cli):
    """Train a teacher of three classes at 16 pixels, and return a student's flags."""
    make_classes("abc", ["a", "b", "c"])
    cli(TINY, "--image_size 16 --mean 0.1 0.2 0.3 --training_dataset_root abc --save big")
    return f"{TINY} --image_size 8 --strategy Distill --teacher_weights big"


def test_a_classifier_learns_the_classes_of_its_teacher_from_bare_images(cli, classifying):
    assert "--training_dataset_unlabelled" in cli.refusal(
        classifying, "--training_dataset_root abc/a"
    )
    data = "--training_dataset_root abc --training_dataset_unlabelled"
    assert "--strategy Distill does without" in cli.refusal(TINY, data)
    cli(classifying, data, "--training_dataset_validation_fraction 0.4")
    assert runner.load_predictor(weights="work").facts["classes"] == ["a", "b", "c"]
    assert list(result()["metrics"]) == ["distill"]


def test_a_bare_teacher_takes_flags_of_its_own_and_keeps_the_students_classes(cli, classifying):
    torch.save(weights("big/CifarResNet_checkpoint.pth.tar"), "bare.pth")
    teacher = "--teacher_weights bare.pth --teacher CifarResNet --teacher_depth 8 --teacher_width 2"
    data = "--training_dataset_root abc --training_dataset_unlabelled --optimizer_lr 0"
    student = "--weights big --image_size 16 --freeze_batch_norm"
    own = "--teacher_image_size 16 --teacher_mean 0.1 0.2 0.3"
    assert "Its own --teacher_image_size is 32" in cli(classifying, teacher, data, student).out
    assert logged()[0]["distill"] > 1e-5
    cli(classifying, teacher, data, student, own)
    cli("--config work/config.yaml --save again")
    assert logged("again")[0]["distill"] == pytest.approx(0, abs=1e-6)
    assert runner.load_predictor(weights="work").facts["classes"] == ["a", "b", "c"]


def test_a_teacher_of_other_classes_is_refused(cli, classifying):
    line = cli.refusal(classifying, "--training_dataset_root", make_classes("abd", ["a", "b", "d"]))
    assert "classes is a b c, and this run's is a b d" in line


def test_the_teacher_gets_its_own_size_and_normalisation(cli, classifying):
    data = "--training_dataset_root abc --strategy_clean_view --strategy_cache cache"
    cli(classifying, data)
    cached = np.concatenate([np.load(path)["prediction"] for path in Path("cache").rglob("*.npz")])
    predictor = runner.load_predictor(weights="big")
    images = [predictor.task.read_input(path).inputs for path in Path("abc").rglob("*.png")]
    expected = predictor(torch.stack(images)).numpy()
    np.testing.assert_allclose(np.sort(cached, 0), np.sort(expected, 0), atol=1e-5)


@pytest.mark.parametrize("crop", ["resized", "padded", "centre"])
def test_teacher_and_student_see_the_same_crop(crop):
    rows, columns = np.indices((200, 250))
    image = Image.fromarray(np.stack([columns, rows, 0 * rows], -1).astype(np.uint8))
    task = ClassifyTask(image_size=16, crop=crop)
    task.adapt_to_teacher(ClassifyTask(image_size=48, crop_pct=0.5), [], clean_view=False)
    torch.manual_seed(0)
    for _ in range(20):
        sample = task.prepare((image, 0), "training")
        shrunk = nn.functional.avg_pool2d(sample.extras["teacher_inputs"], 3)
        # One of the student's pixels is about 11 levels.
        assert (shrunk - sample.inputs)[:2, 2:-2, 2:-2].abs().max() < 5
