from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.builtin.metrics import MAE, MSE, Accuracy
from runner.samples import map_tensors
from support import Constant, result

RUN = "--task generic --training_dataset Rows --validation_dataset Rows -nw 0 --optimizer_lr 0.1"
X = np.random.default_rng(0).normal(size=(64, 2))  # float64, as tables are
Y = X @ [[2.0], [-1.0]]


class Line(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)


class TwoInputs(Line):
    def forward(self, left, right):
        return super().forward(torch.stack([left, right], dim=1))


class WholeDict(TwoInputs):
    def forward(self, batch):
        return super().forward(batch["left"], batch["right"])


def rows(make):
    class Rows:
        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return make(X[index], Y[index])

    runner.register(Rows)


@pytest.mark.parametrize(
    ("model", "make", "flags"),
    [
        (Line, lambda x, y: (x, y), ""),
        (Line, lambda x, y: (x, y.item()), ""),
        (Line, lambda x, y: [x.tolist(), y.tolist()], ""),
        (Line, lambda x, y: {"features": x, "label": y}, ""),
        (Line, lambda x, y: {"y": x, "price": y}, "--target_key price"),
        (TwoInputs, lambda x, y: (x[0], float(x[1]), y), ""),
        (TwoInputs, lambda x, y: ({"right": x[1], "left": x[0]}, y), ""),
        (TwoInputs, lambda x, y: {"id": "a", "right": x[1], "left": x[0], "target": y}, ""),
        (WholeDict, lambda x, y: {"right": x[1], "left": x[0], "target": y}, ""),
    ],
)
def test_items_of_any_form_fit_a_line(cli, model, make, flags):
    runner.register(model, name="Fit")
    rows(make)
    cli(RUN, flags, "--model Fit --loss MSELoss --metrics MAE --total_epochs 10 --optimizer SGD")
    assert result()["metrics"]["MAE"] < 1e-3


def test_inference_writes_an_array_for_each_sample(cli):
    runner.register(Line)
    rows(lambda x, y: (x, y))
    cli(RUN, "--model Line --loss L1Loss --total_epochs 1")
    rows(lambda x, y: x)
    cli("--inference --weights work --inference_dataset Rows --inference_batch_size 5 -nw 0")
    files = sorted(Path("work/inference/run.epoch-0-predictions").iterdir())
    expected = runner.load_model("work")(torch.tensor(X).float()).detach()
    np.testing.assert_allclose([np.load(file) for file in files], expected, atol=1e-6)


def test_several_outputs_share_a_file(cli):
    class Both(Line):
        def forward(self, x):
            return {"line": super().forward(x), "copy": x}

    runner.register(Both)
    rows(lambda x, y: x)
    cli("--task generic --inference --model Both --inference_dataset Rows -nw 0")
    with np.load("work/inference/run.epoch-0-predictions/000003.npz") as saved:
        assert saved["line"].shape == (1,) and saved["copy"] == pytest.approx(X[3])


@pytest.mark.parametrize(
    ("make", "flags", "cause"),
    [
        (lambda x, y: (x, y), "--loss MSELoss", "--model is required, since --task generic has no"),
        (lambda x, y: (x, y), "--model Line", "--loss is required"),
        (
            lambda x, y: {"a": x, "b": y},
            "--loss MSELoss",
            "--target_key: name the entry that is the target; a s",
        ),
        (lambda x, y: (x, y), "--task flow", "data that is not flow needs --task generic"),
        (lambda x, y: {"a": x}, "--task flow", "data that is not flow needs --task generic"),
        (lambda x, y: (x, y), "--crop_size 1 1", "it is a flag of --task flow"),
        (
            lambda x, y: (x, y),
            "--model Line --loss MSELoss --metrics torch.nn.functional.l1_loss",
            "a metric is a class with update(prediction, target)",
        ),
    ],
)
def test_refusals(cli, make, flags, cause):
    runner.register(Line)
    rows(make)
    assert cause in cli.refusal(RUN, flags)


def test_help_needs_no_model(cli):
    assert "--target_key" in cli("--task generic --help").out


def test_a_plugin_s_metric_replaces_a_built_in_one_of_the_same_name(cli):
    class MAE:
        def update(self, prediction, batch):
            self.last = batch.indices[-1]

        def compute(self):
            return self.last

    runner.register(MAE)
    runner.register(Line)
    rows(lambda x, y: (x, y))
    cli(RUN, "--model Line --loss MSELoss --metrics MAE --evaluate")
    assert result()["metrics"]["MAE"] == 63


@pytest.mark.parametrize(
    ("metric", "prediction", "target", "score"),
    [
        (MAE, [[1.0], [2], [6]], [0.0, 4, 6], 1),
        (MSE, [[1.0], [2], [7]], [0.0, 4, 6], 2),
        (Accuracy, [[0.0, 1], [0, 1], [3, 1], [2, 1]], [1, 0, 0, 0], 75),
        (Accuracy, [[0.1], [0.9], [0.6], [0.4]], [0.0, 1, 0, 0], 75),
        (Accuracy, [[0.1], [0.9], [0.6], [-2]], [1.0, 1, 0, 0], 75),
        (Accuracy, [[-1.0], [2], [3], [-1]], [0.0, 1, 0, 0], 75),
    ],
)
def test_metrics_merge_over_uneven_batches(metric, prediction, target, score):
    first, second = metric(), metric()
    first.update(torch.tensor(prediction[:1]), torch.tensor(target[:1]))
    second.update(torch.tensor(prediction[1:]), torch.tensor(target[1:]))
    first.merge(second)
    assert first.compute() == score
    with pytest.raises(runner.UserError, match="cannot compare"):
        first.update(torch.zeros(4, 3), torch.zeros(4, 2))


