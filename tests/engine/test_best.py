"""Best scores, best checkpoints and early stopping."""

from pathlib import Path

from support import BEST, QUICK, SMALL, contents, flow_in, logged, make_sintel, result, write_flo


def test_the_best_checkpoint_has_the_best_score_and_evaluate_loads_it(cli, towards_3_4):
    # Steps of 3 px: (3, 3) after the first epoch, then (3, 6).
    cli(
        towards_3_4,
        "--optimizer_lr 6 --total_epochs 2 --train_n_batches 1 --validation_frequency 1",
    )
    assert flow_in("Constant_model_best.pth.tar") == [3, 3] and flow_in() == [3, 6]
    assert (result()["metrics"]["EPE"], result()["best"]["metrics"]["EPE"]) == (2, 1)
    for flags in ("--evaluate", "--evaluate --resume work", "--evaluate --save work"):
        cli(flags)
        assert result("work/evaluation")["metrics"]["EPE"] == 1


def test_early_stop_ends_the_run_after_validations_without_a_new_best(cli, towards_3_4):
    # The EPE goes 1, 2, 1, 2: the flow swings between (3, 3) and (3, 6).
    flags = "--optimizer_lr 6 --train_n_batches 1 --validation_frequency 1 --early_stop 3"
    assert "Stopping early" in cli(towards_3_4, flags).out
    assert (result()["epoch"], result()["best"]["epoch"]) == (4, 1)
    assert "has finished" in cli("--resume").out
    assert "needs validation" in cli.refusal(towards_3_4, flags, "--skip_validation")


def test_each_metric_and_validation_set_has_its_own_best_checkpoint(cli, register, towards_3_4):
    class MeanV:
        higher_is_better = True

        def update(self, prediction, batch):
            self.value = prediction[:, 1].mean().item()

        def compute(self):
            return self.value

    register("metric", MeanV)
    other = make_sintel("other", scenes=[("a", 2)])
    write_flo(other / "flow/a/frame_0001.flo", vector=(3, 7))
    cli(
        towards_3_4,
        "--optimizer_lr 6 --total_epochs 3 --train_n_batches 1 --validation_frequency 1",
        f"--metrics EPE MeanV --validation_dataset2_root {other}",
        "--validation_dataset2 MpiSintelClean",
    )
    # The flow goes (3, 3), (3, 6), (3, 3).
    assert flow_in("Constant_model_best.pth.tar") == [3, 3]
    assert flow_in("Constant_model_best-MeanV.pth.tar") == [3, 6]
    assert flow_in("Constant_model_best-validation2-EPE.pth.tar") == [3, 6]
    assert [row["EPE"] for row in logged(phase="validation2")] == [4, 1, 4]
    assert (result()["metrics"]["EPE"], result()["metrics"]["validation2/EPE"]) == (1, 4)
    assert result()["other_bests"]["validation2/EPE"]["epoch"] == 2
    assert list(Path("work/validation2").glob("events.*"))
    assert "did you mean MeanV?" in cli.refusal("--metrics MeanU")


def test_changed_validation_data_resets_the_best_score(cli):
    cli(QUICK)
    old_best = Path("work", BEST).read_bytes()
    cli("--resume work --total_epochs 2 --validation_dataset_max_motion 200")
    assert result()["best"]["epoch"] == 2
    assert Path("work/previous/1", BEST).read_bytes() == old_best


def test_a_moved_dataset_keeps_the_best_score(cli):
    cli(SMALL, "--training_dataset_root", make_sintel("old"))
    Path("old").rename("new")
    cli("--resume --total_epochs 2 --training_dataset_root new --optimizer_lr 0")
    assert result()["best"]["epoch"] == 1 and not Path("work/previous").exists()


def test_a_different_validation_sample_count_resets_the_best_score(cli):
    cli(QUICK, "--validation_n_batches 1")
    cli("--resume --total_epochs 2 -b 1")
    assert result()["best"]["samples"] == 1 and Path("work/previous/1", BEST).exists()


def test_adding_a_validation_set_keeps_the_best_score_of_the_first(cli):
    cli(QUICK)
    more = "--validation_dataset2 SyntheticFlow --validation_dataset2_length"
    cli("--resume --total_epochs 2 --optimizer_lr 0", more, 1)
    cli("--resume --total_epochs 3", more, 2)
    assert (
        result()["best"]["epoch"] == 1 and result()["other_bests"]["validation2/EPE"]["epoch"] == 3
    )
    assert list(contents("work/previous")) == ["1/TinyFlow_model_best-validation2-EPE.pth.tar"]
