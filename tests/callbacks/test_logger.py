"""`runner.log`, and the engine's own scalars."""

import math
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import runner
from support import Constant, logged, on_two_ranks, write_plugin

RUN = "--task generic --training_dataset Numbers --validation_dataset Numbers --loss MSELoss -nw 0"
RUN += " -b 2 --total_epochs 1 --model Talking"


class Numbers:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([float(index)]), torch.tensor([0.0])


class Sink:
    def __init__(self):
        self.images, self.histograms = [], []

    def image_logged(self, phase, step, name, image):
        self.images.append((phase, step, name, image))

    def histogram_logged(self, phase, step, name, values):
        self.histograms.append((phase, step, name, values.tolist()))


@pytest.fixture
def run_with(cli, register):
    """Return a function that trains a model whose forward pass calls `speak(inputs)`."""

    def run(speak, *flags, command=cli):
        class Talking(nn.Linear):
            def __init__(self):
                super().__init__(1, 1)

            def forward(self, inputs):
                speak(inputs)
                return super().forward(inputs)

        sink = Sink()
        register("model", Talking)
        register("dataset", Numbers)
        runner.register(lambda: sink, kind="callback", name="Sink")
        sink.screen = command(RUN, "--callback Sink", *flags)
        return sink

    return run


def test_scalars_are_averaged_between_logs_and_keep_their_name(run_with):
    seen = []

    def speak(inputs):
        seen.append(inputs.sum().item())
        runner.log("layer 1/sum", inputs.sum())

    run_with(speak, "--log_frequency 2")
    means = [row["layer 1/sum"] for row in logged()]
    assert means == [np.mean(seen[:2]), np.mean(seen[2:4]), 7]
    curve = EventAccumulator("work/train").Reload().Scalars("layer_1/sum")
    assert [(point.step, point.value) for point in curve] == [(2, means[0]), (4, means[1])]


def test_a_value_is_logged_as_it_was_at_the_call_and_from_any_thread(run_with):
    def speak(inputs):
        value = torch.ones(1)
        threads = [
            threading.Thread(target=runner.log, args=("x", v)) for v in (value, 2, True, 8.0)
        ]
        for thread in threads:  # as DataParallel calls its replicas
            thread.start()
        for thread in threads:
            thread.join()
        value += 100

    run_with(speak)
    assert {row["x"] for row in logged()} == {3}


def test_images_and_histograms_are_thinned_in_training(run_with):
    def speak(inputs):
        runner.log("map", torch.full((1, 2, 4), 0.2))
        runner.log("spread", torch.tensor([1.0, 2.0, math.nan]))

    sink = run_with(speak, "--total_epochs 2 --log_image_frequency 3")
    places = [("training", 1), ("training", 3), ("training", 6), ("validation", 8)]
    assert [entry[:2] for entry in sink.images] == places
    assert sink.histograms == [(*place, "spread", [1, 2]) for place in places]
    assert "spread leaves out values that are not finite" in sink.screen.err
    events = EventAccumulator("work/train", {"images": 0, "histograms": 0}).Reload()
    assert [(each.step, each.width) for each in events.Images("map")] == [(1, 4), (3, 4), (6, 4)]
    assert [each.histogram_value.sum for each in events.Histograms("spread")] == [3, 3, 3]


RAMP = np.arange(8).reshape(2, 4)


@pytest.mark.parametrize(
    ("value", "kind", "grey"),
    [
        (torch.tensor(RAMP / 255).expand(3, 2, 4), None, RAMP),
        (np.dstack([RAMP] * 3).astype(np.uint8), None, RAMP),
        (np.dstack([RAMP] * 4).astype(np.uint8), None, RAMP),
        (RAMP.astype(np.uint8), None, (RAMP * 255 / 7).round()),
        (torch.full((3, 2, 4), 200.0), None, np.full((2, 4), 128)),
        (Image.fromarray(RAMP.astype(np.uint8)), None, RAMP),
        (torch.tensor(RAMP > 3), None, 255 * (RAMP > 3)),
        (torch.tensor(RAMP - 9.0).half(), "image", (RAMP * 255 / 7).round()),
        (torch.tensor(RAMP / 255).expand(5, 1, 2, 4), "image", RAMP),
    ],
)
def test_images_come_in_the_usual_layouts(run_with, value, kind, grey):
    sink = run_with(lambda inputs: runner.log("x", value, kind), "--total_steps 1")
    image = sink.images[0][3]
    assert image.dtype == np.uint8 and np.array_equal(image, np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        (["text"], None, "not a str"),
        ([1], "plot", "kind is scalar, image or histogram"),
        ([torch.ones(5, 4, 4)], "image", "1 or 3 channels"),
    ],
)
def test_a_bad_value_is_refused(run_with, cli, values, kind, message):
    sink = run_with(lambda _: [runner.log("x", v, kind) for v in values], command=cli.refusal)
    assert "runner.log('x')" in sink.screen and message in sink.screen


def test_a_name_of_the_run_s_own_is_not_overwritten(run_with):
    sink = run_with(lambda _: [runner.log(name, -1) for name in ("MSELoss", "step", "grad_norm")])
    row = logged()[0]
    assert row["MSELoss"] > 0 and row["step"] == 1 and "so it is logged/step" in sink.screen.err
    assert (
        row["logged/MSELoss"]
        == row["logged/step"]
        == row["logged/grad_norm"]
        == -1
        < row["grad_norm"]
    )


