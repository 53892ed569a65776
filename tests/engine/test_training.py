import inspect
from pathlib import Path

import pytest
import torch
from torch import nn

from runner import Batch, Sample, Task
from runner.engine.devices import Devices
from runner.engine.model_and_loss import ModelAndLoss
from runner.engine.network import Network
from support import (
    BEST,
    LATEST,
    QUICK,
    SMALL,
    SYNTHETIC,
    Constant,
    logged,
    make_sintel,
    result,
    same_weights,
    weights,
)


@pytest.fixture
def towards_3_4(register):
    """Flags for a constant flow that SGD moves by 0.5·lr a step towards (3, 4)."""
    register("model", Constant)
    root = make_sintel(scenes=[("a", 5)])
    data = f"--training_dataset_root {root} --crop_size 8 8 -b 2 -nw 0"
    return f"--model Constant --optimizer SGD {data}"


def flow_in(name="Constant_checkpoint.pth.tar"):
    return weights(Path("work", name))["flow"].tolist()


def test_tinyflow_learns(cli):
    cli(
        "--model TinyFlow --model_levels 2 --loss MultiScale --loss_numScales 2 -b 4 -nw 0",
        "--crop_size 48 64 --total_epochs 1 --optimizer_lr 3e-3 --gradient_clip 1",
        "--schedule_lr_frequency 200 --schedule_lr_fraction 5",
        "--training_dataset SyntheticFlow --training_dataset_max_motion 10",
        "--validation_dataset SyntheticFlow --validation_dataset_max_motion 10",
        "--validation_dataset_length 16 --validation_dataset_size 64 96 --save trained",
    )
    cli(
        "--evaluate --model TinyFlow --model_levels 2 --validation_dataset SyntheticFlow",
        "--validation_dataset_max_motion 10 --validation_dataset_length 16",
        "--validation_dataset_size 64 96 --save untrained",
    )
    scores = result("trained")["metrics"]
    assert scores["EPE"] < 0.7 * min(scores["zero_flow_EPE"], result("untrained")["metrics"]["EPE"])


def test_validation_comes_at_its_frequency_and_after_the_last_epoch(cli):
    cli(QUICK, "--total_epochs 5 --validation_frequency 2 --train_n_batches 2")
    assert [(r["epoch"], r["step"]) for r in logged(phase="validation")] == [
        (2, 4),
        (4, 8),
        (5, 10),
    ]


def test_loaded_weights_get_a_baseline(cli):
    cli(QUICK, "--save first")
    cli(QUICK, "--weights first")
    baseline, _ = logged(phase="validation")
    assert (baseline["epoch"], baseline["EPE"]) == (0, result("first")["metrics"]["EPE"])


def test_the_best_checkpoint_is_the_best_and_evaluate_takes_it(cli, towards_3_4):
    # Steps of 3 px: (3, 3) after the first epoch, then (3, 6).
    cli(
        towards_3_4,
        "--optimizer_lr 6 --total_epochs 2 --train_n_batches 1 --validation_frequency 1",
    )
    assert flow_in("Constant_model_best.pth.tar") == [3, 3] and flow_in() == [3, 6]
    assert (result()["metrics"]["EPE"], result()["best"]["metrics"]["EPE"]) == (2, 1)
    for way in ("--evaluate", "--evaluate --resume work", "--evaluate --save work"):
        cli(way)
        assert result("work/evaluation")["metrics"]["EPE"] == 1


def test_the_schedule_divides_the_rate_down_to_its_floor(cli, towards_3_4):
    cli(towards_3_4, "--total_epochs 4 --optimizer_lr 5e-5 --schedule_lr_frequency 2")
    rates = [row["lr"] for row in logged(phase="training")]
    assert rates == pytest.approx([5e-5, 5e-5, 5e-6, 5e-6, 1e-6, 1e-6, 1e-6, 1e-6])


def test_gradients_are_clipped_by_norm(cli, towards_3_4):
    cli(towards_3_4, "--total_epochs 1 --train_n_batches 1 --optimizer_lr 1 --gradient_clip 0.1")
    assert flow_in() == pytest.approx([0.1 / 2**0.5] * 2, rel=1e-4)


def test_log_frequency_averages_the_steps_between(cli, towards_3_4):
    cli(towards_3_4, "--total_epochs 1 -b 1 --optimizer_lr 1 --log_frequency 3")
    rows = [(row["step"], row["L1"]) for row in logged(phase="training")]
    assert rows == [(3, (3.5 + 3 + 2.5) / 3), (4, 2)]


def test_frames_of_different_sizes_share_one_step(cli, towards_3_4):
    make_sintel(scenes=[("b", 2)], size=(12, 14))
    cli(towards_3_4, "--total_epochs 1 -b 5 --crop_size -1 -1 --optimizer_lr 1")
    assert flow_in() == pytest.approx([0.5, 0.5])


