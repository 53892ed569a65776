"""Run the GPU tests, and take the speed figures of a GPU. `make gpu` runs this.

python benchmarks/speed/gpu.py [--device cpu] [PART ...]

The most valuable parts come first, and each result is printed at once. Nothing is downloaded, so
all models but TinyFlow have random weights. `--device cpu` is a rehearsal on tiny inputs.
"""

import argparse
import io
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import runner
from runner.cli import main as runner_command
from runner.runtime.allocator import tune_allocator
from runner_flow import FlowEstimator
from runner_flow.formats import write_flow

ROOT = Path(__file__).parents[2]
#: Each model's flags, and the loss that it trains with.
MODELS: dict[str, tuple[dict[str, Any], str]] = {
    "TinyFlow": ({"pretrained": True}, "RobustLoss"),
    "RAFT": ({"pretrained": False, "model_iterations": 12}, "SequenceLoss"),
    "NeuFlow2": ({"pretrained": False}, "SequenceLoss"),
    "FlowNet2": ({"pretrained": False}, "L1Loss"),
}
PRECISIONS: dict[str, dict[str, Any]] = {
    "fp32": {},
    "--amp bf16": {"amp": "bf16"},
    "--fp16": {"fp16": True},
}
WARMUP = 3
#: A label, and a function that measures something and describes the result.
Measurement = tuple[str, Callable[[], str]]


