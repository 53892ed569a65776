"""Test helpers: flags for small runs, generated datasets, and readers for a run's folder."""

import json
import os
import socket
import struct
import subprocess
import sys
import textwrap
import time
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from runner_flow.formats import write_flow

SMALL = "--model TinyFlow --model_levels 2 -b 2 -nw 0 --crop_size 16 24 --total_epochs 1"
SYNTHETIC = (
    "--training_dataset SyntheticFlow --training_dataset_length 6 "
    "--validation_dataset SyntheticFlow --validation_dataset_length 3 "
    "--validation_dataset_size 24 32"
)
QUICK = f"{SMALL} {SYNTHETIC}"
LATEST = "TinyFlow_checkpoint.pth.tar"
BEST = "TinyFlow_model_best.pth.tar"

exports_onnx = pytest.mark.skipif(
    torch.__version__ < "2.10", reason="older tracers fix the batch's size, or cannot export"
)


class Constant(nn.Module):
    """Predicts the same flow everywhere, so that scores can be worked out by hand."""

    size_multiple = 8

    def __init__(self, u: float = 0.0, v: float = 0.0):
        super().__init__()
        self.flow = nn.Parameter(torch.tensor([u, v]))

    def forward(self, frames):
        return self.flow.view(1, 2, 1, 1).expand(len(frames), 2, *frames.shape[-2:])


def write_frame(path, size=(20, 30), seed=0):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def write_flo(path, size=(20, 30), vector=(3.0, 4.0)):
    """Write a .flo file from the format's specification, without the code under test."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    field = np.broadcast_to(np.asarray(vector, "<f4"), (*size, 2))
    path.write_bytes(b"PIEH" + struct.pack("<ii", size[1], size[0]) + field.tobytes())


def make_sintel(
    root="sintel/training", scenes=(("alley", 3), ("cave", 2)), size=(20, 30), flow=True
):
    root = Path(root)
    for scene, frames in scenes:
        for number in range(1, frames + 1):
            for rendering in ("clean", "final"):
                write_frame(root / rendering / scene / f"frame_{number:04d}.png", size, number)
            if flow and number < frames:
                write_flo(root / "flow" / scene / f"frame_{number:04d}.flo", size)
    return root


def make_chairs(root="chairs", numbers=(1, 2, 3), marks="1\n2\n1\n"):
    root = Path(root)
    for number in numbers:
        write_frame(root / "data" / f"{number:05d}_img1.ppm")
        write_frame(root / "data" / f"{number:05d}_img2.ppm")
        write_flo(root / "data" / f"{number:05d}_flow.flo")
    if marks:
        (root / "FlyingChairs_train_val.txt").write_text(marks)
    return root / "data"


def write_truth(path, size=(20, 30), vector=(3.0, 4.0)):
    write_flow(path, np.broadcast_to(np.asarray(vector, "f4"), (*size, 2)).transpose(2, 0, 1))


def make_things(root="FlyingThings3D", flows="optical_flow", ending=".pfm"):
    """Write a FlyingThings3D of three frames a scene, with u = frame number and v = direction."""
    for split, camera, number in product(("TRAIN", "TEST"), ("left", "right"), (6, 7, 8)):
        for name in ("clean", "final"):
            write_frame(f"{root}/frames_{name}pass/{split}/A/0000/{camera}/{number:04d}.png")
        for direction, step in (("Future", 1), ("Past", -1)):
            folder = f"{root}/{flows}/{split}/A/0000/into_{direction.lower()}/{camera}"
            name = f"OpticalFlowInto{direction}_{number:04d}_{camera[0].upper()}{ending}"
            write_truth(f"{folder}/{name}", vector=(number, step))
    return Path(root)


def make_kitti(root="KITTI2015/training", camera="image_2", pairs=2, flow=True):
    """Write a KITTI with ground truth in the lower half, whose first ten columns are occluded."""
    for number in range(pairs):
        size = (20, 30 + number)
        for frame in (10, 11):
            write_frame(f"{root}/{camera}/{number:06d}_{frame}.png", size)
        field = np.full((*size, 2), np.nan)
        if not flow:
            continue
        for name, left in (("flow_noc", 10), ("flow_occ", 0)):
            field[10:, left:] = (3, 4)
            write_truth(f"{root}/{name}/{number:06d}_10.png", size, field)
    return Path(root)


def make_hd1k(root="HD1K"):
    for sequence, frame in product((0, 1), (10, 11, 12)):
        write_frame(f"{root}/hd1k_input/image_2/{sequence:06d}_{frame:04d}.png")
        write_truth(f"{root}/hd1k_flow_gt/flow_occ/{sequence:06d}_{frame:04d}.png")
    return Path(root)


def make_spring(root="spring/train", scenes=("0001", "0045"), truth=(3.0, 4.0)):
    for scene, camera, number in product(scenes, ("left", "right"), (1, 2)):
        write_frame(f"{root}/{scene}/frame_{camera}/frame_{camera}_{number:04d}.png")
        name = f"flow_{'FW' if number == 1 else 'BW'}_{camera}"
        if truth is not None:
            write_truth(f"{root}/{scene}/{name}/{name}_{number:04d}.flo5", (40, 60), truth)
    return Path(root)


def result(folder="work"):
    """Read a run's result.json."""
    return json.loads(Path(folder, "result.json").read_text())


def logged(folder="work", phase=None):
    """Read the rows of a run's metrics.jsonl, optionally of one phase."""
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if phase in (None, row["phase"])]


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def contents(folder):
    """Read the bytes of every file in a folder, by relative path."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def start(flags, **options):
    """Start `runner` in a subprocess."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-m", "runner", *flags.split()], **options)


def wait_for_steps(process, steps, folder="work"):
    deadline = time.monotonic() + 120
    while text_so_far(Path(folder, "metrics.jsonl")).count('"training"') < steps:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def text_so_far(path):
    """Read a file of a running process, which may create it or move it aside at any moment."""
    try:
        return Path(path).read_text()
    except FileNotFoundError:
        return ""


def flow_in(name="Constant_checkpoint.pth.tar"):
    """Read the (u, v) that a checkpoint of `Constant` in ./work predicts."""
    return weights(Path("work", name))["flow"].tolist()


def write_plugin(text, path="plugins/mine.py"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def launch(flags):
    """Start `runner` in two processes under torchrun."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --master_addr 127.0.0.1 --master_port {port}"
    command = [sys.executable, *f"{torchrun} --nproc_per_node 2 -m runner {flags}".split()]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def on_two_ranks(flags):
    """Run `runner` to its end on two ranks, and return its stdout."""
    process = launch(flags)
    try:
        out, err = process.communicate(timeout=180)
    finally:
        process.terminate()  # after a timeout; torchrun then stops its ranks
        process.wait()
    assert process.returncode == 0, err
    return out


def make_classes(root, names, each=2):
    """Write a classification dataset with one folder of images for each class."""
    for name, number in product(names, range(each)):
        write_frame(Path(root, name, f"{number}.png"), seed=[number, *name.encode()])
    return Path(root)


def settle_batch_norms(model, frames):
    """Give BatchNorm the statistics of these frames, or random weights let a deep model blow up."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(frames)
    return model.eval()
