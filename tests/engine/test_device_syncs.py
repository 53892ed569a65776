"""Training steps must not make the CPU wait for the GPU, as reading a tensor's value does."""

import traceback

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import runner

SYNCING_OPS = (
    "_local_scalar_dense",
    "lift_fresh",
    "nonzero",
    "masked_select",
    "equal",
    "is_nonzero",
)
# Data loading normally happens in workers, and Adam keeps its step count on the CPU.
CPU_ONLY_CODE = ("torch/optim/", "torch/utils/data/")
RUN = "-b 1 -nw 0 --crop_size 64 64 --total_steps 4 --log_frequency 4 --skip_validation"
RUN += " --no_checkpoints"
FLOW = [
    "--model TinyFlow --model_levels 2 --loss MultiScale",
    "--model RAFTSmall --model_iterations 2 --gradient_clip 1 --accumulate 2 --callback2 EMA",
    "--model TinyFlow --model_levels 2 --loss PhotometricLoss",
]


class SyncRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        by_mask = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        if name in SYNCING_OPS or by_mask:
            stack = traceback.extract_stack()
            if not any(part in frame.filename for frame in stack for part in CPU_ONLY_CODE):
                self.found.append((name, [f"{f.name}:{f.lineno}" for f in stack[-5:-1]]))
        return func(*args, **kwargs or {})


def wrap_third_step(register, enter, leave):
    class Watch:
        def weights_updated(self, weights):
            runner.log("a weight", next(iter(weights.values())).mean())

        def batch_finished(self, step, batches, predictions):
            if step in (2, 3):
                (enter if step == 2 else leave)()

    register("callback", Watch)
    return "--training_dataset SyntheticFlow --callback Watch"


@pytest.mark.parametrize("flags", [*FLOW, f"{FLOW[2]} --amp fp16"])
def test_only_loss_scaling_syncs_the_device_between_logs(cli, register, flags):
    syncs = SyncRecorder()
    watch = wrap_third_step(register, syncs.__enter__, lambda: syncs.__exit__(*[None] * 3))
    cli(RUN, flags, watch, "--devices cpu")
    assert bool(syncs.found) == ("fp16" in flags), syncs.found


@pytest.mark.gpu
@pytest.mark.parametrize("flags", FLOW)
def test_no_cuda_sync_happens_between_logs(cli, register, flags):
    mode = torch.cuda.set_sync_debug_mode
    watch = wrap_third_step(register, lambda: mode("error"), lambda: mode("default"))
    try:
        screen = cli.attempt(RUN, flags, watch, "--devices 0")
    finally:
        mode("default")
    assert screen.status == 0