@dataclass(frozen=True)
class Workload:
    """The device, and the sizes of the work."""

    device: str
    video: tuple[int, int] = (1080, 1920)
    video_pairs: int = 100
    pair: tuple[int, int] = (436, 1024)
    crop: tuple[int, int] = (320, 448)
    batch_size: int = 8
    repeats: int = 10

    @property
    def devices(self) -> str | int:
        """The device as runner's --devices."""
        return "cpu" if self.device == "cpu" else torch.device(self.device).index or 0

    def now(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def time(self, work: Callable[[], Any]) -> str:
        """Describe the median time of a function, after a warm-up."""
        times = [self.now()]
        for _ in range(WARMUP + self.repeats):
            work()
            times.append(self.now())
        return median_interval(times[WARMUP:])


REHEARSAL = Workload("cpu", (128, 192), 4, (128, 128), (128, 128), 2, 1)


def median_interval(times: list[float]) -> str:
    return f"{1000 * statistics.median(b - a for a, b in pairwise(times)):.1f} ms"


def random_images(count: int, height: int, width: int) -> torch.Tensor:
    """Return smooth random RGB images with values from 0 to 255."""
    coarse = 255 * torch.rand(count, 3, height // 8, width // 8)
    return F.interpolate(coarse, (height, width), mode="bilinear")


def python(*arguments: Any) -> str:
    """Run Python, and return the last three lines that it prints."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return "; ".join(result.stdout.splitlines()[-3:])


def tests(work: Workload, folder: Path) -> Iterator[Measurement]:
    flags = ["-m", "gpu", "--quiet", "--tb", "short", "--numprocesses", 2]
    # The other files import libraries that a GPU machine may lack.
    files = [path for path in ROOT.glob("tests/**/test_*.py") if b"mark.gpu" in path.read_bytes()]
    yield "pytest", partial(python, "-m", "pytest", *flags, *files)


def video(work: Workload, folder: Path) -> Iterator[Measurement]:
    """Time the whole `runner flow` command with TinyFlow, on a clip of a camera pan."""
    (height, width), pairs = work.video, work.video_pairs
    scene = random_images(1, height, width + 2 * pairs)[0].permute(1, 2, 0).byte().numpy()
    frames = ((n / 24, scene[:, 2 * n : 2 * n + width]) for n in range(pairs + 1))
    runner.write_mp4(folder / "clip.mp4", frames, 24)

    def run(flags: str) -> str:
        with tempfile.TemporaryDirectory(dir=folder) as output:
            words = ["flow", folder / "clip.mp4", "--output", output, "--devices", work.devices]
            started = time.perf_counter()
            if runner_command([*map(str, words), *flags.split()]):
                raise RuntimeError("runner flow has failed")
            return f"{pairs / (time.perf_counter() - started):.1f} pairs/s"

    with silenced():
        run("--stop 3")  # CUDA's start is not counted.
    yield "flow files only", partial(run, "--no_images --no_video")
    yield "flow files, images and video", partial(run, "")


def inference(work: Workload, folder: Path) -> Iterator[Measurement]:
    """Time one pair, from arrays on the host to an array on the host."""
    frames = random_images(2, *work.pair).numpy()

    def ours(model: str, flags: dict[str, Any]) -> str:
        estimator = FlowEstimator(model=model, devices=work.devices, memory_budget=999, **flags)
        return work.time(lambda: estimator.outputs(frames))

    def torchvisions(amp: bool) -> str:
        from torchvision.models.optical_flow import raft_large

        model = raft_large().to(work.device).eval()

        def estimate() -> Any:
            images = torch.from_numpy(frames).to(work.device) / 127.5 - 1
            images = F.pad(images, (0, 0, 0, -work.pair[0] % 8), mode="replicate")
            with torch.no_grad(), torch.autocast(images.device.type, torch.bfloat16, amp):
                return model(*images[:, None], num_flow_updates=12)[-1].cpu()

        return work.time(estimate)

    for model, (flags, _) in MODELS.items():
        for name, precision in PRECISIONS.items():
            yield f"{model}, {name}", partial(ours, model, flags | precision)
        if model == "RAFT":
            yield from with_torchvision(torchvisions)


def with_torchvision(measure: Callable[[bool], str]) -> Iterator[Measurement]:
    if find_spec("torchvision"):
        yield "torchvision's RAFT, fp32", partial(measure, False)
        yield "torchvision's RAFT, autocast bf16", partial(measure, True)


class ResidentBatch:
    """A dataset whose one batch stays on the device, so that loading is not timed."""

    def __init__(self, crop_size: tuple[int, int]) -> None:
        self.item = random_images(2, *crop_size).transpose(0, 1), torch.ones(2, *crop_size)

    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.item

    def batch_maker(self, device: torch.device) -> Callable[[list[int], list[int]], runner.Sample]:
        frames, flow = (each.to(device) for each in self.item)

        def make(indices: list[int], seeds: list[int]) -> runner.Sample:
            inputs, target = (torch.stack([each] * len(indices)) for each in (frames, flow))
            return runner.Sample(inputs, target, {"valid": target[:, 0].isfinite()})

        return make


def train(work: Workload, folder: Path, steps: int, **flags: Any) -> tuple[list[float], float]:
    """Train, and return the time at the end of each timed step, and the seconds spent loading."""
    times, waits = [], []

    class Clock:
        def logged(self, record: Any) -> None:
            times.append(work.now())
            waits.append(record.values["load"])

    runner.run(
        callback=Clock,
        total_steps=WARMUP + steps,
        batch_size=work.batch_size,
        crop_size=work.crop,
        optimizer_lr=1e-5,
        validation_dataset=None,
        no_checkpoints=True,
        devices=work.devices,
        save=tempfile.mkdtemp(dir=folder),
        **flags,
    )
    return times[WARMUP - 1 :], sum(waits[WARMUP:])


def training(work: Workload, folder: Path) -> Iterator[Measurement]:
    """Time one step of a real run with Adam."""

    def ours(**flags: Any) -> str:
        times, _ = train(work, folder, work.repeats, training_dataset=ResidentBatch, **flags)
        return median_interval(times)

    def torchvisions(amp: bool) -> str:
        from torchvision.models.optical_flow import raft_large

        model = raft_large().to(work.device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-5)
        images = random_images(2 * work.batch_size, *work.crop).to(work.device) / 127.5 - 1

        def step() -> None:
            optimizer.zero_grad()
            with torch.autocast(images.device.type, torch.bfloat16, amp):
                flows = model(*images.chunk(2), num_flow_updates=12)
            losses = [0.8**n * (flow - 1).abs().mean() for n, flow in enumerate(flows[::-1])]
            torch.stack(losses).sum().backward()
            optimizer.step()

        return work.time(step)

    for model, (flags, loss) in MODELS.items():
        for name, precision in PRECISIONS.items():
            yield f"{model}, {name}", partial(ours, model=model, loss=loss, **flags, **precision)
        if model == "RAFT":
            yield from with_torchvision(torchvisions)


def engine(work: Workload, folder: Path) -> Iterator[Measurement]:
    flags = ["--device", work.device, "--turns", 2 * work.repeats]
    yield "beside a bare loop", partial(python, "benchmarks/speed/engine.py", *flags)


def loader(work: Workload, folder: Path) -> Iterator[Measurement]:
    """Measure how long a fast model waits for files like FlyingChairs', which are in the cache."""
    root = folder / "chairs"
    root.mkdir()
    for number in range(1, 33):
        for name, image in zip(("img1", "img2"), random_images(2, 384, 512), strict=True):
            pixels = image.permute(1, 2, 0).byte().numpy()
            Image.fromarray(pixels).save(root / f"{number:05}_{name}.ppm")
        write_flow(root / f"{number:05}_flow.flo", np.ones((2, 384, 512), np.float32))

    def measure() -> str:
        data = {"training_dataset_root": root, "training_dataset_replicates": 100}
        flags = {"model": "FlowNet2S", "loss": "MultiScale", "training_dataset": "FlyingChairs"}
        times, wait = train(work, folder, 10 * work.repeats, **flags, **data)
        return f"{median_interval(times)} a step, {wait / (times[-1] - times[0]):.1%} of it waiting"

    yield "FlowNet2S with the default workers", measure


PARTS = {each.__name__: each for each in (tests, video, inference, training, engine, loader)}


@contextmanager
def silenced() -> Iterator[None]:
    """Hide what the block prints, unless it fails."""
    screen = io.StringIO()
    try:
        with redirect_stdout(screen), redirect_stderr(screen):
            yield
    except Exception:
        print(screen.getvalue()[-2000:])
        raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if unknown := {*options.parts} - {*PARTS}:
        parser.error(f"no such part: {', '.join(unknown)}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu is a rehearsal")
    work = REHEARSAL if options.device == "cpu" else Workload(options.device)
    hardware = "CPU" if work.device == "cpu" else torch.cuda.get_device_name(work.device)
    print(f"{hardware}, torch {torch.__version__}, {work}")
    tune_allocator()  # as the `runner` command does
    started, failures = time.perf_counter(), 0
    for part in options.parts or PARTS:
        print(f"{part} (after {time.perf_counter() - started:.0f} s)", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for label, measure in PARTS[part](work, Path(folder)):
                try:
                    with silenced():
                        result = measure()
                except Exception:  # The other figures are still worth taking.
                    result, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
                print(f"  {label:<36} {result}", flush=True)
    sys.exit(f"{failures} failed" if failures else 0)


if __name__ == "__main__":
    main()
