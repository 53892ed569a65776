"""The workloads that race.py times. Each process sets one up, and runs it for each line of stdin.

This file runs under our Python or under the peers', so each library is imported where it is used.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stdout
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

NAME, DEVICE, PRECISION, WEIGHTS = sys.argv[1:5]
if NAME.startswith(("runner", "naive")):
    from runner.runtime.allocator import tune_allocator

    tune_allocator()  # as the `runner` command does

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402

SINTEL = (436, 1024)
CROP, BATCH = (256, 256), 4
VIDEO_PAIRS, MODEL_SECONDS = 20, 0.5
RESULTS = sys.stdout
#: Remarks to print beside the timing.
NOTES: list[str] = []
Work = Callable[[], Any]


def take_turn(started: float | None) -> float:
    """Report the last turn's time and peak memory, wait for the next, and return its start."""
    if DEVICE != "cpu":
        torch.cuda.synchronize()
    seconds = None if started is None else time.perf_counter() - started
    # getrusage would include the parent's memory at the time of the fork.
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if DEVICE != "cpu":
        peak = torch.cuda.max_memory_allocated()
    print(json.dumps({"seconds": seconds, "bytes": peak, "notes": NOTES}), file=RESULTS, flush=True)
    if not sys.stdin.readline():
        sys.exit()
    return time.perf_counter()


