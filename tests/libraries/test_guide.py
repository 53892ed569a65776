"""Each case of "Bring your own code" trains, validates, and resumes after a kill."""

import csv
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
import webdataset
from huggingface_hub import snapshot_download
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError
from PIL import Image

import runner
from manual import DOCS, follow
from runner_flow.formats import read_flow
from support import launch, logged, make_classes, on_two_ranks, result, same_weights, write_plugin

CIFAR = Path(__file__).resolve().parents[3] / "shared/data/classification/cifar10"
WITNESS = """
    import os, signal

    class Witness:
        '''Notes each batch, and kills the process in the step that KILL_AT names.'''

        def pass_started(self, current):
            self.file = f"{current.phase}-{current.epoch}.txt"

        def batch_finished(self, step, batches, predictions):
            with open(self.file, "a") as file:
                for batch in batches:
                    is_image = getattr(batch.inputs, "shape", ())[1:] == (3, 8, 8)
                    marks = (255 * batch.inputs[:, 0, 0, 0]).round() if is_image else [len(batch)]
                    file.write("".join(f"{int(mark)} " for mark in marks))
            if str(step) == os.environ.get("KILL_AT") and self.file.startswith("training"):
                os.kill(os.getpid(), signal.SIGKILL)
"""
WATCHED = "--callback Witness --checkpoint_frequency 2"


@pytest.fixture
def commands():
    """Write the guide's files, and return its commands by the folder that they save to."""
    write_plugin(WITNESS, "plugins/witness.py")
    by_folder = {}
    for _, *words in follow(DOCS / "guides/bring-your-own-code.md"):
        by_folder.setdefault(Path(words[-1]).name, []).append(" ".join(words))
    return by_folder


def needs_model(name):
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError:
        pytest.skip(f"needs {name} from Hugging Face")


def only_plugins(*names):
    """Remove the guide's other files, whose libraries take seconds to import."""
    for path in Path("plugins").glob("*.py"):
        if path.stem not in (*names, "witness"):
            path.unlink()


def noted(file):
    return [int(word) for word in Path(file).read_text().split()]


def latest(folder):
    return next(Path(folder).glob("*_checkpoint.pth.tar"))


def check_resume(cli, flags, folder, kill_at=3):
    """Kill a run, resume it, and compare it with an unbroken one."""
    command = [sys.executable, "-m", "runner", *f"{flags} {WATCHED}".split()]
    environment = os.environ | {"KILL_AT": str(kill_at)}
    killed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert f"Going on from step {kill_at - 1}" in cli(flags, WATCHED, "--resume").out
    cli(flags, "--save whole")
    assert same_weights(latest("whole"), latest(folder))
    assert result(folder)["metrics"] == result("whole")["metrics"]


def test_a_resnet_from_transformers(cli, commands):
    needs_model("microsoft/resnet-50")
    only_plugins()
    if CIFAR.is_dir():
        Path("cifar10").symlink_to(CIFAR)
    else:
        for split in ("train", "test"):
            make_classes(f"cifar10/{split}", "abcdefghij")
    (command,) = commands["resnet"]
    short = "--image_size 32 -b 4 --total_steps 4 --validation_n_batches 2 -nw 0"
    check_resume(cli, f"{command} {short}", "work/resnet")
    assert result("whole")["samples"] == 8 and "top1" in result("whole")["metrics"]
    assert logged("whole")[0]["lr/resnet"] == pytest.approx(3e-4)


def test_a_language_model_with_its_own_loss_and_a_collator(cli, commands):
    needs_model("distilbert/distilgpt2")
    only_plugins("texts")
    lines = [f"There are {count} cats:{' cat' * count}." for count in range(1, 17)]
    Path("train.txt").write_text("\n".join(lines))
    Path("valid.txt").write_text("\n".join(lines[:4]))
    (command,) = commands["gpt2"]
    # Without AdamW's state, a checkpoint is a third of the size.
    short = "--optimizer SGD --optimizer_lr 1e-3 -b 4 --total_steps 4 --validation_steps 2 -nw 0"
    check_resume(cli, f"{command} {short}", "work/gpt2")
    assert set(noted("training-1.txt")) == {4}  # Whole batches, although the lengths differ.
    first, last = (row["loss"] for row in logged("whole", "validation"))
    assert last < first