def test_the_seed_alone_decides_the_weights(cli):
    cli(QUICK, "--total_epochs 2 --save a")
    cli(QUICK, "--total_epochs 2 --save b -nw 2 --validation_frequency 1")
    cli(QUICK, "--total_epochs 2 --save c --seed 2")
    assert same_weights(f"a/{LATEST}", f"b/{LATEST}")
    assert not same_weights(f"a/{LATEST}", f"c/{LATEST}")


REFUSED = {"Muon": "2D", "SparseAdam": "sparse gradients"}
OPTIMIZERS = [name for name, _ in inspect.getmembers(torch.optim, inspect.isclass)]


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "Optimizer"])
def test_every_optimizer_trains_or_is_refused(cli, towards_3_4, name):
    flags = f"{towards_3_4} --total_epochs 1 --optimizer {name}"
    if name in REFUSED:
        assert REFUSED[name] in cli.refusal(flags)
    else:
        cli(flags)
        assert min(flow_in()) > 0


def test_a_bad_optimizer_setting_gets_one_line(cli):
    assert "--optimizer Adam: Invalid learning rate" in cli.refusal(QUICK, "--optimizer_lr -1e-4")


@pytest.mark.parametrize("frequency", [1, 100])
def test_a_non_finite_loss_stops_the_run_and_spares_the_checkpoint(cli, register, frequency):
    class Diverging(nn.Module):
        calls = 0

        def forward(self, output, target):
            self.calls += self.training
            return (output - target).abs().mean() * (torch.nan if self.calls == 5 else 1)

    register("loss", Diverging)
    screen = cli.attempt(QUICK, f"--loss Diverging --total_epochs 3 --log_frequency {frequency}")
    assert screen.status == 1 and "not finite at step 5 (samples" in screen.err
    checkpoint = torch.load(f"work/{LATEST}", weights_only=True)
    assert checkpoint["epoch"] == 1
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())


def test_ruined_weights_are_not_saved(cli, towards_3_4):
    screen = cli.attempt(towards_3_4, "--total_epochs 1 --train_n_batches 1 --optimizer_lr inf")
    assert screen.status == 1 and "weights are not finite" in screen.err
    assert not list(Path("work").glob("*.tar"))


def test_a_bug_keeps_its_traceback(cli, register):
    class Buggy(Constant):
        def __init__(self):
            raise ValueError("a bug")

    register("model", Buggy)
    with pytest.raises(ValueError, match="a bug"):
        cli("--model Buggy", SYNTHETIC)


def test_skip_flags(cli):
    cli(QUICK, "--skip_validation --save trained")
    assert not logged("trained", "validation") and not Path("trained", BEST).exists()
    cli(
        SMALL,
        "--skip_training --save scored --validation_dataset SyntheticFlow --validation_n_batches 1",
    )
    assert [row["phase"] for row in logged("scored")] == ["validation"]


def test_uneven_replicas_weigh_by_their_samples():
    module = ModelAndLoss(nn.Linear(1, 1), nn.L1Loss(), Task())
    inputs, target = torch.randn(10, 1), torch.arange(10.0)[:, None]
    chunks = zip(inputs.chunk(4), target.chunk(4), strict=True)  # 3, 3, 3 and 1
    gathered = torch.cat([module(x, y, {}, torch.empty(len(x)))[0]["L1Loss"] for x, y in chunks])
    torch.testing.assert_close(gathered.mean(), nn.L1Loss()(module.model(inputs), target))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("fp16", [False, True])
def test_gpus_agree_with_the_cpu(fp16):
    model, devices = nn.Linear(4, 1), Devices(list(range(torch.cuda.device_count())))
    batch = Batch(torch.randn(7, 4), torch.randn(7, 1), {}, list(range(7)))
    expected = nn.L1Loss()(model(batch.inputs), batch.target).item()
    network = Network(ModelAndLoss(model, nn.L1Loss(), Task()), devices, fp16, trains=True)
    losses, _ = network(batch.to(devices.main))
    assert losses["L1Loss"].item() == pytest.approx(expected, rel=1e-2 if fp16 else 1e-5)


def test_the_core_trains_a_task_that_is_not_flow(cli, register):
    class Line(Task):
        def prepare(self, item, phase):
            return Sample(item, 2 * item)

    def points():
        return torch.linspace(-1, 1, 8)[:, None]

    def slope():
        return nn.Linear(1, 1, bias=False)

    for kind, factory in {
        "task": Line,
        "dataset": points,
        "model": slope,
        "loss": nn.MSELoss,
    }.items():
        register(kind, factory)
    cli(
        "--task Line --model slope --loss MSELoss --optimizer SGD --optimizer_lr 1 -nw 0",
        "--training_dataset points --validation_dataset points --total_epochs 10",
    )
    assert weights("work/slope_model_best.pth.tar")["weight"].item() == pytest.approx(2, abs=1e-4)
