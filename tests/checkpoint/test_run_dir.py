import errno
import shutil
from itertools import count
from pathlib import Path

import pytest
import yaml

from runner_flow.models import TinyFlow
from support import BEST, LATEST, QUICK, contents, result, same_weights, write_frame

INFER = "--inference --resume work --save_flow --inference_dataset SyntheticFlow -nw 0"


@pytest.mark.draws
def test_files_in_a_run_folder(cli):
    cli(QUICK)
    names = {path.name for path in Path("work").glob("[!.]*")}
    records = {"args.txt", "config.yaml", "log.txt", "metrics.jsonl", "result.json"}
    records.add("curves.png")
    assert names == {
        "provenance",
        *records,
        "train",
        "validation",
        LATEST,
        BEST,
        "TinyFlow_train-checkpoint.pth.tar",
    }
    assert "batch_size: 2\n" in Path("work/args.txt").read_text()
    assert "save" not in yaml.safe_load(Path("work/config.yaml").read_text())
    assert (result()["format"], result()["samples"]) == (1, 3)


def test_a_new_run_moves_the_earlier_one_s_own_files_and_no_others(cli):
    cli(QUICK)
    cli("--evaluate")
    cli(INFER, "--inference_n_batches 1")
    earlier = contents("work")
    cli(QUICK, "--save work/nested")
    for name in ("notes.txt", "train/1.png", "inference/mine.py", "FlowNet2_checkpoint.pth.tar"):
        Path("work", name).write_text("mine")
    others = {name: data for name, data in contents("work").items() if name not in earlier}

    assert "moved to work/previous/1" in cli(QUICK, "--seed 2").out
    assert contents("work/previous/1") == earlier
    assert others.items() <= contents("work").items()
    assert "moved to work/previous/2" in cli(QUICK).out


def test_the_earlier_run_s_checkpoints_move_whatever_its_model(cli, register):
    register("model", type("Other", (TinyFlow,), {}))
    cli(QUICK)
    cli(QUICK, "--model Other")
    assert Path("work/previous/1", LATEST).exists() and not Path("work", LATEST).exists()


def test_weights_from_the_folder_itself_are_read_before_they_move(cli):
    cli(QUICK)
    cli(QUICK, f"--weights work/{BEST}")
    stored = yaml.safe_load(Path("work/config.yaml").read_text())
    assert stored["weights"] == str(Path("work/previous/1", BEST).absolute())


def test_resuming_an_older_checkpoint_keeps_the_later_one(cli):
    cli(QUICK)
    shutil.copy(f"work/{LATEST}", "work/epoch1.pth")
    cli("--resume work --total_epochs 3")
    later = Path("work", LATEST).read_bytes()
    cli("--resume work/epoch1.pth --total_epochs 2")
    assert Path("work/previous/1", LATEST).read_bytes() == later


def test_bad_input_moves_nothing(cli):
    cli(QUICK)
    before = contents("work")
    cli.refusal(QUICK, "--optimizer_lr -1")
    cli.refusal(QUICK, "--weights work/none.pth")
    assert contents("work") == before


def test_evaluation_and_inference_leave_the_training_records_intact(cli):
    cli(QUICK)
    before = contents("work")
    cli("--evaluate")
    cli(INFER, "--inference_n_batches 1")
    after = contents("work")
    assert before.items() <= after.items()
    assert {Path(name).parts[0] for name in after.keys() - before.keys()} == {
        "evaluation",
        "inference",
    }


def test_a_second_inference_neither_overwrites_nor_mixes(cli):
    cli(QUICK)
    cli(INFER, "--inference_n_batches 2")
    first = contents("work/inference")
    cli(INFER, "--inference_n_batches 1")
    assert contents("work/inference/previous/1") == first
    assert len(list(Path("work/inference/run.epoch-0-flow-field").glob("*.flo"))) == 1


def test_old_images_do_not_stay_beside_new_flow(cli):
    cli(QUICK)
    cli(INFER, "--inference_n_batches 1 --inference_visualize")
    cli(INFER, "--inference_n_batches 1")
    assert [path.parts[2] for path in Path("work").rglob("*-vis.png")] == ["previous"]


def test_another_start_epoch_is_a_new_run(cli):
    cli(QUICK, "--total_epochs 2")
    earlier = contents("work")
    cli("--resume work --start_epoch 2")
    assert contents("work/previous/1") == earlier


def test_a_user_s_file_in_the_way_is_kept(cli):
    Path("config.yaml").write_text("mine")
    assert "Files that this run would overwrite moved to" in cli(QUICK, "--save .").out
    assert Path("previous/1/config.yaml").read_text() == "mine"


def test_save_must_be_a_folder(cli):
    write_frame("a.png")
    assert "this is a file" in cli.refusal(QUICK, "--save a.png")
    assert "cannot write a.png/b" in cli.refusal(QUICK, "--save a.png/b")


def test_a_run_whose_folder_was_moved_leaves_the_new_run_there_alone(cli, register):
    class Mover:
        def logged(self, record):
            if (record.phase, record.step) == ("training", 2):
                Path("work").rename("work_old")
                shutil.copytree("other", "work")

    register("callback", Mover)
    cli(QUICK, "--seed 2 --save other")
    cli(QUICK, "--total_epochs 2 --save whole")
    screen = cli.attempt(QUICK, "--total_epochs 2 --callback Mover")
    assert contents("work") == contents("other")
    assert screen.status == 1 and "work was moved or deleted" in screen.err
    (rescued,) = Path().glob("work-rescued-*")
    assert f"--resume {rescued.absolute()}" in screen.err
    cli("--resume", rescued)
    assert same_weights(f"whole/{LATEST}", rescued / LATEST)


@pytest.mark.parametrize("moved", [1, 4, 7])
def test_a_kill_while_an_earlier_run_moves_aside_does_not_split_it(cli, monkeypatch, moved):
    cli(QUICK)
    earlier, rename, calls = contents("work"), Path.rename, count()

    def killed_midway(path, target):
        if "previous" in str(target) and next(calls) == moved:
            raise SystemExit
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "rename", killed_midway)
        cli(QUICK, "--seed 2")
    cli(QUICK, "--seed 2")
    assert [path.name for path in Path("work/previous").iterdir()] == ["1"]
    assert contents("work/previous/1") == earlier


def test_a_file_system_without_locks_gets_a_warning(cli, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert "this file system has no locks" in cli(QUICK).err
    assert Path("work", LATEST).exists()
