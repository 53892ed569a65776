"""Check `--model ptlflow` against ptlflow itself: the same flow, and training with its own loss.

python benchmarks/ptlflow_adapter.py [NAME ...] [--train NAME ...]

Run it where both are installed, such as in the peers' environment of speed/race.py after
`work/peers/bin/pip install -e .`. The weights are random. The name `all` tries every model.
"""

import argparse
import io
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import ptlflow
import torch

import runner
from runner_flow import FlowEstimator
from runner_flow.datasets import SyntheticFlow

#: Neither side is a multiple of 8, so that each model has to pad or resize.
SIZE = (250, 330)
STEPS = 40


def largest_difference(name: str, folder: Path) -> float:
    """Run a model through ptlflow's own interface and through ours, and compare the flows."""
    frames, _ = SyntheticFlow(size=SIZE, slot="validation_dataset")[0]
    first, second = frames.round().numpy().swapaxes(0, 1)
    torch.manual_seed(0)
    model = ptlflow.get_model(name).eval()
    torch.save({"state_dict": model.state_dict()}, folder / "weights.ckpt")
    flags = {"model_name": name, "weights": folder / "weights.ckpt", "memory_budget": 99}
    ours = FlowEstimator(model="ptlflow", **flags)
    with torch.no_grad():
        bgr = np.stack([frame[::-1] for frame in (*[first] * ours.earlier_frames, first, second)])
        theirs = model({"images": torch.from_numpy(bgr)[None] / 255})["flows"][0, -1].numpy()
    return float(np.abs(ours(first, second) - theirs).max())


def train(name: str, folder: Path) -> list[float]:
    """Train a model on generated scenes, and return each step's loss."""
    data = {"training_dataset": "SyntheticFlow", "crop_size": (128, 128), "batch_size": 2}
    run = {
        "total_steps": STEPS,
        "skip_validation": True,
        "number_workers": 0,
        "save": folder / name,
    }
    runner.run(model="ptlflow", model_name=name, optimizer_lr=2e-4, gradient_clip=1, **data, **run)
    rows = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["rapidflow", "dpflow", "fastflownet"])
    parser.add_argument("--train", nargs="*", default=["rapidflow", "dpflow"])
    options, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        for name in ptlflow.get_model_names() if options.names == ["all"] else options.names:
            try:
                with redirect_stdout(io.StringIO()):
                    difference = largest_difference(name, Path(folder))
                print(f"{name}: the flows differ by at most {difference:.2g} px", flush=True)
                failures += difference != 0
            except Exception as error:  # Some models need a GPU, an extension or a download.
                print(f"{name}: {type(error).__name__}: {error!s:.200}", flush=True)
                failures += 1
        for name in options.train:
            with redirect_stdout(io.StringIO()):
                losses = train(name, Path(folder))
            start, end = np.mean(losses[:10]), np.mean(losses[-10:])
            print(f"{name}: its loss goes from {start:.4g} to {end:.4g} in {len(losses)} steps")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
