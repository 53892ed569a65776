"""The long recipes, for two steps a stage on generated files."""

import pytest
import torch

import runner
from runner_flow.models import TinyFlow
from support import (
    logged,
    make_chairs,
    make_hd1k,
    make_kitti,
    make_sintel,
    make_things,
    write_frame,
)

SHORT_RUN = "--stage_steps 2 --crop_size 24 32 -b 2 -nw 0 --log_frequency 1 --save work"


@pytest.fixture(autouse=True)
def data(isolated):
    make_chairs("FlyingChairs_release"), make_things(), make_kitti(), make_hd1k()
    make_sintel("MPI-Sintel/flow/training")


def history(model):
    entries = torch.load(f"work/{model}_checkpoint.pth.tar", weights_only=True)["history"]
    return [
        (entry["steps"], *(each["dataset"] for each in (entry, *entry.get("mixed_with", ()))))
        for entry in entries
    ]


def test_raft(cli, signal_at):
    flags = f"--config flow/raft {SHORT_RUN} --model_iterations 2"
    assert cli.attempt(flags, signal_at(5)).status == 143
    cli("--resume work --callback none")
    assert history("RAFT") == [
        (2, "FlyingChairs"),
        (2, "FlyingThingsClean", "FlyingThingsFinal"),
        (2, "FlyingThingsClean", "MpiSintel", "Kitti2015", "HD1K"),
        (2, "Kitti2015"),
    ]
    rates = [row["lr"] for row in logged(phase="training")[::2]]  # each starts a cycle of its own
    assert [rate / rates[0] for rate in rates] == pytest.approx([1, 1.25 / 4, 1.25 / 4, 1 / 4])
    norm = torch.load("work/RAFT_checkpoint.pth.tar", weights_only=True)["state_dict"]
    assert norm["cnet.norm1.num_batches_tracked"] == 2  # frozen after the first stage


def test_flownet2(cli):
    cli("--config flow/flownet2 --no_checkpoints --checkpoint_frequency 0", SHORT_RUN)
    rows = logged(phase="training")
    assert [row["lr"] for row in rows] == [1e-4, 1e-4, 1e-5, 1e-5] and "MultiScale-L2" in rows[0]


@pytest.mark.parametrize(("recipe", "name"), [("tinyflow", "scenes"), ("tinyflow-video", "video")])
def test_tinyflow(cli, recipe, name):
    write_frame("textures/photo.png")
    small = "--crop_size 32 32 -b 2 -nw 0 --validation_n_batches 1 --validation_dataset_size 32 32"
    cli(f"--config flow/{recipe} --total_steps 2 --save work", small)
    stored = torch.load("work/TinyFlow_checkpoint.pth.tar", weights_only=True)
    packaged = runner.load_model(TinyFlow.pretrained[name].path).state_dict()
    assert (stored["history"][-1]["steps"], stored["history"][-1]["dataset"]) == (
        2,
        "SyntheticFlow",
    )
    assert stored["state_dict"].keys() == packaged.keys()


@pytest.mark.parametrize(
    ("recipe", "model", "loss"),
    [
        ("neuflow2", "NeuFlow2 --model_training_iterations 1 1", "Sequence"),
        ("sea-raft", "SEARAFT --model_size S --model_iterations 1", "LaplaceMixture"),
        pytest.param(
            "memfof", "MEMFOF --model_iterations 1", "LaplaceMixture", marks=pytest.mark.slow
        ),
    ],
)
def test_fine_tuning(cli, recipe, model, loss):
    sintel = (
        "--training_dataset_root MPI-Sintel/flow/training --training_dataset_frames1 clean/*/*.png"
    )
    flags = f"--config flow/finetune-{recipe} --model {model} --pretrained false {sintel}"
    small = "--total_steps 3 --crop_size 16 24 -nw 0 --log_frequency 1 --save work"
    cli(
        flags,
        "--training_dataset_flows flow/*/*.flo --no_checkpoints --checkpoint_frequency 0",
        small,
    )
    assert logged(phase="training")[-1]["step"] == 3
    assert logged(phase="training")[-1][loss] > 0 and logged(phase="validation")[-1]["EPE"] > 0
