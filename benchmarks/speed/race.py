"""Time runner beside its peers, in turns, so that a busy machine slows all alike.

python benchmarks/speed/race.py [--peers VENV] [--device cuda --precision amp] [RACE ...]

The peers are installed into VENV if it is not there, which takes some minutes and 6 GB.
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
from pathlib import Path
from typing import Any

import torch

from runner_flow.models import FlowNet2, RAFTSmall, TinyFlow

PEERS = ("torch==2.14.1", "torchvision==0.29.1", "ptlflow==0.4.2")
VIDEO_WAYS = ("given_scale", "own_scale", "in_turn")
#: Functions of contenders.py. Each one's time is also given as a multiple of the first one's.
RACES = {
    "FlowNet2": ("runner_pair FlowNet2", "library_pair FlowNet2", "ptlflow_pair flownet2"),
    "correlation": ("runner_correlation", "bare_correlation"),
    "training": ("runner_step", "ptlflow_step"),
    "RAFTSmall": (
        "runner_pair RAFTSmall",
        "library_pair RAFTSmall",
        "torchvision_pair",
        "ptlflow_pair raft_small",
    ),
    "TinyFlow": ("runner_pair TinyFlow", "runner_pair RAFTSmall", "opencv_pair"),
    "TinyFlow_library": ("library_pair TinyFlow", "library_pair RAFTSmall"),
    "picture": ("runner_picture colours", "runner_picture png"),
    "video": tuple(f"runner_video RAFTSmall {way}" for way in VIDEO_WAYS),
    "overlap": tuple(f"runner_video Elsewhere {way}" for way in VIDEO_WAYS),
}
SIZES = ((256, 384), (384, 640), (512, 1024), (768, 1280), (1088, 1920))
MORE_ROUNDS = {"correlation": 5, "picture": 3, "RAFTSmall": 3, "TinyFlow": 5, "TinyFlow_library": 5}


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak: int

    def __str__(self) -> str:
        span = f"{min(self.seconds):.4g} to {max(self.seconds):.4g}"
        return f"{statistics.median(self.seconds):.4g} s ({span}), {self.peak / 1e9:.2f} GB"


def peers_python(venv: Path) -> Path:
    python, mark = venv / "bin" / "python", venv / "installed"
    if not mark.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS], check=True)
        mark.touch()
    return python


def race(names: list[str], options: argparse.Namespace, folder: str, rounds: int) -> list[Timing]:
    script = Path(__file__).with_name("contenders.py")
    with ExitStack() as running:
        processes, said = [], running.enter_context(tempfile.TemporaryFile("w+"))

        def answer(process: Any) -> dict[str, Any]:
            if not (line := process.stdout.readline()):
                said.seek(0)
                sys.exit(f"{process.args[2]} has failed:\n{said.read()[-3000:]}")
            return dict(json.loads(line))

        for name in names:
            is_peer = name.startswith(("ptlflow", "torchvision"))
            python = peers_python(options.peers) if is_peer else sys.executable
            command = [python, script, name, options.device, options.precision, folder]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": said}
            processes.append(running.enter_context(subprocess.Popen(command, text=True, **pipes)))
            answer(processes[-1])  # it has warmed up
        turns: list[list[dict[str, Any]]] = [[] for _ in names]
        order, shuffle = [*zip(processes, turns, strict=True)], random.Random(0).shuffle
        for _ in range(rounds):
            shuffle(order)  # one that frees much memory slows the next
            for process, own in order:
                time.sleep(0.3)  # the last one's threads spin for a while
                print(file=process.stdin, flush=True)
                own.append(answer(process))
    return [Timing([turn["seconds"] for turn in own], own[-1]["bytes"]) for own in turns]


def show(names: list[str], timings: list[Timing]) -> None:
    for name, timing in zip(names, timings, strict=True):
        ratios = [a / b for a, b in zip(timing.seconds, timings[0].seconds, strict=True)]
        print(f"  {name:<34} {timing}; {statistics.median(ratios):.3f}×", flush=True)


def time_help(options: argparse.Namespace) -> None:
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
    for model in ("FlowNet2", "RAFTSmall"):
        for height, width in SIZES:
            (timing,) = race([f"runner_pair {model} {height} {width}"], options, folder, rounds=2)
            megapixels = height * width / 1e6
            each = statistics.median(timing.seconds) / megapixels
            print(f"  {model}, {megapixels:.2f} MP: {timing}; {each:.2f} s a megapixel", flush=True)


def main() -> None:
    known = [*RACES, "help", "sizes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--peers", type=Path, default=Path("work/peers"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "amp", "fp16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := {*options.races} - {*known}:
        parser.error(f"no such race: {', '.join(unknown)}")
    unit = (
        platform.machine()
        if options.device == "cpu"
        else torch.cuda.get_device_name(options.device)
    )
    print(f"{unit}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        for model in (FlowNet2, RAFTSmall):
            torch.manual_seed(0)
            torch.save(model().state_dict(), Path(folder, f"{model.__name__}.pth"))
        shutil.copy(TinyFlow.pretrained["scenes"].path, Path(folder, "TinyFlow.pth"))
        for title in options.races or known:
            print(title, flush=True)
            if title == "help":
                time_help(options)
            elif title == "sizes":
                time_sizes(options, folder)
            else:
                names = [*RACES[title]]
                rounds = options.rounds * MORE_ROUNDS.get(title, 1)
                show(names, race(names, options, folder, rounds))


if __name__ == "__main__":
    main()
