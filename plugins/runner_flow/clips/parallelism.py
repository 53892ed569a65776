"""How many pairs of a clip run at once: as a batch on a GPU, or one on each core of a CPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from runner import hooks_of, warn
from runner_flow.clips.options import Options
from runner_flow.hooks import FlowModelHooks
from runner_flow.inference.estimator import FlowEstimator
from runner_flow.ops.cpu_fastpath import is_unmodified

#: Larger frames are processed without background threads, which would hold more of them.
_MAX_THREADED_PIXELS = 4_000_000
#: More threads than this would mostly wait for Python's global lock.
_MAX_THREADS = 4
_GPU_BATCH_SIZE = 8
#: One thread copies a batch to or from the GPU while the other queues its kernels.
_GPU_WORKERS = 2


@dataclass(frozen=True)
class Parallelism:
    """How a job divides its work.

    Args:
        batch_size: The number of pairs in one call of the model.
        workers: The number of threads that call the model.
        readers: The number of threads that decode frames: 1, or 0 for the calling thread.
        writers: The number of threads that write files, or 0 likewise.
    """

    batch_size: int = 1
    workers: int = 1
    readers: int = 0
    writers: int = 0

    @contextmanager
    def dividing_cores(self) -> Iterator[None]:
        """Give each worker its own part of torch's threads in the block."""
        before = torch.get_num_threads()
        if self.workers > 1:
            torch.set_num_threads(max(before // self.workers, 1))
        try:
            yield
        finally:
            if self.workers > 1:
                torch.set_num_threads(before)


def choose_parallelism(
    estimator: FlowEstimator, size: tuple[int, int], num_pairs: int, options: Options
) -> Parallelism:
    """Choose how to run a clip. This is a fixed rule, so that a resumed job rounds alike."""
    if math.prod(size) > _MAX_THREADED_PIXELS or estimator.tile_for(size):
        _warn_if_lowered(options, 1, "these frames are too large for more")
        return Parallelism()
    if options.warm_start or estimator.earlier_frames:
        _warn_if_lowered(options, 1, "each pair depends on the one before")
        # A warm start reads the previous pair's file, so writing cannot run in the background.
        return Parallelism(readers=1, writers=0 if options.warm_start else 1)

    device = estimator.predictor.device.type
    is_cpu, is_cuda = device == "cpu", device == "cuda"
    is_thread_safe = _is_thread_safe(estimator)
    # Other people's models may keep a state from one pair to the next.
    is_stateless = is_thread_safe or is_unmodified(estimator.predictor.model)
    default_batch_size = _GPU_BATCH_SIZE if is_cuda and is_stateless else 1
    batch_size = min(options.batch_size or default_batch_size, num_pairs)
    workers = 1
    if is_thread_safe and num_pairs > batch_size:
        if is_cpu:
            workers = min(torch.get_num_threads(), _MAX_THREADS)
        elif is_cuda and torch.cuda.device_count() == 1:
            # A new thread would start on GPU 0, and DataParallel's broadcasts are not thread-safe.
            workers = _GPU_WORKERS
    if batch_size * workers > 1:
        fitting = estimator.max_pairs_at_once(size)
        _warn_if_lowered(options, fitting, "no more fit into --memory_budget")
        batch_size = min(batch_size, fitting)
        workers = min(workers, fitting // batch_size)
    return Parallelism(batch_size, workers, 1, workers if is_cpu else _MAX_THREADS)


def _is_thread_safe(estimator: FlowEstimator) -> bool:
    predictor = estimator.predictor
    # On a CPU, --fp16 swaps the model's weights during each call.
    swaps_weights = predictor.settings["fp16"] and predictor.device.type == "cpu"
    return hooks_of(predictor.model, FlowModelHooks).is_thread_safe and not swaps_weights


def _warn_if_lowered(options: Options, batch_size: int, reason: str) -> None:
    if options.batch_size and options.batch_size > batch_size:
        warn(f"--batch_size {options.batch_size} is lowered to {batch_size}, since {reason}")