def test_a_segmentation_net_with_nested_settings_and_its_sweep(cli, commands):
    only_plugins("segmentation")
    check_resume(cli, f"{commands['segment'][0]} -nw 0", "work/segment")
    model, scores = runner.load_model("whole"), result("whole")["metrics"]
    assert (model.encoder.width, type(model.head[1])) == (24, torch.nn.GELU)
    images = sys.modules["segmentation"].Blobs(seed=1).images
    predicted, truth = model(images).argmax(1), images.argmax(1)
    for label in range(3):
        both, either = (
            (predicted == label) & (truth == label),
            (predicted == label) | (truth == label),
        )
        assert scores[f"JaccardIndex_{label}"] == pytest.approx(
            float(both.sum() / either.sum()), abs=1e-4
        )
    assert scores["JaccardIndex"] > 0.7

    cli(commands["encoders"][0], "-nw 0 --total_epochs 1")
    with Path("work/encoders/trials.csv").open(newline="") as file:
        trials = list(csv.DictReader(file))
    varied = {(trial["model_encoder"], trial["model_config_head_hidden"]) for trial in trials}
    assert varied == {(name, size) for name in ("Conv", "Patch") for size in ("4", "16")}
    assert len({trial["JaccardIndex"] for trial in trials}) == 4


def write_shards(name, sizes):
    """Write shards whose images have the sample's number as their colour."""
    numbers = iter(range(sum(sizes)))
    Path("data").mkdir(exist_ok=True)
    for shard, size in enumerate(sizes):
        with webdataset.TarWriter(f"data/{name}-{shard}.tar") as tar:
            for _, number in zip(range(size), numbers, strict=False):
                image = np.full((8, 8, 3), number, np.uint8)
                tar.write({"__key__": f"{number:04d}", "png": image, "cls": number % 10})


def test_webdataset_shards_on_two_processes_with_two_workers_each(cli, commands, monkeypatch):
    only_plugins("shards")
    write_shards("train", [40, 7, 19, 2, 25])
    write_shards("valid", [21, 4])
    flags = f"{commands['shards'][0].partition('-m runner')[2]} {WATCHED} --validation_frequency 1"
    on_two_ranks(f"{flags} --save whole")
    for epoch in (1, 2):
        assert sorted(noted(f"training-{epoch}.txt")) == list(range(93))
        assert sorted(noted(f"validation-{epoch}.txt")) == list(range(25))

    with monkeypatch.context() as patch:
        patch.setenv("KILL_AT", "3")
        killed = launch(flags)
        assert "SIGKILL" in killed.communicate(timeout=180)[1]
    assert "Going on from step 2" in on_two_ranks(f"{flags} --resume")
    assert same_weights(latest("whole"), latest("work/shards"))

    cli(
        "--evaluate --resume", latest("whole"), "--metrics torchmetrics.Accuracy -nw 0 --save alone"
    )
    assert result("alone")["metrics"] == pytest.approx(result("whole")["metrics"])


def test_a_flow_model_with_two_images_and_an_uncertainty(cli, commands):
    only_plugins("uncertain")
    training, inference = commands["laplace"]
    short = "--total_steps 6 -b 2 -nw 0 --training_dataset SyntheticFlow --validation_n_batches 2"
    short += " --validation_dataset SyntheticFlow --validation_dataset_size 45 67"
    check_resume(cli, f"{training} {short}", "work/laplace")
    assert {"EPE", "LaplaceLoss"} <= result("whole")["metrics"].keys()
    cli(inference)
    stem = "work/laplace/inference/run.epoch-0"
    assert read_flow(f"{stem}-flow-field/000001.flo").shape == (2, 101, 203)
    assert np.load(f"{stem}-output-log_scale/000001.npy").shape == (1, 101, 203)
    assert Image.open(f"{stem}-output-log_scale/000001-vis.png").size == (203, 101)


def run_in_a_kernel(*cells):
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    return "".join(output.get("text") or " ".join(output.get("data", ())) for output in outputs)


def test_objects_from_a_notebook(commands, monkeypatch):
    only_plugins("segmentation")
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    cell = Path("notebook.py").read_text()
    with monkeypatch.context() as patch, pytest.raises(DeadKernelError):
        patch.setenv("KILL_AT", "10")
        run_in_a_kernel(cell.replace("resume=True,", "resume=True, callback='Witness',"))
    checks = "assert result.model is model; torch.save(model.state_dict(), 'resumed.pth')"
    output = run_in_a_kernel(cell, checks)
    assert "Going on from step 8" in output and "The loss fell from" in output
    assert "application/vnd.jupyter.widget-view" in output and "\r" not in output  # the bars

    Path("work").rename("killed")
    sys.path.insert(0, "")
    unbroken = runpy.run_path("notebook.py")
    resumed = torch.load("resumed.pth")
    torch.testing.assert_close(resumed, unbroken["model"].state_dict(), rtol=0, atol=0)
    assert (
        len(unbroken["losses"]) == 40 and unbroken["result"].metrics["MulticlassJaccardIndex"] > 0.7
    )
