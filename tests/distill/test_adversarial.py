import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import runner
from detection_support import SHAPES, small_darknet
from runner.model.feature_hooks import FeatureHooks
from runner_distill.features import FeatureAligner, feature_gap
from support import QUICK, logged, on_two_ranks, result, same_weights, weights, write_plugin

LATEST = "Net_checkpoint.pth.tar"


def auxiliary_weights(folder="work", name=LATEST):
    return torch.load(f"{folder}/{name}")["training"]["companions"]["modules"]


def test_feature_distillation_alone_trains_only_the_matched_layers(cli, small, distilling):
    cli(small, "--total_epochs 1 --optimizer_lr 0 --save first")
    output = cli(
        distilling, "--total_epochs 3 --discriminator_kernel_size 5 --d_optimizer_lr 1e-3"
    ).out
    assert "teacher's 0 (8×6×6) with the student's 0 (4×6×6), through an adapter\n" in output
    assert "teacher's 3 (6×3×3) with the student's 3 (6×3×3)\n" in output
    for row in logged(phase="training"):
        assert row["total"] == row["adversarial"] and row["d_lr"] == 1e-3 and "MSELoss" not in row
        assert 0 < row["D_student_after"] != row["D_student_before"]
    assert row["D_teacher"] > row["D_student_before"] and row["discriminator"] < 1.3
    before, after = weights(f"first/{LATEST}"), weights(f"work/{LATEST}")
    moved = [name for name in before if not torch.equal(before[name], after[name])]
    assert before.keys() == after.keys() and {name[7] for name in moved} == {"0", "3"}
    assert auxiliary_weights()["discriminator 0:0"]["layers.0.weight"].shape == (64, 8, 5, 5)
    assert auxiliary_weights()["adapter 0:0"]["adapter.weight"].shape == (8, 4, 1, 1)


def test_the_student_learns_to_fool_a_frozen_discriminator(cli, distilling):
    cli(distilling, "--total_epochs 5 --d_optimizer_lr 0 --optimizer_lr 0.05 -b 8")
    rows = logged(phase="training")
    assert [row["D_student_before"] for row in rows] == sorted(
        {row["D_student_after"] for row in rows}
    )
    assert [row["D_teacher"] for row in rows] == pytest.approx([rows[0]["D_teacher"]] * 5)


def test_the_mimic_loss_lowers_the_feature_gap_which_picks_the_best_checkpoint(cli, distilling):
    Path("two.yaml").write_text(
        "strategy: Adversarial\nstages:\n- epochs: 12\n- {epochs: 2, strategy_task_weight: 1}"
    )
    cli(
        distilling,
        "--config two.yaml --save work --strategy_mimic_weight 100 --optimizer_lr 0.03",
        "--strategy_pairs 0",
    )
    rows = logged(phase="validation")
    assert rows[11]["feature_gap"] < rows[0]["feature_gap"] / 2
    for stage, (own, score) in enumerate(((rows[:12], "feature_gap"), (rows[12:], "MAE")), start=1):
        best = torch.load(f"work/Net_model_best-stage{stage}.pth.tar")
        assert best["epoch"] == min(own, key=lambda row: row[score])["epoch"]
    last = logged(phase="training")[-1]
    assert last["total"] == pytest.approx(
        last["adversarial"] + 100 * last["mimic"] + last["MSELoss"]
    )


def test_neither_step_leaves_gradients_on_the_other_side(cli, distilling, monkeypatch):
    seen, step = [], torch.optim.Adam.step

    def spy(optimizer):
        own = optimizer.param_groups[0]["params"]
        if len(own) > 1:  # skip the engine's trial step on a dummy parameter
            seen.append((own, [p.grad is None for p in own]))
            if len(seen) > 1:
                assert all(p.grad is None for p in seen[-2][0])
        step(optimizer)
        optimizer.zero_grad()

    monkeypatch.setattr(
        torch.optim.Adam, "step", lambda self, closure=None: spy(self) if closure is None else None
    )
    cli(distilling, "--total_epochs 1 --strategy_task_weight 1")
    assert len(seen) == 4 and not any(missing for _, each in seen for missing in each)


