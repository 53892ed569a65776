from pathlib import Path

import pytest
import torch

from detection_support import SHAPES, small_darknet
from runner_distill.masks import Gates, magnitude_masks
from support import logged, result, same_weights, weights

LATEST = "Net_checkpoint.pth.tar"
PRUNABLE = 72 + 216 + 6


def zeros(path=f"work/{LATEST}"):
    return torch.cat([(w == 0).flatten() for w in weights(path).values() if w.ndim > 1])


def test_magnitude_masks_match_worked_values():
    tensors = {"a": torch.tensor([[1.0, -9, 2, 3]]), "b": torch.tensor([[-20.0, 30, 40, 50]])}

    def kept(*settings):
        return torch.cat([*magnitude_masks(tensors, *settings).values()]).int().tolist()

    assert kept(0.25, {}, False) == [[0, 1, 0, 1], [1, 1, 1, 1]]
    assert kept(0.5, {}, False) == [[0, 1, 0, 0], [0, 1, 1, 1]]  # no layer vanishes
    assert kept(0.5, {}, True) == [[0, 1, 0, 1], [0, 0, 1, 1]]
    earlier = {"b": torch.tensor([[True, True, True, False]])}
    assert kept(0.25, earlier, False) == [[0, 1, 1, 1], [1, 1, 1, 0]]


@pytest.mark.parametrize(
    "flags", ["", "--fp16", "--callback EMA --optimizer SGD --optimizer_momentum 0.9"]
)
def test_a_lottery_ticket_holds_through_training(cli, small, flags):
    cli(small, "--total_epochs 2 --optimizer_lr 0.05 --save dense")
    assert "prunes 50.0%" in cli("mask ticket.pth --weights dense --sparsity 0.5").out
    cli(small, flags, "--total_epochs 2 --strategy Prune --strategy_mask ticket.pth")
    assert torch.equal(zeros(), zeros("ticket.pth")) and zeros().sum() == PRUNABLE / 2
    assert {row["sparsity"] for row in logged(phase="training")} == {0.5}
    trained = result()["metrics"]["MAE"]
    cli(
        "--evaluate --resume",
        f"work/{LATEST}",
        "--save scored",
        "--fp16" if "fp16" in flags else "",
    )
    assert result("scored")["metrics"]["MAE"] == pytest.approx(trained)


def test_stages_prune_further_and_pruned_weights_stay_zero(cli, small):
    Path("a.yaml").write_text(
        "strategy: Prune\nstrategy_exclude: layers.6\nstages:\n"
        "- {epochs: 1, strategy_sparsity: 0.25}\n"
        "- {epochs: 1, strategy_sparsity: 0.5}\n- {epochs: 1, strategy_sparsity: 0}"
    )
    cli(small, "--config a.yaml --save work --keep_checkpoints all --optimizer_lr 0.3")
    first, second, third = (zeros(f"work/Net_epoch-{epoch}.pth.tar") for epoch in (1, 2, 3))
    assert (first.sum(), second.sum()) == (72, 144) and second[first].all()
    assert result()["best"]["epoch"] > 1 and result()["best"]["metrics"]["sparsity"] == 0.5
    assert torch.equal(zeros("work/Net_model_best.pth.tar"), second)
    assert torch.equal(second, third) and not third[-6:].any()


def test_soft_masks_close_by_their_penalty_and_harden(cli, small):
    Path("a.yaml").write_text(
        "strategy: Prune\nstages:\n- {epochs: 25, strategy_soft: true}\n"
        "- {epochs: 1, strategy_soft: false}"
    )
    flags = f"{small} --config a.yaml --optimizer_lr 0.01 --gate_optimizer_lr 0.2"
    cli(flags, "--save free --strategy_penalty 0")
    cli(flags, "--save work")
    *_, soft, _, hard = logged(phase="training")
    assert (
        0.3 < soft["sparsity"] == hard["sparsity"] == pytest.approx(zeros().float().mean().item())
    )
    assert soft["gates"] == pytest.approx(1 - soft["sparsity"], abs=0.02) and "gates" not in hard
    assert soft["total"] == pytest.approx(soft["MSELoss"] + soft["gates"])
    assert zeros(f"free/{LATEST}").sum() < zeros().sum() / 3 and not zeros().all()
    cli("mask hard.pth --weights work")
    assert torch.equal(zeros("hard.pth"), zeros())


def test_a_magnitude_mask_is_resumed_and_not_recomputed(cli, small):
    flags = f"{small} --strategy Prune --strategy_sparsity 0.6 --optimizer_lr 0.1"
    cli(flags, "--total_epochs 2 --save whole")
    cli(flags, "--total_epochs 1")
    cli("--resume work --total_epochs 2")
    assert same_weights(f"work/{LATEST}", f"whole/{LATEST}")


