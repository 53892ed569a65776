"""Building and checking a run's datasets, and the fallbacks for those not named."""

from pathlib import Path

import pytest
import yaml

from support import LATEST, SMALL, logged, make_chairs, make_sintel, result, write_flo, write_frame

BRIEF = f"{SMALL} --train_n_batches 1 --validation_n_batches 1"


def stored_config(folder="work"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_synthetic_data_is_used_if_no_dataset_is_named(cli):
    assert cli(BRIEF).out.count("is absent: using SyntheticFlow") == 2
    assert (
        stored_config()["training_dataset"]
        == stored_config()["validation_dataset"]
        == "SyntheticFlow"
    )


def test_the_default_folder_is_used_if_it_is_there(cli):
    make_sintel("MPI-Sintel/flow/training")
    assert "absent" not in cli(BRIEF).out
    assert stored_config()["validation_dataset"] == "MpiSintelClean"


def test_sintel_is_validated_on_its_clean_pass(cli):
    root = make_sintel()
    assert f"using MpiSintelClean (root {root})" in cli(BRIEF, "--training_dataset_root", root).out
    assert stored_config()["validation_dataset_root"] == str(root.absolute())


def test_chairs_is_validated_on_its_validation_split(cli):
    cli(BRIEF, "--training_dataset FlyingChairs --training_dataset_root", make_chairs())
    assert stored_config()["validation_dataset_split"] == "validation" and result()["samples"] == 1


@pytest.mark.parametrize(
    ("marks", "more"), [(None, ""), ("1\n2\n1", "--training_dataset_split all")]
)
def test_validation_is_skipped_without_a_held_out_split(cli, marks, more):
    root = make_chairs(marks=marks)
    screen = cli(BRIEF, more, "--training_dataset FlyingChairs --training_dataset_root", root)
    assert "validation is left out" in screen.out and not logged(phase="validation")


def test_validation_data_is_never_trained_on(cli):
    screen = cli("--model TinyFlow -nw 0 --validation_dataset_root", make_sintel())
    assert "training is left out" in screen.out
    assert [row["phase"] for row in logged()] == ["validation"]


def test_named_data_overrides_a_stored_fallback(cli):
    cli(BRIEF)
    cli(f"--evaluate --resume work/{LATEST} --validation_dataset_root", make_sintel())
    assert result("work/evaluation")["metrics"]["zero_flow_EPE"] == 5


def test_a_dataset_slot_accepts_none(cli):
    cli(BRIEF, "--validation_dataset none")
    assert [row["phase"] for row in logged()] == ["training"]
    assert "no data for inference" in cli.refusal("--inference --inference_dataset none")


@pytest.mark.parametrize(
    "flags", ["--training_dataset_root gone", "--training_dataset MpiSintelFinal"]
)
def test_named_data_that_is_missing_is_an_error(cli, flags):
    line = cli.refusal(BRIEF, flags)
    assert "--training_dataset_root: " in line and "does not exist" in line


def test_ground_truth_is_needed_to_train_or_evaluate(cli):
    test_split = make_sintel("sintel/test", flow=False)
    assert "needs ground truth" in cli.refusal(BRIEF, "--training_dataset_root", test_split)
    assert "needs ground truth" in cli.refusal(
        SMALL, "--evaluate --validation_dataset_root", test_split
    )
    screen = cli(
        BRIEF, "--training_dataset_root", make_sintel(), "--validation_dataset_root", test_split
    )
    assert "no ground truth, so validation is left out" in screen.err


def truncate(path):
    path.write_bytes(path.read_bytes()[:-8])


def claim_huge_size(path):
    path.write_bytes(b"PIEH" + b"\xff\xff\xff\x7f" * 2)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("flow/cave/frame_0001.flo", truncate, "too short"),
        ("flow/cave/frame_0001.flo", claim_huge_size, "its header claims"),
        (
            "flow/cave/frame_0001.flo",
            lambda path: write_flo(path, (5, 5)),
            "sizes in a pair differ",
        ),
        ("clean/cave/frame_0002.png", lambda path: write_frame(path, (20, 31)), "is 20×31"),
        ("clean/cave/frame_0002.png", lambda path: path.write_text("<html>"), "not an image"),
    ],
)
def test_a_bad_file_is_found_before_training(cli, file, damage, cause):
    root = make_sintel()
    damage(root / file)
    line = cli.refusal(BRIEF, "--training_dataset_root", root, "--validation_dataset_root", root)
    assert str(root / file) in line and cause in line
    assert not Path("work/metrics.jsonl").exists()


def test_a_crop_larger_than_any_frame_is_found_before_training(cli):
    root = make_sintel()
    make_sintel(scenes=[("small", 2)], size=(10, 30))
    line = cli.refusal(BRIEF, "--training_dataset_root", root)
    assert "--crop_size: 16×24 is larger than" in line and "small/frame_0001.png" in line
    line = cli.refusal("--inference --inference_size 64 64 --inference_dataset_root", root)
    assert "--inference_size: 64×64 is larger than" in line


def test_empty_and_enormous_datasets_are_refused(cli, register):
    def nothing():
        return []

    register("dataset", nothing)
    assert "the dataset is empty" in cli.refusal(BRIEF, "--training_dataset nothing")
    flags = "--training_dataset SyntheticFlow --training_dataset_length"
    assert "over the limit" in cli.refusal(BRIEF, flags, "1e9")
    assert "over the limit" in cli.refusal(BRIEF, flags, "1e30")


def test_a_root_on_the_command_line_must_exist_even_if_unused(cli):
    assert "gone does not exist" in cli.refusal(BRIEF, "--inference_dataset_root gone")


def test_common_mistakes_with_a_folder_of_frames_get_advice(cli):
    write_frame("frames/1.png")
    write_frame("frames/2.png")
    root, chosen = (
        "--model TinyFlow --inference_dataset_root frames",
        "--inference_dataset ImagesFromFolder",
    )
    assert "add --inference" in cli.refusal(root, chosen)
    assert chosen in cli.refusal(root, "--inference")
    assert "no flow is written without --save_flow" in cli(root, chosen, "--inference").err


def test_new_training_data_on_resume_gets_a_matching_validation_set(cli):
    cli(BRIEF)
    cli(
        "--resume --total_epochs 2 --training_dataset MpiSintelFinal --training_dataset_root",
        make_sintel(),
    )
    assert result()["best"]["metrics"]["zero_flow_EPE"] == 5


@pytest.mark.parametrize("flag", ["--total_steps 20", "--optimizer_lr 0.1", "--optimizer SGD"])
def test_training_flags_need_training_data(cli, flag):
    scoring = f"--model TinyFlow -nw 0 --validation_dataset_root {make_sintel()} {flag}"
    assert "is for training, and there is no training data" in cli.refusal(scoring)
    assert not Path("work/result.json").exists()


def test_unused_training_flags_only_warn_if_weights_are_given(cli):
    scoring = f"--model TinyFlow --pretrained -nw 0 --validation_dataset_root {make_sintel()}"
    assert "--total_steps has no effect" in cli(scoring, "--total_steps 20").err