@pytest.mark.parametrize(
    "flags", ["", "--fp16 -b 2 --accumulate 2 --strategy_soft --callback2 EMA"]
)
def test_distillation_resumes_exactly_in_each_stage(cli, distilling, signal_at, flags):
    flags = f"{distilling} {flags} --config stages.yaml --model_dropout 0.2"
    cli(flags, "--save whole")
    assert cli.attempt(flags, "--save work", signal_at(3)).status == 143
    for step in (4, 7, 9):
        assert cli.attempt("--resume work", signal_at(step)).status == 143
    cli("--resume work --callback none")
    assert same_weights(f"work/{LATEST}", f"whole/{LATEST}")
    untimed = {"load": 0, "samples_per_second": 0}
    ours, theirs = ([r | untimed for r in logged(f, "training")] for f in ("work", "whole"))
    assert ours == theirs and [row.get("d_lr") for row in ours[1:3]] == pytest.approx([2e-4, 2e-5])
    assert "adversarial" not in ours[-1]


@pytest.mark.parametrize("flags", ["--strategy_soft --gate_optimizer SGD", "--fp16"])
@pytest.mark.slow
def test_two_ranks_that_accumulate_equal_one_larger_batch(cli, distilling, flags):
    rates = "--optimizer SGD --optimizer_lr 0.1 --d_optimizer SGD --d_optimizer_lr 0.1"
    flags = f"{distilling} {flags} {rates} --config stages.yaml --total_epochs 3"
    cli(flags, "--save one --devices cpu")
    on_two_ranks(f"{flags} -b 1 --accumulate 2 --save work")
    tolerance = {"rtol": 0, "atol": 1e-4 if "fp16" in flags else 1e-6}  # fp16 rounds gradients
    torch.testing.assert_close(weights(f"one/{LATEST}"), weights(f"work/{LATEST}"), **tolerance)
    torch.testing.assert_close(auxiliary_weights("one"), auxiliary_weights(), **tolerance)


def test_early_stop_ends_the_first_stage_by_its_own_score(cli, distilling):
    Path("two.yaml").write_text(
        "stages:\n- {epochs: 9, optimizer_lr: 0}\n- {epochs: 1, strategy: none}"
    )
    Path("base.yaml").write_text(
        "strategy: Adversarial\nteacher: {weights: big}\nstrategy_pairs: [3]"
    )
    cli(
        distilling.partition("--strategy")[0],
        "--config base.yaml two.yaml --early_stop 2 --save work",
    )
    assert ["feature_gap" in row for row in logged(phase="validation")] == [True] * 3 + [False]
    cli("--config work/config.yaml --save again")
    assert same_weights(f"work/{LATEST}", f"again/{LATEST}")


def test_the_plateau_scheduler_and_the_best_checkpoint_ignore_the_first_stage(
    cli, distilling, register
):
    class Rising:
        higher_is_better, calls = True, 0

        def update(self, prediction, target): ...

        def compute(self):
            Rising.calls += 1
            return 9 if Rising.calls == 1 else Rising.calls

    register("metric", Rising)
    Path("a.yaml").write_text(
        "strategy: Adversarial\nstages:\n- epochs: 1\n- {epochs: 3, strategy_task_weight: 1}"
    )
    plateau = "--scheduler ReduceLROnPlateau --scheduler_patience 0 --metrics Rising"
    cli(distilling, plateau, "--config a.yaml --save work")
    assert {row["lr"] for row in logged(phase="training")} == {1e-3}
    assert result()["best"]["epoch"] == 4


def test_matching_only_frozen_layers_is_refused(cli, distilling):
    line = cli.refusal(distilling, "--strategy_pairs 3 --freeze layers.0 layers.3")
    assert "depends on no weight that is trained" in line


