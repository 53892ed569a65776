"""Models with several outputs or a loss of their own, and metrics with flags and several scores."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import runner
from support import logged, result, same_weights

RUN = "--task generic --training_dataset Rows --validation_dataset Rows -nw 0 -b 4 --total_epochs 1"
X = torch.linspace(-1, 1, 16).view(8, 2)
Y = (X.sum(1) > 0).long()
Pair = namedtuple("Pair", "features logits")


@dataclass(frozen=True)
class Record:
    features: torch.Tensor
    logits: torch.Tensor
    note: str = ""


class LibraryOutput(OrderedDict):
    def __init__(self, **entries):
        super().__init__(entries, cache=object())


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)


def rows(make=lambda x, y: (x, y)):
    runner.register(
        lambda: [make(x, y) for x, y in zip(X, Y, strict=True)], kind="dataset", name="Rows"
    )


def model(forward):
    runner.register(type("Net", (Plain,), {"forward": forward}))


def logits(self, x):
    return Plain.forward(self, x)


def train_plainly(cli):
    runner.register(Plain)
    cli(RUN, "--model Plain --loss CrossEntropyLoss --metrics accuracy --save plain")


def trains_like_plain():
    return same_weights("plain/Plain_checkpoint.pth.tar", "work/Net_checkpoint.pth.tar")


class OwnCrossEntropyLoss(nn.Module):
    def forward(self, prediction, target):
        return F.cross_entropy(prediction, target)


@pytest.mark.parametrize("container", [dict, Pair, Record, LibraryOutput])
@pytest.mark.parametrize("loss", ["CrossEntropyLoss", "OwnCrossEntropyLoss"])
def test_the_main_output_is_found_by_its_name(cli, container, loss):
    rows()
    train_plainly(cli)
    runner.register(OwnCrossEntropyLoss)
    model(lambda self, x: container(features=x, logits=logits(self, x)))
    cli(RUN, "--model Net --metrics accuracy --loss", loss)
    assert trains_like_plain()
    assert result()["metrics"]["accuracy"] == result("plain")["metrics"]["accuracy"]


def test_output_key_names_the_main_output_and_the_others_are_saved(cli):
    rows()
    train_plainly(cli)
    model(lambda self, x: {"copy": x, "scores": logits(self, x)})
    flags = f"{RUN} --model Net --loss CrossEntropyLoss"
    assert "returns copy, scores; name one with --output_key" in cli.refusal(flags)
    assert "--output_key score: there is no such" in cli.refusal(flags, "--output_key score")
    cli(flags, "--output_key scores")
    assert trains_like_plain()
    cli("--inference --weights work --inference_dataset Rows -nw 0 --save out")
    with np.load(next(Path("out").rglob("000002.npz"))) as saved:
        assert saved["copy"].tolist() == X[2].tolist() and saved["prediction"].shape == (2,)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, output, target, features: features.sum() + 0 * output.sum() + target.sum(),
        lambda self, output, features, target: features.sum() + 0 * output.sum() + target.sum(),
        lambda self, target, features, logits: features.sum() + 0 * logits.sum() + target.sum(),
        lambda self, out, target: out["features"].sum() + 0 * out["logits"].sum() + target.sum(),
    ],
)
def test_a_loss_gets_the_outputs_that_it_names_or_all_of_them(cli, forward):
    rows()
    model(lambda self, x: {"features": x.abs(), "logits": logits(self, x)})
    runner.register(type("MyLoss", (nn.Module,), {"forward": forward}))
    cli(RUN, "--model Net --loss MyLoss -b 8")
    assert result()["metrics"]["MyLoss"] == pytest.approx(X.abs().sum() + Y.sum())


def with_loss(self, x, labels=None):
    scores = logits(self, x)
    return {"logits": scores, "loss": None if labels is None else F.cross_entropy(scores, labels)}


def in_parts(self, images, targets):
    half = F.cross_entropy(logits(self, images), targets) / 2
    return {"loss_a": half, "loss_b": half}


@pytest.mark.parametrize(
    "forward",
    [
        with_loss,
        in_parts,
        lambda self, images, targets: F.cross_entropy(logits(self, images), targets),
        lambda self, idx, targets=None: tuple(with_loss(self, idx, targets).values()),
    ],
)
@pytest.mark.parametrize("make", [lambda x, y: (x, y), lambda x, y: {"x": x, "label": y}])
def test_a_model_with_its_own_loss_gets_the_labels(cli, forward, make):
    rows(make)
    train_plainly(cli)
    model(forward)
    cli(RUN, "--model Net")
    assert trains_like_plain()
    assert result()["best"]["metrics"]["loss"] == result("plain")["metrics"]["CrossEntropyLoss"]


def test_a_model_with_its_own_loss_needs_no_labels(cli):
    rows(lambda x, y: {"x": x, "weight": torch.tensor(2.0), "unused": "text"})
    model(lambda self, x, weight: {"loss": weight.mean() + 0 * logits(self, x).sum()})
    cli(RUN, "--model Net")
    assert result()["metrics"] == {"loss": 2}


def test_a_classifier_that_needs_its_targets_trains_on_its_own_loss(cli):
    class Net(nn.Linear):
        def __init__(self, num_classes):
            super().__init__(3, num_classes)

        def forward(self, images, targets):
            scores = super().forward(images.mean((2, 3)))
            return {"logits": scores, "loss": F.cross_entropy(scores, targets)}

    runner.register(Net)
    cli("--task classify --model Net --total_steps 1 --image_size 8 --validation_n_batches 1 -nw 0")
    assert {"top1", "loss"} <= result()["metrics"].keys()


def test_a_loss_that_looks_like_a_model_can_still_be_chosen_as_a_loss(cli):
    class Perceptual(nn.Module):
        def __init__(self):
            super().__init__()

        def forward(self, images, targets):
            return F.cross_entropy(images, targets)

    rows()
    train_plainly(cli)
    runner.register(Perceptual)
    model(logits)
    cli(RUN, "--model Net --loss Perceptual")
    assert trains_like_plain()


def test_input_key_picks_the_input_and_the_rest_can_reach_the_loss(cli):
    class MaskedLoss(nn.Module):
        def forward(self, output, target, mask):
            return F.cross_entropy(output, target) * mask.mean()

    rows()
    train_plainly(cli)
    rows(lambda x, y: {"mask": torch.ones(1), "pixels": x, "name": "a", "y": y})
    model(logits)
    runner.register(MaskedLoss)
    flags = f"{RUN} --model Net --loss MaskedLoss --input_key"
    assert "--input_key: there is no entry image; a sample has mask," in cli.refusal(flags, "image")
    cli(flags, "pixels")
    assert trains_like_plain()


class Counts:
    higher_is_better = True

    def __init__(self, scale: float = 1.0, as_list: bool = False):
        self.scale, self.as_list, self.samples, self.total = scale, as_list, 0, 0.0

    def update(self, prediction, target, features):
        self.samples += len(target)  # Before the line that fails on a dict.
        self.total += features.sum().item() + 0 * prediction.sum().item()

    def compute(self):
        scores = {"samples": self.scale * self.samples, "total": torch.tensor(self.total)}
        return torch.tensor([*scores.values(), torch.nan]) if self.as_list else scores


@pytest.fixture
def counted():
    rows()
    model(lambda self, x: {"features": torch.ones(len(x), 3), "logits": logits(self, x)})
    runner.register(Counts)
    runner.register(type("Again", (Counts,), {}))
    return f"{RUN} --model Net --loss CrossEntropyLoss"


def scores():
    return {k: v for k, v in result()["metrics"].items() if k != "CrossEntropyLoss"}


def test_a_metric_has_flags_and_several_scores(cli, counted):
    cli(counted, "--metrics Counts --metrics_scale 2")
    assert scores() == {"Counts": 16, "samples": 16, "total": 24} and result()["main"] == "Counts"
    assert logged(phase="validation")[0]["total"] == 24
    cli("--evaluate --resume work --save scored")
    assert result("scored")["metrics"]["Counts"] == 16
    cli(counted, "--metrics Counts --metrics_as_list")
    assert scores() == {"Counts": 16, "Counts_0": 8, "Counts_1": 24, "Counts_2": None}


def test_two_metrics_share_a_flag_or_have_their_own(cli, counted):
    cli(counted, "--metrics Counts Again --metrics_scale 2 --metrics_Again_scale 3")
    assert (scores()["samples"], scores()["Again_samples"]) == (16, 24)
    assert "no metric of this run takes it" in cli.refusal(counted, "--metrics_scale 2")


def test_metrics_nest_in_a_config_file(cli, counted):
    Path("run.yaml").write_text("metrics: [{class: Counts, scale: 5}, accuracy]")
    cli(counted, "--config run.yaml --save work")
    assert scores()["Counts"] == 40 and "accuracy" in scores()
    cli(counted, "--config run.yaml --save work --metrics accuracy")
    assert list(scores()) == ["accuracy"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, out, features, weight=1.0: weight * features.sum() + 0 * out["logits"].sum(),
        lambda self, *pair, weight=1.0: weight * pair[1].sum() + 0 * pair[0]["logits"].sum(),
    ],
)
def test_the_second_argument_stays_the_target_whatever_its_name(cli, forward):
    rows()
    model(lambda self, x: {"features": x.abs(), "logits": logits(self, x)})
    runner.register(type("MyLoss", (nn.Module,), {"forward": forward}))
    cli(RUN, "--model Net --loss MyLoss -b 8")
    assert result()["metrics"]["MyLoss"] == Y.sum()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, *pair, mask=None: mask.sum() + 0 * pair[0].sum(),
        staticmethod(lambda output, target, mask=None: mask.sum() + 0 * output.sum()),
    ],
)
def test_extras_reach_a_loss_of_any_signature(cli, forward):
    rows(lambda x, y: {"x": x, "y": y, "mask": torch.tensor(3.0)})
    model(logits)
    runner.register(type("MyLoss", (nn.Module,), {"forward": forward}))
    cli(RUN, "--model Net --loss MyLoss -b 8 --input_key x")
    assert result()["metrics"]["MyLoss"] == 24


def test_a_loss_that_reads_names_gets_every_entry_and_keeps_its_own_errors(cli):
    class DensityLoss(nn.Module):
        def __init__(self, key: str = "density"):
            super().__init__()
            self.key = key

        def forward(self, output, target):
            return -output[self.key].log_prob(target).mean()

    def forward(self, x):
        scores = logits(self, x)
        return OrderedDict(logits=scores, density=torch.distributions.Categorical(logits=scores))

    rows()
    train_plainly(cli)
    model(forward)
    runner.register(DensityLoss)
    cli(RUN, "--model Net --loss DensityLoss")
    expected = result("plain")["metrics"]["CrossEntropyLoss"]
    assert result()["metrics"]["DensityLoss"] == pytest.approx(expected)
    with pytest.raises(KeyError, match="densty"):
        cli(RUN, "--model Net --loss DensityLoss --loss_key densty")


def test_a_conditional_model_gets_its_labels_from_the_inputs(cli):
    rows(lambda x, y: (x, torch.zeros(1), torch.zeros(1), y))
    model(lambda self, x, t, labels: logits(self, x) + t + labels)
    cli(RUN, "--model Net --loss CrossEntropyLoss")
    rows()
    train_plainly(cli)
    assert trains_like_plain()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, batch: F.cross_entropy(logits(self, batch["audio"]), batch["label"]),
        lambda self, image=None, audio=None, labels=None: with_loss(self, audio, labels),
        lambda self, x, y: {"part_loss": x.sum(), "total_loss": with_loss(self, x, y)["loss"]},
    ],
)
def test_a_model_with_its_own_loss_reads_a_dict_its_own_way(cli, forward):
    rows(lambda x, y: {"audio": x, "label": y})
    train_plainly(cli)
    model(forward)
    cli(RUN, "--model Net")
    assert trains_like_plain()


def test_a_task_may_be_a_frozen_dataclass(cli):
    @dataclass(frozen=True)
    class Frozen(runner.Task):
        pass

    rows()
    train_plainly(cli)
    runner.register(Frozen)
    model(logits)
    cli(RUN, "--task Frozen --model Net --loss CrossEntropyLoss")
    assert trains_like_plain()


def test_inference_gives_a_lone_input_by_its_name_too(cli):
    rows(lambda x, y: {"audio": x, "label": y})
    model(lambda self, image=None, audio=None, labels=None: with_loss(self, audio, labels))
    cli(RUN, "--model Net")
    cli("--inference --weights work --inference_dataset Rows -nw 0 --save out")
    with np.load(next(Path("out").rglob("000002.npz"))) as saved:
        expected = runner.load_model("work")(audio=X[2])["logits"]
        assert saved["logits"].tolist() == pytest.approx(expected.tolist())