def random_images(*shape: int) -> torch.Tensor:
    """Return smooth random images with values from 0 to 1."""
    *leading, height, width = shape
    coarse = torch.rand(1, torch.Size(leading).numel(), height // 8, width // 8)
    return F.interpolate(coarse, (height, width), mode="bilinear").view(shape)


def runner_flags() -> dict[str, Any]:
    """Return runner's flags for the chosen device and precision."""
    precision = {"fp32": {}, "amp": {"amp": "fp16"}, "fp16": {"fp16": True}}[PRECISION]
    return {"devices": "cpu" if DEVICE == "cpu" else torch.device(DEVICE).index or 0, **precision}


def peer_precision() -> Any:
    """Return the context that a peer runs in: autocast, for both kinds of half precision."""
    return nullcontext() if PRECISION == "fp32" else torch.autocast(DEVICE, torch.float16)


def runner_pair(model: str, height: int = SINTEL[0], width: int = SINTEL[1]) -> Work:
    """Set up `FlowEstimator` on one pair, from arrays to an array, with weights from a file."""
    from runner_flow import FlowEstimator

    weights = Path(WEIGHTS, f"{model}.pth")
    budget = {"memory_budget": 99} if model == "FlowNet2" else {}  # whole frames at any size
    estimator = FlowEstimator(weights=weights, **runner_flags(), **budget)
    count = 2 + estimator.earlier_frames
    frames = (255 * random_images(count, 3, int(height), int(width))).numpy()
    return lambda: estimator.outputs(frames)


#: The same workload as in a user's own program, where the allocator is not tuned.
library_pair = runner_pair


def ptlflow_pair(name: str, iterations: int = 12, frames: int = 2) -> Work:
    import ptlflow

    if name == "memfof":  # By default it downloads its backbone's weights.
        model = ptlflow.get_model_reference(name)(backbone_weights=None)
    else:
        model = ptlflow.get_model(name)
    model = model.to(DEVICE).eval()
    model.iters = int(iterations)  # NeuFlow v2 ignores it, and runs 1 + 8 as ours does.
    images = random_images(1, int(frames), 3, *SINTEL)

    def work() -> Any:
        with torch.no_grad(), peer_precision():
            return model({"images": images.to(DEVICE)})["flows"].cpu()

    return work


def torchvision_pair() -> Work:
    from torchvision.models.optical_flow import raft_small

    model = raft_small().to(DEVICE).eval()
    images = 2 * random_images(2, 1, 3, 440, SINTEL[1]) - 1  # it needs multiples of 8

    def work() -> Any:
        with torch.no_grad(), peer_precision():
            return model(*images.to(DEVICE), num_flow_updates=12)[-1].cpu()

    return work


def opencv_pair() -> Work:
    """Set up OpenCV's DIS with the preset "medium", on an image and a shifted copy."""
    import cv2

    scene = (255 * random_images(SINTEL[0] + 4, SINTEL[1] + 8)).byte().numpy()
    pair = scene[4:, 8:].copy(), scene[:-4, :-8].copy()
    method = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return lambda: method.calc(*pair, None)


def runner_onnx(backend: str) -> Work:
    """Set up the exported TinyFlow like `runner_pair`, and check that its flow is PyTorch's."""
    from runner_flow import FlowEstimator

    estimator = FlowEstimator(weights=Path(WEIGHTS, "TinyFlow.onnx"), model_backend=backend)
    scene = (255 * random_images(3, SINTEL[0] + 4, SINTEL[1] + 8)).numpy()
    frames = scene[:, 4:, 8:].copy(), scene[:, :-4, :-8].copy()
    difference = abs(estimator.estimate(*frames) - FlowEstimator().estimate(*frames)).mean()
    if not difference < 0.001:
        sys.exit(f"{backend} is {difference} px off")
    return lambda: estimator.outputs(frames)


def raft_small(runtime: str, precision: str) -> Work:
    """Set up RAFTSmall on a pair of the clip, and note its distance from fp32."""
    import numpy as np

    from runner_flow import FlowEstimator

    weights = Path(WEIGHTS, "raft_small.pth")
    frames = [frame.transpose(2, 0, 1).astype(np.float32) for frame in clip_frames()[:2]]
    if runtime == "runner":
        estimator = FlowEstimator(weights=weights, amp="bf16" if precision == "bf16" else None)
        work = partial(estimator.estimate, *frames)
    else:
        work = openvino_flow(weights.with_suffix(".onnx"), np.stack(frames, 1), precision)
    distance = np.hypot(*(work() - FlowEstimator(weights=weights).estimate(*frames))).mean()
    NOTES.append(f"{distance:.4f} px from fp32")
    return work


runner_raft_small = partial(raft_small, "runner")
openvino_raft_small = partial(raft_small, "openvino")


def openvino_flow(graph: Path, frames: Any, precision: str) -> Work:
    """Set up OpenVINO itself on an exported model, since runner's backend has no bf16."""
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # It sends statistics.
    import openvino

    core = openvino.Core()
    model = core.read_model(graph)
    model.reshape([1, *frames.shape])
    hint = {"INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision]}
    compiled = core.compile_model(model, "CPU", hint)
    return lambda: compiled(frames[None])[0][0]


def clip_frames() -> list[Any]:
    """Return the frames of 20 pairs from the middle of race.py's clip, as 436×1024×3 arrays."""
    import cv2

    capture = cv2.VideoCapture(str(Path(WEIGHTS, "clip.mp4")))
    frames = [cv2.resize(capture.read()[1], SINTEL[::-1]) for _ in range(61 + VIDEO_PAIRS)]
    return [cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) for frame in frames[60:]]


def runner_pairs(workers: str) -> Work:
    """Set up TinyFlow on a video's pairs as `runner flow` runs it, but without any files."""
    from runner import threaded_map
    from runner_flow import FlowEstimator
    from runner_flow.clips.parallelism import Parallelism

    estimator = FlowEstimator(**runner_flags())
    pairs = list(pairwise(frame.transpose(2, 0, 1) for frame in clip_frames()))

    def work() -> None:
        with estimator.cache_features(), Parallelism(workers=int(workers)).dividing_cores():
            list(threaded_map(estimator.outputs, pairs, int(workers)))

    return work


def opencv_pairs(workers: str) -> Work:
    """Set up DIS on the same pairs: with its own threads, or on a pair in each of several."""
    import cv2

    pairs = list(pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in clip_frames()))
    count = int(workers)
    cv2.setNumThreads(max(cv2.getNumThreads() // count, 1))

    def run_share(index: int) -> None:
        method = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        for pair in pairs[index::count]:
            method.calc(*pair, None)

    def work() -> None:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(run_share, range(count)))

    return work


def whole_command(*words: Any) -> Work:
    """Set up a Python command, start-up included. Its last argument is a new output folder."""

    def work() -> None:
        with tempfile.TemporaryDirectory(dir=WEIGHTS) as folder:
            subprocess.run([sys.executable, *words, folder], check=True, capture_output=True)

    return work


def runner_command() -> Work:
    return whole_command("-m", "runner", "flow", Path(WEIGHTS, "clip.mp4"), "--output")


def opencv_command() -> Work:
    return whole_command(Path(__file__).with_name("dis_script.py"), Path(WEIGHTS, "clip.mp4"))


def runner_correlation() -> Work:
    from runner_flow.ops import correlate

    first, second = torch.randn(2, 1, 256, 56, 128, device=DEVICE)
    return torch.no_grad()(lambda: correlate(first, second, 10, 2))


def naive_correlation() -> Work:
    """Set up the naive correlation: a loop over the 441 shifts."""
    first, second = torch.randn(2, 1, 256, 56, 128, device=DEVICE)

    def work() -> Any:
        padded, starts = F.pad(second, (20,) * 4), range(0, 41, 2)
        shifted = (padded[..., y : y + 56, x : x + 128] for y in starts for x in starts)
        return torch.stack([(first * other).mean(1) for other in shifted], 1)

    return work


class RepeatedPair:
    """A dataset of one pair in memory, so that data loading is not part of the comparison."""

    def __init__(self, height: int, width: int) -> None:
        self.item = 255 * random_images(3, 2, height, width), 5 * random_images(2, height, width)

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.item


def runner_step() -> None:
    """Train FlowNet2C in a real run, which waits for its turn after each step."""
    import runner

    class Turns:
        started: float | None = None

        def batch_finished(self, step: int, batches: Any, predictions: Any) -> None:
            self.started = take_turn(self.started)

    data = {"training_dataset_height": CROP[0], "training_dataset_width": CROP[1]}
    flags = {"model": "FlowNet2C", "loss": "MultiScale", "batch_size": BATCH, "crop_size": CROP}
    with tempfile.TemporaryDirectory() as folder:
        training_only = {"validation_dataset": None, "number_workers": 0, "save": folder}
        runner.run(
            callback=Turns,
            training_dataset=RepeatedPair,
            optimizer_lr=1e-4,
            **training_only,
            **data,
            **flags,
            **runner_flags(),
        )


def ptlflow_step() -> Work:
    import ptlflow

    model = ptlflow.get_model("flownetc").to(DEVICE).train()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    scaler = torch.amp.GradScaler(DEVICE, enabled=PRECISION != "fp32")
    batch = {
        "images": random_images(BATCH, 2, 3, *CROP),
        "flows": 5 * random_images(BATCH, 1, 2, *CROP),
    }

    def work() -> None:
        inputs = {name: tensor.to(DEVICE) for name, tensor in batch.items()}
        optimizer.zero_grad()
        with peer_precision():
            loss = model.loss_fn(model(inputs), inputs)
        scaler.scale(loss["loss"] if isinstance(loss, dict) else loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return work


def runner_colouring(output: str) -> Work:
    """Set up the colouring of a 1080p flow. If `output` is "png", the image is also written."""
    from runner_flow.formats import write_image
    from runner_flow.viz.colours import colour_flow

    flow = F.interpolate(torch.randn(1, 2, 17, 30), (1080, 1920), mode="bicubic")[0]
    flow = (10 * flow + 0.05 * torch.randn_like(flow)).numpy()
    if output == "png":
        return lambda: write_image(Path(WEIGHTS, "flow.png"), colour_flow(flow, 25))
    return lambda: colour_flow(flow, 25)


class SleepingModel(torch.nn.Module):
    """A model that sleeps, and so leaves the CPU free as a model on a GPU does."""

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        if frames.shape[-1] > 1000:  # not on the small frames that measure its memory
            time.sleep(MODEL_SECONDS)
        return (frames[:, :2, 0] - 128) / 8


def runner_video(mode: str) -> Work:
    """Set up the whole `runner flow` command with a sleeping model, on a 1080p camera pan."""
    import runner
    from runner import write_mp4
    from runner.cli import main as command
    from runner_flow.clips import parallelism

    runner.register(SleepingModel, kind="model")
    if mode == "serial":
        parallelism._MAX_THREADED_PIXELS = 0
    folder = Path(tempfile.mkdtemp(dir=WEIGHTS))
    scene = (255 * random_images(3, 1080, 2000)).permute(1, 2, 0).byte().numpy()
    frames = ((n / 24, scene[:, 2 * n : 2 * n + 1920]) for n in range(VIDEO_PAIRS + 1))
    write_mp4(folder / "clip.mp4", frames, 24)
    argv = ["flow", folder / "clip.mp4", "--output", folder / "out", "--overwrite"]
    if mode != "auto_scale":
        argv += ["--max_flow", 20]
    argv += ["--model", "SleepingModel"]

    def work() -> None:
        if command([*map(str, argv), "--devices", str(runner_flags()["devices"])]):
            sys.exit(1)

    return work


def main() -> None:
    torch.manual_seed(0)
    name, *arguments = NAME.split()
    with redirect_stdout(sys.stderr):
        work = globals()[name](*arguments)
        work()  # warm up
        started = None
        while True:
            started = take_turn(started)
            work()


if __name__ == "__main__":
    main()