def test_a_resume_reports_a_changed_teacher_or_discriminator(cli, small, distilling):
    cli(distilling, "--total_epochs 1")
    cli(small, "--model_width 8 --total_epochs 1 --seed 6 --save big")
    screen = cli("--resume work --total_epochs 2 --discriminator_width 3 --d_optimizer_lr 0.5")
    assert (
        "--teacher has other weights" in screen.err
        and "discriminator 3:3 has changed" in screen.out
    )
    assert logged(phase="training")[-1]["d_lr"] == 0.5


def test_a_pruned_teacher_gives_other_features(cli, distilling):
    cli(distilling, "--total_epochs 1 --save whole")
    assert (
        "sparsity is 50.0%"
        in cli(distilling, "--total_epochs 1 --strategy_teacher_sparsity 0.5").out
    )
    cli("mask half.pth --weights big --sparsity 0.5")
    cli(distilling, "--total_epochs 1 --strategy_teacher_mask half.pth --save file")
    assert same_weights(f"work/{LATEST}", f"file/{LATEST}")
    assert not same_weights(f"work/{LATEST}", f"whole/{LATEST}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            "--strategy_pairs 0:9",
            "--strategy_pairs: in the student, Net has no layer 9; its layers run from 0 to 6",
        ),
        (
            "--strategy_pairs layer.3:0",
            "in the teacher, Net has no layer layer.3; did you mean layers.3?",
        ),
        ("--strategy_pairs 0:1:2", "--strategy_pairs: expected TEACHER:STUDENT"),
        ("--teacher_weights none", "--teacher_weights is required, or else --teacher_pretrained"),
        ("--teacher_weights gone.pth", "--teacher_weights gone.pth: no such file"),
        (
            "--teacher Net --teacher_width 5",
            "--teacher_weights big/Net_model_best.pth.tar: these weights do not fit",
        ),
        ("--save big", "this run would move it aside"),
        ("--d_optimizer_lr -1", "--d_optimizer Adam: Invalid learning rate"),
        ("--d_optimizer_rl 1", "--d_optimizer_rl: no such flag"),
        ("--d_scheduler StepLR", "--d_scheduler_step_size is required by --d_scheduler StepLR"),
        ("--d_optimizer LBFGS", "not supported in a strategy with several optimizers"),
        ("--discriminator_kernel_size 2", "odd, from 1 to 15"),
        ("--strategy_feature_weight 0", "nothing is learnt"),
    ],
)
def test_invalid_flags_are_refused(cli, distilling, flags, cause):
    assert cause in cli.refusal(distilling, "--total_epochs 1", flags)
    assert not Path("work/args.txt").exists()


def test_the_teacher_flags_exist_only_with_the_strategy(cli, small):
    assert "a flag of --strategy Distill or Adversarial, but this run's is none" in cli.refusal(
        small, "--teacher Net"
    )
    assert "--discriminator_kernel_size" in cli("--strategy Adversarial --help").out
    write_plugin(
        "import runner\nclass Own(runner.Task):\n    def __init__(self, teacher_age: int = 1): ...",
        "plugins/own.py",
    )
    assert "teacher_age: 3" in cli("--task Own --teacher_age 3 --print_config").out


def test_features_of_any_layout_are_aligned():
    for theirs, ours, shape in [
        ((5, 8, 8), (3, 4, 9), (5, 4, 8)),
        ((5,), (3, 4, 4), (5, 1, 1)),
        ((7, 5), (7, 3), (5, 7, 1)),
    ]:
        teacher, student = torch.randn(2, *theirs) * 9, torch.randn(2, *ours)
        aligned = FeatureAligner(teacher, student)(teacher, student)
        assert [each.shape[1:] for each in aligned] == [shape] * 2
    assert aligned[0].square().mean().item() == pytest.approx(1)
    assert [feature_gap(aligned[0], n * aligned[0]).item() for n in (3, -1)] == pytest.approx(
        [0, 2], abs=1e-6
    )