def test_without_a_direction_the_loss_picks_the_best(cli):
    class Right:
        def __init__(self):
            self.hits = []

        def update(self, y_pred, y_true):
            self.hits += (y_pred.argmax(1) == y_true).tolist()

        def compute(self):
            return np.mean(self.hits)

    runner.register(Right)
    rows(lambda x, y: (x, np.int32(y.item() > 0)))
    model = "--model torch.nn.Linear --model_in_features 2 --model_out_features 2"
    cli(
        RUN,
        model,
        "--loss CrossEntropyLoss --metrics Right --validation_frequency 1 --total_epochs 4",
    )
    assert result()["best"]["epoch"] == 4 and result()["metrics"]["Right"] > 0.9


def test_mistakes_in_a_plugin_s_own_parts(cli):
    class Several(MAE):
        def compute(self):
            return "one"

    class Pairs(runner.Task):
        def prepare(self, item, phase):
            return item

    class Misspelt(runner.Callback):
        def on_epoch_end(self): ...

    for part in (Several, Pairs, Misspelt, Line):
        runner.register(part)
    rows(lambda x, y: (x, y))
    flags = f"{RUN} --model Line --loss MSELoss --total_epochs 1"
    assert "or a dict of those, not 'one'" in cli.refusal(flags, "--metrics Several")
    assert "--task: its prepare() must return a runner.Sample" in cli.refusal(flags, "--task Pairs")
    assert "Misspelt is never called" in cli(flags, "--callback Misspelt").err
    assert "--plugin mine.py" in cli.refusal("--model mine.py")


class Segmenter(nn.Module):
    """Says class 1 of 3 everywhere."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor([0.0, 9, 0]))

    def forward(self, images):
        return self.logits.view(1, 3, 1).expand(len(images), 3, 4)


@pytest.mark.parametrize("ignored", [-100, 255, 0])
def test_accuracy_leaves_out_what_the_loss_ignores(cli, ignored):
    runner.register(Segmenter)
    rows(lambda x, y: (x, torch.tensor([1, 2, ignored, ignored])))
    flags = "--model Segmenter --loss CrossEntropyLoss --metrics accuracy --total_epochs 1"
    screen = cli(RUN, flags, f"--optimizer_lr 0 --loss_ignore_index {ignored}")
    assert result()["metrics"]["accuracy"] == 50 and not screen.err


def test_accuracy_warns_of_targets_outside_the_classes(capsys):
    metric = Accuracy()
    metric.update(torch.eye(3), torch.tensor([0, 2, 255]))
    assert metric.compute() == 50 and "none of the model's 3 classes" in capsys.readouterr().err


def test_a_flow_metric_scores_flow_under_this_task_too(cli):
    runner.register(Constant)
    rows(lambda x, y: (torch.zeros(3, 8, 8), torch.tensor([3.0, 4]).view(2, 1, 1).expand(2, 8, 8)))
    cli(RUN, "--model Constant --loss MSELoss --metrics EPE --total_epochs 1 --optimizer_lr 0")
    assert result()["metrics"]["EPE"] == 5


@pytest.mark.parametrize(("metric", "task"), [("EPE", "flow"), ("mAP50", "detect")])
def test_another_task_s_metric_that_cannot_score_says_so(cli, metric, task):
    runner.register(Line)
    rows(lambda x, y: (x, y))
    refusal = cli.refusal(RUN, "--model Line --loss MSELoss --total_epochs 1 --metrics", metric)
    assert f"--metrics {metric} is for --task {task}, and cannot score" in refusal


def test_inference_without_a_writer_announces_no_results(cli):
    class Mute(runner.Task):
        def prepare(self, item, phase):
            return runner.Sample(torch.zeros(2))

    runner.register(Mute, name="mute")
    runner.register(Line)
    rows(lambda x, y: x)
    screen = cli("--task mute --inference --model Line --inference_dataset Rows -nw 0")
    assert "has no writer()" in screen.err
    assert "No predictions were written" in screen.out and "Results are in" not in screen.out


Context = namedtuple("Context", "value twice")


def test_named_tuples_are_mapped_and_saved(cli):
    class Two(Line):
        def forward(self, inputs):
            return Context(super().forward(inputs), 2 * super().forward(inputs))

    mapped = map_tensors(torch.Tensor.tolist, Context(torch.ones(1), [torch.zeros(1)]))
    assert type(mapped) is Context and [type(each) for each in mapped] == [list, list]
    runner.register(Two)
    rows(lambda x, y: x)
    cli("--task generic --inference --model Two --inference_dataset Rows -nw 0")
    saved = np.load(min(Path("work/inference").glob("*/*.npz")))
    assert saved["1"] == 2 * saved["0"]