def test_masks_from_torch_prune_are_read(cli, small):
    torch.save(
        {"layers.6.weight_orig": torch.ones(1, 6), "layers.6.weight_mask": torch.eye(1, 6)}, "a.pth"
    )
    cli(small, "--total_epochs 1 --strategy Prune --strategy_mask a.pth")
    assert zeros().nonzero().flatten().tolist() == [*range(PRUNABLE - 5, PRUNABLE)]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"other": torch.zeros(1)}, "has none of the model's tensors"),
        ({"layers.6.weight": torch.zeros(2, 2)}, "is (2, 2), but the model's is (1, 6)"),
        ({"layers.6.weight": torch.ones(1, 6)}, "holds no zeros"),
    ],
)
def test_a_file_that_is_not_a_mask_is_refused(cli, small, contents, cause):
    torch.save(contents, "a.pth")
    line = cli.refusal(small, "--strategy Prune --strategy_mask a.pth")
    assert "--strategy_mask: a.pth: " in line and cause in line


def test_runner_mask_overwrites_only_a_mask_and_only_on_request(cli, small):
    cli(small, "--total_epochs 1")
    assert "holds no zeros" in cli.refusal("mask a.pth --weights work")
    half = "--weights work --sparsity 0.5"
    assert "is not a mask" in cli.refusal("mask work/Net_model_best.pth.tar", half, "--overwrite")
    cli("mask a.pth --weights work --sparsity 0.1")
    assert "exists already" in cli.refusal("mask a.pth", half)
    cli("mask a.pth", half, "--overwrite")
    assert zeros("a.pth").sum() == PRUNABLE / 2


def test_masks_carry_over_between_strategies_and_dropping_them_warns(cli, small, distilling):
    Path("a.yaml").write_text(
        "stages:\n- {epochs: 1, strategy: Prune, strategy_sparsity: 0.5}\n"
        "- {epochs: 1, strategy: Adversarial, teacher_weights: big, strategy_pairs: 3}\n"
        "- {epochs: 1, strategy: none}"
    )
    screen = cli(small, "--config a.yaml --save work --keep_checkpoints all")
    assert zeros("work/Net_epoch-2.pth.tar").sum() == PRUNABLE / 2
    assert screen.err.count("warning") == 1 and "masks of --strategy Adversarial no" in screen.err


def test_a_pruned_darknet_file_is_a_mask(cli):
    flags = f"{small_darknet()} {SHAPES} --total_epochs 1 --strategy Prune"
    cli(flags, "--strategy_sparsity 0.25 --save first")
    cli("export pruned.weights --weights first")
    cli(flags, "--strategy_mask pruned.weights")
    assert logged(phase="training")[0]["sparsity"] == 0.25


@pytest.mark.parametrize(
    "flags", ["", "--strategy_per_layer", "--strategy_sparsity 0.5", "--gate_optimizer_lr 10"]
)
@pytest.mark.parametrize("target", [0.6, 0.9])
def test_soft_masks_end_at_their_target(cli, small, flags, target):
    cli(small, flags, f"--total_epochs 3 --strategy Prune --strategy_target_sparsity {target}")
    sparsities = [row["sparsity"] for row in logged(phase="training")]
    assert sparsities == sorted(sparsities) and sparsities[0] < sparsities[-1]
    for file in (LATEST, "Net_model_best.pth.tar"):
        assert zeros(f"work/{file}").float().mean() == pytest.approx(target, abs=0.01)


@pytest.mark.parametrize("first", ["target_sparsity: 0.7", "sparsity: 0.7"])
def test_a_later_stage_goes_on_from_the_sparsity_so_far(cli, small, first):
    Path("a.yaml").write_text(
        f"strategy: Prune\nstages:\n- {{epochs: 2, strategy_{first}}}\n"
        "- {epochs: 6, strategy_target_sparsity: 0.8}"
    )
    cli(small, "--config a.yaml --save work")
    sparsities = [row["sparsity"] for row in logged(phase="training")]
    assert sparsities == sorted(sparsities) and sparsities[-1] == pytest.approx(0.8, abs=0.01)


def test_a_target_does_not_empty_a_layer_of_small_weights():
    torch.manual_seed(0)
    tensors = {"small": 1e-4 * torch.randn(10, 10), "large": torch.randn(30, 30)}
    gates = Gates(tensors)
    gates.rank_by_magnitude(tensors)
    gates.shift_to(0.8, {}, per_layer=False)
    assert [int(mask.sum()) for mask in gates.hard_masks().values()] == [5, 195]


def test_weights_of_zero_are_not_all_pruned_at_once():
    tensors = {"zeros": torch.zeros(30, 30), "ones": torch.ones(10, 10)}
    gates = Gates(tensors)
    gates.rank_by_magnitude(tensors)
    gates.shift_to(0.1, {}, per_layer=False)
    assert [int(mask.sum()) for mask in gates.hard_masks().values()] == [800, 100]
