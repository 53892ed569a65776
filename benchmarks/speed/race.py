"""Time runner against other libraries (its peers). They take turns, so noise affects all alike.

python benchmarks/speed/race.py [--peers VENV] [--device cuda --precision amp] [RACE ...]

The peers are installed into VENV if it does not exist, which takes some minutes and 6 GB.
"""

import argparse
import json
import platform
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import runner
from runner.runtime.devices import has_bf16_units
from runner_flow.models import MEMFOF, RAFT, SEARAFT, FlowNet2, NeuFlow2, RAFTSmall, TinyFlow

PEERS = ("torch==2.14.1", "torchvision==0.29.1", "ptlflow==0.4.2")
#: The models that get a file of random weights.
MODELS = {
    **{model.__name__: model for model in (FlowNet2, RAFT, RAFTSmall, NeuFlow2, MEMFOF)},
    **{f"SEARAFT_{size}": partial(SEARAFT, size) for size in "SM"},
}
VIDEO_MODES = ("given_scale", "auto_scale", "serial")
CPU_PRECISIONS = ("fp32", "bf16") if has_bf16_units(torch.device("cpu")) else ("fp32",)
#: Each race's functions in contenders.py, with their arguments. Ratios are to the first one.
RACES = {
    "FlowNet2": ("runner_pair FlowNet2", "library_pair FlowNet2", "ptlflow_pair flownet2"),
    "correlation": ("runner_correlation", "naive_correlation"),
    "training": ("runner_step", "ptlflow_step"),
    "RAFTSmall": (
        "runner_pair RAFTSmall",
        "library_pair RAFTSmall",
        "torchvision_pair",
        "ptlflow_pair raft_small",
    ),
    **{
        ours: (f"runner_pair {ours}", f"library_pair {ours}", f"ptlflow_pair {theirs}")
        for ours, theirs in (
            ("NeuFlow2", "neuflow2"),
            ("SEARAFT_S", "sea_raft_s 4"),
            ("SEARAFT_M", "sea_raft_m 4"),
            ("MEMFOF", "memfof 8 3"),
        )
    },
    "TinyFlow": ("runner_pair TinyFlow", "runner_pair RAFTSmall", "opencv_pair"),
    "TinyFlow_video": ("opencv_pairs 1", "opencv_pairs 2", "runner_pairs 1", "runner_pairs 2"),
    "exported": ("runner_pair TinyFlow", "runner_onnx onnxruntime", "runner_onnx openvino"),
    "RAFTSmall_exported": tuple(
        f"{runtime}_raft_small {precision}"
        for precision in CPU_PRECISIONS
        for runtime in ("runner", "openvino")
    ),
    "command": ("opencv_command", "runner_command"),
    "models": tuple(f"runner_pair {name}" for name in ("TinyFlow", *MODELS)),
    "TinyFlow_library": ("library_pair TinyFlow", "library_pair RAFTSmall"),
    "colouring": ("runner_colouring array", "runner_colouring png"),
    "overlap": tuple(f"runner_video {mode}" for mode in VIDEO_MODES),
}
SIZES = ((256, 384), (384, 640), (512, 1024), (768, 1280), (1088, 1920))
CLIP_FRAMES = 132
#: Short races run this many times more rounds.
ROUND_FACTORS = {
    "correlation": 5,
    "colouring": 3,
    "RAFTSmall": 3,
    "TinyFlow": 5,
    "TinyFlow_library": 5,
    "exported": 5,
    "RAFTSmall_exported": 2,
}


@dataclass(frozen=True)
class Timing:
    """One contender's seconds in each round, its peak memory in bytes, and its remarks."""

    seconds: list[float]
    peak: int
    notes: list[str]

    def __str__(self) -> str:
        span = f"{min(self.seconds):.4g} to {max(self.seconds):.4g}"
        median = f"{statistics.median(self.seconds):.4g} s ({span})"
        return ", ".join([median, f"{self.peak / 1e9:.2f} GB", *self.notes])


def peers_python(venv: Path) -> Path:
    """Return the Python of the peers' virtual environment, which is created if necessary."""
    python, marker = venv / "bin" / "python", venv / "installed"
    if not marker.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS], check=True)
        marker.touch()
    return python


def race(names: list[str], options: argparse.Namespace, folder: str, rounds: int) -> list[Timing]:
    """Start one process for each contender, and time them in a shuffled order in each round."""
    script = Path(__file__).with_name("contenders.py")
    with ExitStack() as stack:
        processes = []
        stderr = stack.enter_context(tempfile.TemporaryFile("w+"))

        def read_result(process: Any) -> dict[str, Any]:
            line = process.stdout.readline()
            if not line:
                stderr.seek(0)
                sys.exit(f"{process.args[2]} has failed:\n{stderr.read()[-3000:]}")
            return dict(json.loads(line))

        for name in names:
            is_peer = name.startswith(("ptlflow", "torchvision"))
            python = peers_python(options.peers) if is_peer else sys.executable
            command = [python, script, name, options.device, options.precision, folder]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
            processes.append(stack.enter_context(subprocess.Popen(command, text=True, **pipes)))
            read_result(processes[-1])  # wait until it has warmed up
        turns: list[list[dict[str, Any]]] = [[] for _ in names]
        order = list(zip(processes, turns, strict=True))
        rng = random.Random(0)
        for _ in range(rounds):
            rng.shuffle(order)  # a contender that frees much memory slows the next one
            for process, results in order:
                time.sleep(0.3)  # the previous contender's threads spin for a while
                print(file=process.stdin, flush=True)
                results.append(read_result(process))
    return [
        Timing([turn["seconds"] for turn in results], results[-1]["bytes"], results[-1]["notes"])
        for results in turns
    ]


