"""Train Yolo-Fastest 1.1 from scratch, with and without its XL variant as a teacher.

python benchmarks/distillation.py DARKNET_FOLDER COCO128 UNSEEN_COCO --save work/distillation

All students train for the same number of steps, two at a time, on one thread each. The first is
killed once in each stage and resumed. UNSEEN_COCO is a COCO-format set that none is trained on.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runner import atomic_write

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


def start(*arguments: object) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "runner", *map(str, arguments)]
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL)


def run_to_end(*arguments: object) -> None:
    if start(*arguments).wait():
        sys.exit("a run has failed")


def train(folder: Path, settings: dict[str, object], kill_epochs: list[int]) -> float:
    """Train one student and return the minutes taken. It gets SIGKILL in each of `kill_epochs`."""
    config, metrics = folder.with_suffix(".json"), folder / "metrics.jsonl"
    with atomic_write(config) as file:
        file.write(json.dumps(settings, default=str).encode())
    arguments, started = ("--config", config, "--save", folder, "--resume"), time.monotonic()
    for epoch in kill_epochs:
        process = start(*arguments)
        while not (metrics.exists() and f'"epoch": {epoch},' in metrics.read_text()):
            if process.poll() is not None:
                sys.exit(f"the run ended before epoch {epoch}")
            time.sleep(0.5)
        process.kill()
        process.wait()
    run_to_end(*arguments)
    return (time.monotonic() - started) / 60


def scores(weights: Path, args: argparse.Namespace) -> str:
    """Evaluate weights on the training set and the unseen set, and format their mAP."""
    sets = {
        "trained on": ("YoloDataset", args.coco128 / "images/train2017"),
        "unseen": ("CocoDetection", args.unseen),
    }
    cells = []
    for name, (kind, root) in sets.items():
        data = ("--validation_dataset", kind, "--validation_dataset_root", root)
        sizing = ("--image_size", args.size, "--resize", "letterbox")
        folder = args.save / "scores"
        run_to_end("--evaluate", "--weights", weights, *sizing, *data, "--save", folder)
        metrics = json.loads((folder / "result.json").read_text())["metrics"]
        cells.append(f"{name}: mAP50 {metrics['mAP50']:.4f}, mAP {metrics['mAP']:.4f}")
    return "; ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("darknet", "coco128", "unseen"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--save", type=Path, default=Path("work/distillation"))
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, nargs=2, default=(40, 120))
    args = parser.parse_args()
    teacher, (feature_epochs, task_epochs) = (
        args.darknet / "yolo-fastest-1.1-xl.weights",
        args.epochs,
    )
    common = {
        "model": "Darknet",
        "model_cfg": args.darknet / "yolo-fastest-1.1.cfg",
        "training_dataset_root": args.coco128,
        "image_size": args.size,
        "resize": "letterbox",
        "optimizer_lr": 5e-3,
        "validation_frequency": 10,
        "number_workers": 0,
    }
    distillation = {
        "strategy": "Adversarial",
        "teacher_weights": teacher,
        "strategy_pairs": [33, 80, 119, 128],
        "stages": [
            {"epochs": feature_epochs},
            {"epochs": task_epochs, "strategy_feature_weight": 0, "strategy_task_weight": 1}
            | {"scheduler": "BiasWarmup"},
        ],
    }
    runs = {
        "taught": (common | distillation, [feature_epochs // 2, feature_epochs + task_epochs // 2]),
        "mimicking": (common | distillation | {"strategy_mimic_weight": 10}, []),
        "alone": (common | {"total_epochs": feature_epochs + task_epochs}, []),
    }
    with ThreadPoolExecutor(2) as pool:
        minutes = {name: pool.submit(train, args.save / name, *run) for name, run in runs.items()}
    print(f"teacher: {scores(teacher, args)}")
    for name, future in minutes.items():
        last = args.save / name / "Darknet_checkpoint.pth.tar"
        print(f"{name}, {future.result():.0f} minutes: {scores(last, args)}")


if __name__ == "__main__":
    main()
