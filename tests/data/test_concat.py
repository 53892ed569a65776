"""Training on several datasets at once."""

import os
from collections import Counter

import pytest

from support import LATEST, SMALL, make_kitti, make_sintel, same_weights


@pytest.fixture
def mixed():
    return (
        f"{SMALL} --training_dataset_root {make_sintel()} --training_dataset2 Kitti2015 "
        f"--training_dataset2_root {make_kitti()} --training_dataset2_replicates 3 "
        "--skip_validation"
    )


def test_an_epoch_mixes_the_datasets_in_proportion_to_their_sizes(cli, register, mixed):
    seen = []

    class Watch:
        def batch_finished(self, step, batches, predictions):
            seen.extend(bool(mask.all()) for batch in batches for mask in batch.extras["valid"])

    register("callback", Watch)
    screen = cli(mixed, "-b 3 --callback Watch --training_dataset2_colour 0.1")
    assert "Mixture: 9 samples; 33.3% MpiSintelFinal, 66.7% Kitti2015" in screen.out
    assert Counter(seen) == {True: 3, False: 6} and seen != sorted(seen, reverse=True)
    output = cli("inspect work").out
    assert " and 6 samples of Kitti2015 (" in output and "replicates 3, colour 0.1)" in output


def test_a_run_on_mixed_datasets_resumes_exactly(cli, mixed, signal_at):
    cli(mixed, "--save whole")
    assert cli.attempt(mixed, signal_at(2)).status == 143
    cli("--resume work --callback none")
    assert same_weights(f"work/{LATEST}", f"whole/{LATEST}")
    assert cli("inspect work").out.count(" steps on ") == 1


def test_an_error_names_the_slot_of_the_failing_dataset(cli, mixed):
    assert "--training_dataset2_root" in cli.refusal(mixed, "--training_dataset2_root absent")
    assert "name both" in cli.refusal(SMALL, "--training_dataset2 SyntheticFlow")
    os.truncate("KITTI2015/training/flow_occ/000001_10.png", 60)
    assert "--training_dataset2 Kitti2015: " in cli.refusal(mixed, "-b 3")
