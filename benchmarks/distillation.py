"""Yolo-Fastest 1.1 from random weights, with its XL as a teacher and without.

python benchmarks/distillation.py DARKNET_FOLDER COCO128 UNSEEN_COCO --save work/distillation

All students take as many steps, two at a time on a thread each. The first is killed once in each
stage and resumed. UNSEEN_COCO is a set in COCO's layout that none of them is trained on.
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


def start(*words: object) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "runner", *map(str, words)]
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL)


def finish(*words: object) -> None:
    if start(*words).wait():
        sys.exit("a run has failed")


def train(folder: Path, settings: dict[str, object], kills: list[int]) -> float:
    """Returns the minutes. `kills` are the epochs in which the run gets SIGKILL."""
    config, metrics = folder.with_suffix(".json"), folder / "metrics.jsonl"
    with atomic_write(config) as file:
        file.write(json.dumps(settings, default=str).encode())
    words, started = ("--config", config, "--save", folder, "--resume"), time.monotonic()
    for epoch in kills:
        process = start(*words)
        while not (metrics.exists() and f'"epoch": {epoch},' in metrics.read_text()):
            if process.poll() is not None:
                sys.exit(f"the run ended before epoch {epoch}")
            time.sleep(0.5)
        process.kill()
        process.wait()
    finish(*words)
    return (time.monotonic() - started) / 60


def scores(weights: Path, given: argparse.Namespace) -> str:
    sets = {
        "trained on": ("YoloDataset", given.coco128 / "images/train2017"),
        "unseen": ("CocoDetection", given.unseen),
    }
    cells = []
    for name, (kind, root) in sets.items():
        data = ("--validation_dataset", kind, "--validation_dataset_root", root)
        view = ("--image_size", given.size, "--resize", "letterbox")
        folder = given.save / "scores"
        finish("--evaluate", "--weights", weights, *view, *data, "--save", folder)
        found = json.loads((folder / "result.json").read_text())["metrics"]
        cells.append(f"{name}: mAP50 {found['mAP50']:.4f}, mAP {found['mAP']:.4f}")
    return "; ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("darknet", "coco128", "unseen"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--save", type=Path, default=Path("work/distillation"))
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, nargs=2, default=(40, 120))
    given = parser.parse_args()
    teacher, (first, second) = given.darknet / "yolo-fastest-1.1-xl.weights", given.epochs
    common = {
        "model": "Darknet",
        "model_cfg": given.darknet / "yolo-fastest-1.1.cfg",
        "training_dataset_root": given.coco128,
        "image_size": given.size,
        "resize": "letterbox",
        "optimizer_lr": 5e-3,
        "validation_frequency": 10,
        "number_workers": 0,
    }
    taught = {
        "strategy": "Adversarial",
        "teacher_weights": teacher,
        "strategy_pairs": [33, 80, 119, 128],
        "stages": [
            {"epochs": first},
            {"epochs": second, "strategy_feature_weight": 0, "strategy_task_weight": 1}
            | {"scheduler": "BiasWarmup"},
        ],
    }
    runs = {
        "taught": (common | taught, [first // 2, first + second // 2]),
        "mimicking": (common | taught | {"strategy_mimic_weight": 10}, []),
        "alone": (common | {"total_epochs": first + second}, []),
    }
    with ThreadPoolExecutor(2) as pool:
        minutes = {name: pool.submit(train, given.save / name, *run) for name, run in runs.items()}
    print(f"teacher: {scores(teacher, given)}")
    for name, taken in minutes.items():
        last = given.save / name / "Darknet_checkpoint.pth.tar"
        print(f"{name}, {taken.result():.0f} minutes: {scores(last, given)}")


if __name__ == "__main__":
    main()