def test_classifiers_detectors_and_flow_models_need_no_code(cli):
    shapes = "--training_dataset Shapes --training_dataset_length 8 --skip_validation -b 4 -nw 0"
    runs = [
        (f"--model CifarResNet {shapes} --model_depth 8", "layer2"),
        (f"{small_darknet()} {SHAPES}", "2:4"),
        (QUICK.replace("--total_epochs 1", ""), "encoder.0"),
    ]
    for flags, pair in runs:
        cli(flags, "--total_epochs 1 --save big")
        cli(
            flags,
            "--config distill/adversarial --stage_steps 1 --save work",
            "--teacher_weights big --strategy_pairs",
            pair,
        )
        assert ["adversarial" in row for row in logged(phase="training")] == [True, False]
        assert (
            runner.load_model("work").state_dict().keys()
            == runner.load_model("big").state_dict().keys()
        )


def test_copies_of_a_model_in_threads_each_get_their_own_features():
    """DataParallel runs its replicas in threads, and they share the hooks."""
    model, barrier = torch.nn.Sequential(torch.nn.Identity()), threading.Barrier(2)
    hooks = FeatureHooks(model, ["0"])

    def run(value):
        model(torch.tensor(value))
        barrier.wait()
        return hooks.take()

    with hooks.attached(), ThreadPoolExecutor(2) as pool:
        assert [*pool.map(run, (1.0, 2.0))] == [[1], [2]]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["", "--fp16", "--amp fp16"])
def test_a_pruned_detector_is_distilled_on_every_gpu(cli, precision):
    flags = f"{small_darknet()} {SHAPES} --total_epochs 1 -b 2 {precision}"
    cli(flags, "--save big")
    pruning = "--strategy_soft --strategy_sparsity 0.5 --strategy_task_weight 1"
    cli(flags, "--strategy Adversarial --teacher_weights big --strategy_pairs 0:2 4", pruning)
    cli("--resume work --total_epochs 2")
    assert result()["metrics"]["sparsity"] >= 0.5 and result()["metrics"]["feature_gap"] > 0


def test_the_feature_recipes_differ_in_the_adversarial_term(cli, distilling):
    cli(distilling, "--config distill/features --total_epochs 1 --save work")
    (row,) = logged(phase="training")[-1:]
    assert row["total"] == pytest.approx(10 * row["mimic"] + row["MSELoss"])
    assert "adversarial" not in row and all("adapter" in name for name in auxiliary_weights())
    cli(distilling, "--config distill/adversarial-features --total_epochs 1 --save work")
    (row,) = logged(phase="training")[-1:]
    expected = 0.1 * row["adversarial"] + 10 * row["mimic"] + row["MSELoss"]
    assert row["total"] == pytest.approx(expected)


def test_standardised_features_have_no_dominant_channel():
    torch.manual_seed(0)
    teacher = torch.randn(4, 2, 5, 5) * torch.tensor([100, 1]).view(2, 1, 1) + 7
    aligned, _ = FeatureAligner(teacher, teacher, standardise=True)(teacher, teacher)
    variances, means = torch.var_mean(aligned, (0, 2, 3), correction=0)
    assert [*variances, *means] == pytest.approx([1, 1, 0, 0], abs=0.01)


def test_with_its_own_size_the_teacher_has_larger_features(cli):
    flags = "--model CifarResNet --model_depth 8 --model_width 2 --total_steps 1 -b 2 -nw 0"
    cli(flags, "--image_size 16 --skip_validation --save big")
    flags += " --image_size 8 --skip_validation --teacher_weights big --strategy_pairs layer1"
    assert "layer1 (2×8×8) with" in cli(flags, "--strategy Adversarial").out
    assert "layer1 (2×16×16) with" in cli(flags, "--config distill/features").out
