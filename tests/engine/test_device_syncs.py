"""Training steps must not make the CPU wait for the GPU, as reading a tensor's value does."""

import traceback
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import runner
from runner.engine import trainer
from support import logged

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


class Noting(torch.nn.Linear):
    """Logs its step's number, and gives NaN in the step `diverges`."""

    def __init__(self, diverges: int = 0):
        super().__init__(1, 1)
        self.step, self.diverges = 0, diverges

    def forward(self, inputs):
        self.step += 1
        if self.weight.isnan().any():
            raise ValueError("as a loss that checks its inputs would")
        self.events.append(f"forward {self.step}")
        runner.log("number", inputs.new_full((), self.step))
        runner.log("spread", inputs.new_full((5,), self.step))
        return super().forward(inputs) * (torch.nan if self.step == self.diverges else 1)


class Ones:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.ones(1), torch.ones(1)


@pytest.fixture
def noting(register, monkeypatch):
    events = []

    class Events:
        def batch_finished(self, step, batches, predictions):
            events.append(f"finished {step}")

        def logged(self, record):
            events.append(f"logged {record.step}")

        def histogram_logged(self, phase, step, name, values):
            events.append(f"histogram {values[0]:.0f} at {step}")

    for kind, component in (("model", Noting), ("dataset", Ones), ("callback", Events)):
        register(kind, component)
    monkeypatch.setattr(Noting, "events", events, raising=False)
    flags = "--task generic --model Noting --loss MSELoss --training_dataset Ones --callback Events"
    return f"{flags} -b 1 -nw 0 --total_epochs 1 --skip_validation --log_image_frequency 1"


@pytest.fixture(params=["cpu", pytest.param("0", marks=pytest.mark.gpu)])
def logging_late(request, monkeypatch):
    """The flags of a run that logs as on a GPU."""
    if request.param == "cpu":
        monkeypatch.setattr(trainer, "_is_asynchronous", lambda devices: True)
    return f"--devices {request.param}"


def test_a_gpu_has_the_next_step_queued_before_the_log_waits(cli, noting, logging_late):
    cli(noting, logging_late, "--checkpoint_frequency 3")
    assert [event for event in Noting.events if "histogram" not in event] == [
        *("forward 1", "finished 1"),
        *("forward 2", "logged 1", "finished 2"),
        *("forward 3", "logged 2", "finished 3", "logged 3"),  # before the checkpoint
        *("forward 4", "finished 4"),
        *("forward 5", "logged 4", "finished 5", "logged 5"),
    ]


def test_values_that_are_read_late_keep_their_steps(cli, noting, logging_late, monkeypatch):
    cli(noting, logging_late, "--save late")
    histograms = [event for event in Noting.events if "histogram" in event]
    assert histograms == [f"histogram {step} at {step}" for step in range(1, 6)]
    monkeypatch.setattr(trainer, "_is_asynchronous", lambda devices: False)
    cli(noting, logging_late, "--save prompt")
    late, prompt = (
        [[row[name] for name in ("step", "number", "MSELoss", "grad_norm")] for row in logged(run)]
        for run in ("late", "prompt")
    )
    assert late == prompt and [row[:2] for row in late] == [[n, n] for n in range(1, 6)]


def test_a_nan_that_is_read_late_stops_the_run_before_it_saves(cli, noting, logging_late):
    screen = cli.attempt(noting, logging_late, "--model_diverges 2 --checkpoint_frequency 3")
    assert "not finite at step 2" in screen.err and not list(Path("work").glob("*.pth.tar"))
