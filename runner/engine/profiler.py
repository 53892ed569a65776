"""`--profile`: where a training step's time goes."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from torch import profiler

from runner.console import console, notice, show_result
from runner.engine.context import TrainingContext
from runner.engine.step import TrainingStep
from runner.storage.files import writing_to

_WARM_UP_STEPS = 2
_TIMED_STEPS = 8
_TRACED_STEPS = 2


def profile(context: TrainingContext) -> None:
    """Time a few training steps by phase, then trace some more with torch's profiler."""
    loader = context.train_loader
    steps = (batches for epoch in count(1) for batches in loader.steps(epoch))
    numbers = count(1)
    seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timer(name: str) -> Iterator[None]:
        start = time.perf_counter()
        with profiler.record_function(name):
            yield
            context.devices.synchronize()  # Else GPU time would count in a later phase.
        seconds[name] += time.perf_counter() - start

    def take_steps(number: int) -> None:
        for _ in range(number):
            with timer("loading"):
                batches = next(steps)
            with timer("step"):
                TrainingStep(context, batches, next(numbers), timer=timer).execute()

    context.set_train_mode()
    take_steps(_WARM_UP_STEPS)
    seconds.clear()
    take_steps(_TIMED_STEPS)  # without the tracer, which slows small operations down
    total = seconds["loading"] + seconds["step"]
    seconds["update"] = seconds["step"] - seconds["forward"] - seconds["backward"]
    with console.section(f"One step, as the mean of {_TIMED_STEPS}", timed=False, is_result=True):
        for name in ("loading", "forward", "backward", "update"):
            mean = 1000 * seconds[name] / _TIMED_STEPS
            show_result(f"{name:<9}{mean:10.1f} ms{seconds[name] / total:6.0%}")
        rate = loader.sampler.per_step * _TIMED_STEPS / total
        show_result(
            f"{'total':<9}{1000 * total / _TIMED_STEPS:10.1f} ms, {rate:.1f} samples a second"
        )

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the tracer prints its own progress
    with profiler.profile(acc_events=True) as tracer:
        take_steps(_TRACED_STEPS)
    if context.devices.world.is_main_process:
        trace = context.run_dir.records / "trace.json"
        with writing_to(trace):
            tracer.export_chrome_trace(str(trace))
        notice(f"{trace} traces {_TRACED_STEPS} more steps; Perfetto or chrome://tracing opens it")
