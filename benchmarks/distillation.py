"""Measure distillation and pruning: the table in docs/guides/distillation.md.

python benchmarks/distillation.py DATA [classify prune detect finetune flow] [--split choose]

Each row is a `runner sweep` over three seeds, scored at its last step. Choose settings with
`--split choose`, which scores other images than the table does. Finished runs are not repeated.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import runner

Words = list[object]
#: The flags of each row, by its name.
Rows = dict[str, Words]


@dataclass(frozen=True)
class Setup:
    """Where the data is, where the runs go, and which images are scored: choose or report."""

    data: Path
    save: Path
    split: str


def run(*words: object) -> None:
    command = [sys.executable, "-m", "runner", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def train_once(folder: Path, *words: object) -> Path:
    """Train a model that rows start from, or resume it. Return its last checkpoint."""
    run(*words, "--number_workers", 0, "--save", folder, "--resume")
    return next(folder.glob("*_checkpoint.pth.tar"))


def cifar_data(setup: Setup, split: str) -> Words:
    """Return the flags for the CIFAR-10 images, with every other test image as a split."""
    root, folder = setup.data / "classification/cifar10", setup.save / f"cifar10-{split}"
    for image in sorted(root.glob("test/*/*"))[split == "report" :: 2]:
        link = folder / image.parent.name / image.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(image.resolve())
    training = ["--training_dataset", "ImageFolder", "--training_dataset_root", root / "train"]
    return [*training, "--validation_dataset", "ImageFolder", "--validation_dataset_root", folder]


def cifar_student(setup: Setup, epochs: int, recipe: str | None = None) -> Words:
    recipes = ["classify/cifar10", recipe] if recipe else ["classify/cifar10"]
    length = ["--total_epochs", epochs, "--validation_frequency", epochs]
    return ["--config", *recipes, "--model_depth", 8, *length, *cifar_data(setup, setup.split)]


def classify(setup: Setup) -> Rows:
    """A ResNet-8 learns from a resnet18 that is fine-tuned at 64 pixels."""
    fine_tune = ["--config", "classify/finetune", "--image_size", 64, *cifar_data(setup, "choose")]
    weights = train_once(setup.save / "resnet18", *fine_tune)
    print_score(setup, "teacher", "top1", "--weights", weights, *cifar_data(setup, setup.split))
    teacher = ["--teacher_weights", weights]
    features = [*teacher, "--strategy_pairs", "layer2:layer3"]
    return {
        "alone": cifar_student(setup, 30),
        "distill": [*cifar_student(setup, 30), "--strategy", "Distill", *teacher],
        "features": [*cifar_student(setup, 30, "distill/features"), *features],
        "adversarial": [*cifar_student(setup, 30, "distill/adversarial-features"), *features],
    }


def prune(setup: Setup) -> Rows:
    """A trained ResNet-8 loses 80 % of its weights, and trains on."""
    choosing = Setup(setup.data, setup.save, "choose")
    weights = train_once(setup.save / "dense", *cifar_student(choosing, 30))
    print_score(setup, "dense", "top1", "--weights", weights, *cifar_data(setup, setup.split))
    common = [*cifar_student(setup, 15), "--weights", weights, "--strategy", "Prune"]
    return {
        "magnitude": [*common, "--strategy_sparsity", 0.8],
        "soft": [*common, "--strategy_target_sparsity", 0.8],
    }


def detector_rows(setup: Setup, student: Words) -> Rows:
    """Train Yolo-Fastest on coco128 at 192 pixels, alone and with its XL variant as the teacher."""
    coco128 = setup.data / "detection/coco128/data.yaml"
    scored: Words = ["--validation_dataset_root", coco128]
    if setup.split == "report":
        unseen = setup.data / "detection/tiny_coco"
        scored = ["--validation_dataset", "CocoDetection", "--validation_dataset_root", unseen]
    teacher = setup.data / "darknet/yolo-fastest-1.1-xl.weights"
    print_score(setup, "teacher", "mAP50", "--weights", teacher, *scored)
    length = ["--total_epochs", 15, "--validation_frequency", 15]
    alone = [*student, "--image_size", 192, "--training_dataset_root", coco128, *scored, *length]
    return {
        "alone": alone,
        "distill": [*alone, "--strategy", "Distill", "--teacher_weights", teacher],
    }


def detect(setup: Setup) -> Rows:
    """The student has a trained backbone and new heads."""
    weights = runner.load_model(setup.data / "darknet/yolo-fastest-1.1.weights").state_dict()
    heads, backbone = ("layers.120.", "layers.129."), setup.save / "yolo-backbone.pth"
    torch.save({name: w for name, w in weights.items() if not name.startswith(heads)}, backbone)
    model = ["--model", "Darknet", "--model_cfg", setup.data / "darknet/yolo-fastest-1.1.cfg"]
    return detector_rows(setup, [*model, "--part_weights", backbone, "--freeze_batch_norm"])


def finetune(setup: Setup) -> Rows:
    """The student is fully trained on COCO already."""
    weights = setup.data / "darknet/yolo-fastest-1.1.weights"
    return detector_rows(setup, ["--config", "detect/finetune", "--weights", weights])


def flow(setup: Setup) -> Rows:
    """TinyFlow learns from RAFTSmall on the first half of a clip, and is scored on the second."""
    clip, pairs = ("car", 160) if setup.split == "report" else ("bottle", 120)
    flags = {
        "config": "flow/adapt",
        "teacher_weights": setup.data / "weights/raft-small.pth",
        "strategy_cache": setup.save / "teacher_cache",
        "training_dataset_root": setup.data / f"videos/{clip}-detection.mp4",
        "training_dataset_validation_fraction": 0.5,
        "training_dataset_max_pairs": pairs,
        "total_steps": 300,
        "validation_steps": 300,
    }
    words = [word for flag, value in flags.items() for word in (f"--{flag}", value)]
    return {"scenes": [*words, "--pretrained_name", "scenes"], "adapt": words}


#: Each experiment's rows, and the scores to print.
EXPERIMENTS: dict[str, tuple[Callable[[Setup], Rows], tuple[str, ...]]] = {
    "classify": (classify, ("top1",)),
    "prune": (prune, ("top1", "sparsity")),
    "detect": (detect, ("mAP50", "mAP")),
    "finetune": (finetune, ("mAP50", "mAP")),
    "flow": (flow, ("distill_EPE",)),
}


def print_score(setup: Setup, name: str, score: str, *words: object) -> None:
    folder = setup.save / setup.split / f"{name}-{score}"
    run("--evaluate", *words, "--save", folder)
    value = json.loads((folder / "result.json").read_text())["metrics"][score]
    print(f"  {name}: {score} {value:.4g}", flush=True)


def validations(trial: Path) -> list[dict[str, float]]:
    rows = map(json.loads, (trial / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["phase"] == "validation"]


def sweep(folder: Path, words: Words, scores: tuple[str, ...]) -> str:
    """Train with three seeds, and describe the last scores by their mean and standard deviation."""
    run("sweep", *words, "--number_workers", 0, "--vary", "seed=1..3", "--save", folder)
    trials = [validations(trial) for trial in sorted(folder.glob("trial-*"))]
    cells = []
    for score in scores:
        values = [rows[-1][score] for rows in trials]
        cell = f"{score} {statistics.mean(values):.4g} ± {statistics.stdev(values):.2g}"
        cell += f" ({', '.join(f'{value:.4g}' for value in values)})"
        if trials[0][0]["step"] == 0 and score in trials[0][0]:
            cell += f", from {trials[0][0][score]:.4g}"
        cells.append(cell)
    return "; ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with classification/, darknet/, ...")
    parser.add_argument("experiments", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}")
    parser.add_argument("--save", type=Path, default=Path("work/distillation"))
    parser.add_argument("--split", choices=["choose", "report"], default="report")
    options = parser.parse_args()
    if unknown := {*options.experiments} - {*EXPERIMENTS}:
        parser.error(f"no such experiment: {', '.join(unknown)}")
    setup = Setup(options.data.resolve(), options.save.resolve(), options.split)
    setup.save.mkdir(parents=True, exist_ok=True)
    for experiment in options.experiments or EXPERIMENTS:
        make_rows, scores = EXPERIMENTS[experiment]
        print(experiment, flush=True)
        for name, words in make_rows(setup).items():
            folder = setup.save / setup.split / f"{experiment}-{name}"
            print(f"  {name}: {sweep(folder, words, scores)}", flush=True)


if __name__ == "__main__":
    main()