def test_a_callback_can_log_in_any_event(run_with, register):
    class Chatty:
        def run_started(self, run):
            runner.log("size", sum(each.numel() for each in run.model.parameters()))

        def logged(self, record):
            runner.log("root", record.values["MSELoss"] ** 0.5)

        def epoch_finished(self, epoch, seconds):
            runner.log("epochs", epoch)

        def scored(self, result):
            runner.log("count", result["samples"])

    register("callback", Chatty)
    run_with(lambda inputs: None, "--callback2 Chatty")
    *steps, after_epoch, validation, after_validation = logged()
    assert steps[0]["size"] == 2 and len(steps) == 4
    assert all(row["root"] == row["MSELoss"] ** 0.5 for row in [*steps, validation])
    assert after_epoch == {"phase": "training", "epoch": 1, "step": 4, "epochs": 1}
    assert after_validation == {"phase": "validation", "epoch": 1, "step": 4, "count": 8}


def test_outside_a_run_nothing_happens(run_with):
    run_with(lambda inputs: runner.log("x", 1))
    before = Path("work/metrics.jsonl").read_text()
    assert runner.log("x", object()) is None
    assert Path("work/metrics.jsonl").read_text() == before


def test_a_compiled_function_logs_without_a_break_in_its_graph(run_with):
    def speak(inputs):
        runner.log("largest", inputs.max())
        runner.log("two", 2)
        runner.log("image", torch.ones(3, 2, 2))

    sink = run_with(torch.compile(speak, backend="aot_eager", fullgraph=True))
    assert logged(phase="validation")[0]["largest"] == 4 and len(sink.images) == 2
    assert [row["two"] for row in logged()] == [2] * 5


def test_a_teacher_s_values_are_kept_apart(cli, register, towards_3_4):
    class Telling(Constant):
        def forward(self, frames):
            runner.log("u", self.flow[0])
            return super().forward(frames)

    class Both:
        slots = (runner.Slot("teacher", "model", ""),)

        def set_up(self, setup):
            setup.load("teacher")

        def take_step(self, step):
            step.update(lambda batch: (step.run(batch, "teacher"), step.run(batch))[1].losses)

    register("model", Telling)
    register("strategy", Both)
    cli(towards_3_4, "--model Telling --model_u 7 --optimizer_lr 0 --total_steps 1 --save old")
    cli(towards_3_4, "--model Telling --strategy Both --teacher_weights old --total_steps 1")
    assert (logged()[0]["u"], logged()[0]["teacher/u"]) == (0, 7)


@pytest.mark.slow
def test_scalars_are_averaged_over_processes():
    write_plugin("""
        import os, runner
        from torch import nn

        class Ranked(nn.Conv2d):
            size_multiple = 1

            def __init__(self):
                super().__init__(6, 2, 1)

            def forward(self, frames):
                runner.log("rank", int(os.environ["RANK"]))
                runner.log(f"only {os.environ['RANK']}", 5)
                return super().forward(frames.flatten(1, 2) / 255)
    """)
    on_two_ranks("--model Ranked --crop_size 8 8 -b 1 -nw 0 --total_steps 2 --skip_validation")
    assert [(row["rank"], row["only 0"], row["only 1"]) for row in logged()] == [(0.5, 5, 5)] * 2


@pytest.mark.parametrize("flags", ["", "--gradient_clip 0.1", "--fp16 --fp16_scale 64"])
def test_the_gradient_s_norm_is_the_one_before_clipping_and_without_the_scale(
    cli, towards_3_4, flags
):
    cli(towards_3_4, "--total_steps 1", flags)
    row = logged()[0]
    assert row["grad_norm"] == pytest.approx(math.hypot(0.5, 0.5), rel=1e-3)
    assert row.get("loss_scale") == (64 if "fp16" in flags else None)


def test_samples_per_second_is_the_records_samples_over_its_time(cli, register, towards_3_4):
    records = []
    register("callback", type("Keep", (), {"logged": lambda self, record: records.append(record)}))
    cli(towards_3_4, "--total_steps 2 --log_frequency 2 --callback Keep --skip_validation")
    assert logged()[0]["samples_per_second"] == pytest.approx(2 * records[0].speed)
    assert records[0].seconds == pytest.approx(2 / records[0].speed)


def test_sparse_gradients_have_a_norm(cli, register):
    class Table(nn.Embedding):
        def __init__(self):
            super().__init__(8, 1, sparse=True, _weight=torch.ones(8, 1))

        def forward(self, inputs):
            return super().forward(inputs[:, 0].long())

    register("model", Table)
    register("dataset", Numbers)
    cli(RUN, "--model Table --optimizer SparseAdam")
    assert logged()[0]["grad_norm"] == pytest.approx(math.sqrt(2))


def test_values_that_depend_on_the_data_do_not_end_the_run(run_with):
    def speak(inputs):
        for size in (1, 0, 2):
            runner.log("chosen", torch.ones(size))
        runner.log("huge", torch.full((50,), 1e15))

    sink = run_with(speak)
    assert "values of several numbers are left out" in sink.screen.err
    assert logged()[0]["chosen"] == 1 and len(sink.histograms) == 2
