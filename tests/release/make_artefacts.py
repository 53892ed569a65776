"""Has a release write the files that test_artefacts.py and test_public_api.py hold us to.

    python tests/release/make_artefacts.py f26cb28

It takes that commit's code from git, and writes tests/release/<commit>/. Each job runs twice: once
to its end, for `finished/`, and once until it is stopped, for `stopped/`. Run it once for a new
release, and never again for an old one.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).resolve().parent
#: Checkpoints and indexes store absolute paths, so the jobs run in a folder that says nothing.
WORKING_FOLDER = Path(tempfile.gettempdir(), "runner-release")

STAGES = """\
model: ToyFlow
training_dataset: ToyPairs
validation_dataset: ToyPairs
crop_size: [16, 16]
batch_size: 2
number_workers: 0
validation_frequency: 1
loss: L2Loss
optimizer: {class: AdamW, lr: 0.02}
scheduler: WarmupCosine
callback: {class: EMA, decay: 0.9}
callback2: StopAt
strategy: {class: Prune, sparsity: 0.25}
stages:
  - epochs: 1
  - epochs: 2
    strategy_soft: true
  - steps: 3
    optimizer: {class: SGD, lr: 0.05, momentum: 0.9}
    strategy_soft: false
"""
CFG = """\
[net]
width=32
height=32
[convolutional]
filters=4
size=8
stride=8
activation=mish
[convolutional]
filters=7
activation=linear
[yolo]
anchors=14,14
classes=2
"""
#: Classes in place of names, which f26cb28 stored as module paths.
DISTIL = """\
import sys
import runner
import runner_distill
from runner.builtin import Cyclical
try:
    runner.run(
        model="ToyFlow", model_width=2, training_dataset="ToyPairs", validation_dataset="ToyPairs",
        crop_size=(16, 16), batch_size=2, number_workers=0, total_epochs=3, validation_frequency=1,
        loss="L2Loss", optimizer="SGD", optimizer_lr=0.05, optimizer_momentum=0.9,
        scheduler=Cyclical, callback="StopAt", strategy=runner_distill.Adversarial,
        strategy_pairs="norm", teacher_weights="exported.safetensors", discriminator_width=2,
        d_optimizer="SGD", d_optimizer_lr=0.01, d_optimizer_momentum=0.5, save="distil",
    )
except runner.UserError as error:
    sys.exit(error.exit_status)
"""
SMALL = "-nw 0 --total_epochs 3 --validation_frequency 1 --callback StopAt --optimizer SGD"
CLASSIFY = (
    f"--model ToyClassifier --training_dataset ToyColours --validation_dataset ToyColours {SMALL} "
    "--image_size 8 --crop centre -b 3 --optimizer_lr 0.1 --optimizer_momentum 0.9 --save classify"
)
DETECT = (
    "--model Darknet --model_cfg toy.cfg --training_dataset ToyBoxes --validation_dataset ToyBoxes "
    f"{SMALL} -b 2 --hsv 0 0 0 --scale 0 --optimizer_lr 0.01 --optimizer_momentum 0.9 --save detect"
)
SWEEP = (
    "sweep --model ToyFlow --training_dataset ToyPairs --validation_dataset ToyPairs -b 2 -nw 0 "
    "--crop_size 16 16 --total_epochs 2 --validation_frequency 1 --loss L2Loss --optimizer SGD "
    "--callback StopSweep --vary optimizer_lr=0.1,0.2,0.4 --keep 0 --save sweep"
)
FLOW = "flow frames --model ToyEstimator --warm_start --backward --no_video --output flow"
HOOKS = (
    "--model HookedFlow --weights exported.safetensors --loss HookedLoss --metrics HookedMetric "
    "--strategy HookedStrategy --training_dataset HookedPairs --validation_dataset ToyPairs "
    "-b 4 -nw 0 --total_epochs 1 --save hooked"
)


def main(commit):
    target = HERE / commit
    target.mkdir()
    with tempfile.TemporaryDirectory() as code:
        archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        # Event files and a sweep's journal would name this machine.
        no_host_name = "import socket\nsocket.gethostname = lambda: 'host'\n"
        Path(code, "sitecustomize.py").write_text(no_host_name)
        os.environ["PYTHONPATH"] = os.pathsep.join([code, f"{code}/plugins"])
        os.environ["OMP_NUM_THREADS"] = "1"
        WORKING_FOLDER.mkdir()
        try:
            os.chdir(WORKING_FOLDER)
            listing = subprocess.check_output([sys.executable, HERE / "public_api.py"])
            (target / "public_api.json").write_bytes(listing)
            write_inputs()
            run_to_the_end(target / "finished")
            run_until_stopped(target / "stopped")
        finally:
            shutil.rmtree(WORKING_FOLDER)


def write_inputs():
    Path("plugins").mkdir()
    shutil.copy(HERE / "toy.py", "plugins")
    Path("stages.yaml").write_text(STAGES)
    Path("toy.cfg").write_text(CFG)
    Path("distil.py").write_text(DISTIL)
    Path("frames").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (5, 8, 12, 3), "u1")):
        Image.fromarray(pixels).save(f"frames/{number}.png")


def run_to_the_end(target):
    python("-m runner --config stages.yaml --save stages")
    python("-m runner export exported.safetensors --weights stages")
    python("-m runner mask mask.pth --weights stages --sparsity 0.5")
    python("distil.py")
    for command in (CLASSIFY, DETECT, SWEEP, FLOW, HOOKS):
        python(f"-m runner {command}")
    hooks = sorted(set(Path("hooks.txt").read_text().split()))
    Path("hooks.txt").write_text("\n".join(hooks) + "\n")
    runs = ("stages", "distil", "classify", "detect")
    for run in runs:
        keep(target, f"{run}/*_checkpoint.pth.tar", f"{run}/metrics.jsonl", f"{run}/result.json")
    keep(target, "sweep/trials.csv", "sweep/study.log", "flow/index.json", "flow/*/*.flo")
    keep(target, "hooks.txt", "hooked/metrics.jsonl")
    for folder in (*runs, "sweep", "flow"):
        shutil.rmtree(folder)


def run_until_stopped(target):
    python("-m runner --config stages.yaml --save stages", status=143, TOY_STOP_AT="10")
    python("distil.py", status=143, TOY_STOP_AT="6")
    python(f"-m runner {CLASSIFY}", status=143, TOY_STOP_AT="6")
    python(f"-m runner {DETECT}", status=143, TOY_STOP_AT="6")
    python(f"-m runner {SWEEP} --trials 2", TOY_STOP_RATE="0.2")
    python(f"-m runner {FLOW}", status=130, TOY_STOP_AT="3")
    # One whole run folder; of the others, what a resume reads.
    keep(target, "stages/**/*", "flow/**/*", "frames/*", "exported.safetensors", "mask.pth")
    keep(target, "sweep/study.log", "sweep/*/trial.json")
    for run in ("distil", "classify", "detect", "sweep/*"):
        keep(target, *(f"{run}/{name}" for name in ("*_checkpoint.pth.tar", "*.json*", "*.yaml")))
        keep(target, f"{run}/args.txt")


def python(command, status=0, **environment):
    words = [sys.executable, *command.split()]
    done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")


def keep(target, *patterns):
    for pattern in patterns:
        for path in Path().glob(pattern):
            if path.is_file() and path.name not in (".lock", "curves.png"):
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target / path)


if __name__ == "__main__":
    main(sys.argv[1])