def print_timings(names: list[str], timings: list[Timing]) -> None:
    for name, timing in zip(names, timings, strict=True):
        ratios = [a / b for a, b in zip(timing.seconds, timings[0].seconds, strict=True)]
        print(f"  {name:<34} {timing}; {statistics.median(ratios):.3f}×", flush=True)


def write_clip(path: Path, source: Path | None) -> None:
    """Write 132 frames of 720p: the start of `source`, or else a pan over a generated scene."""
    if source:
        clip = runner.VideoFrames(source).frames(range(CLIP_FRAMES))
        images = (Image.fromarray(each.pixels.transpose(1, 2, 0)) for each in clip)
    else:
        coarse = np.random.default_rng(0).integers(0, 256, (90, 200, 3), np.uint8)
        scene = Image.fromarray(coarse).resize((1600, 720))
        images = (scene.crop((2 * n, 0, 2 * n + 1280, 720)) for n in range(CLIP_FRAMES))
    frames = ((n / 24, np.asarray(image.resize((1280, 720)))) for n, image in enumerate(images))
    runner.write_mp4(path, frames, 24)


def export(path: Path, *flags: object) -> Path:
    """Export a model for the races' frames, unless an earlier run has. It takes minutes."""
    if not path.exists():
        words = ["export", path, *flags, "--size", 436, 1024]
        subprocess.run([sys.executable, "-m", "runner", *map(str, words)], check=True)
    return path


def prepare_files(title: str, options: argparse.Namespace, folder: str) -> None:
    """Put the footage and the models that a race reads into `folder`."""
    if title in ("TinyFlow_video", "command", "RAFTSmall_exported"):
        write_clip(Path(folder, "clip.mp4"), options.clip)
    if title == "exported":
        graph = export(options.exports / "tinyflow.onnx", "--model", "TinyFlow", "--pretrained")
        shutil.copy(graph, Path(folder, "TinyFlow.onnx"))
    elif title == "RAFTSmall_exported":
        weights = options.raft_small or Path(folder, "RAFTSmall.pth")
        name = "raft_small.onnx" if options.raft_small else "raft_small_random.onnx"
        graph = export(options.exports / name, "--weights", weights)
        shutil.copy(weights, Path(folder, "raft_small.pth"))
        shutil.copy(graph, Path(folder, "raft_small.onnx"))


def time_help(options: argparse.Namespace) -> None:
    """Compare start-up times."""
    commands = {
        "runner --help": [sys.executable, "-m", "runner", "--help"],
        "import ptlflow": [peers_python(options.peers), "-c", "import ptlflow"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for name in [*commands] * options.rounds:
        started = time.perf_counter()
        subprocess.run(commands[name], check=True, capture_output=True)
        seconds[name].append(time.perf_counter() - started)
    for name, times in seconds.items():
        print(f"  {name:<34} {statistics.median(times):.3g} s", flush=True)


def time_sizes(options: argparse.Namespace, folder: str) -> None:
    """Show how time and memory grow with the frame size."""
    for model in ("FlowNet2", "RAFTSmall"):
        for height, width in SIZES:
            (timing,) = race([f"runner_pair {model} {height} {width}"], options, folder, rounds=2)
            megapixels = height * width / 1e6
            per_mp = statistics.median(timing.seconds) / megapixels
            print(f"  {model}, {megapixels:.2f} MP: {timing}; {per_mp:.2f} s/MP", flush=True)


def main() -> None:
    known = [*RACES, "help", "sizes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument("--peers", type=Path, default=Path("work/peers"))
    parser.add_argument("--clip", type=Path, help="footage for the races that read a video")
    parser.add_argument("--exports", type=Path, default=Path("work"), help="keeps the ONNX files")
    parser.add_argument("--raft_small", type=Path, help="trained weights for RAFTSmall_exported")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "amp", "fp16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := {*options.races} - {*known}:
        parser.error(f"no such race: {', '.join(unknown)}")
    hardware = (
        platform.machine()
        if options.device == "cpu"
        else torch.cuda.get_device_name(options.device)
    )
    print(
        f"{hardware}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, build in MODELS.items():
            torch.manual_seed(0)
            torch.save(build().state_dict(), Path(folder, f"{name}.pth"))
        shutil.copy(TinyFlow.pretrained["video"].path, Path(folder, "TinyFlow.pth"))
        for title in options.races or known:
            print(title, flush=True)
            prepare_files(title, options, folder)
            if title == "help":
                time_help(options)
            elif title == "sizes":
                time_sizes(options, folder)
            else:
                names = [*RACES[title]]
                rounds = options.rounds * ROUND_FACTORS.get(title, 1)
                print_timings(names, race(names, options, folder, rounds))


if __name__ == "__main__":
    main()
