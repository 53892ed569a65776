"""What all trackers share, against a server in memory. tests/libraries has the real ones."""

import shutil
import sys
import threading
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from runner.trackers.base import Tracker
from runner.trackers.mlflow import _valid_name
from runner.trackers.outbox import Outbox
from support import LATEST, QUICK, contents, logged, result

RUN = f"{QUICK} --callback Memory"


class Server:
    def __init__(self):
        self.runs = defaultdict(lambda: defaultdict(list))
        self.endings, self.failures, self.answers = [], 0, threading.Event()
        self.answers.set()

    def request(self):
        self.answers.wait()
        if self.failures:
            self.failures -= 1
            raise ConnectionError("no route")

    def curve(self, name):
        (run,) = self.runs.values()
        return run[name]


@pytest.fixture
def server(register):
    server = Server()

    class Memory(Tracker):
        title, key = "Memory", "memory"

        def __init__(self, timeout: float = 120):
            super().__init__(timeout)

        def connect(self):
            self.curves = server.runs[self.outbox.run_id]
            return "in memory"

        def send_points(self, points):
            server.request()
            for point in points:
                self.curves[point.name].append((point.step, point.value))

        def send_image(self, name, step, image):
            server.request()
            self.curves[name].append((step, image.shape))

        def finish(self, scores, status):
            server.endings.append((status, {point.name: point.value for point in scores}))

    register("callback", Memory)
    yield server
    server.answers.set()
    join_senders()


def join_senders():
    for thread in threading.enumerate():
        if thread.name == "memory":
            thread.join()


def training_curve():
    return [(row["step"], row["L1"]) for row in logged(phase="training")]


def test_it_gets_curves_images_and_final_scores(cli, server):
    assert "Memory: in memory" in cli(RUN).out
    score = result()["metrics"]["EPE"]
    assert server.curve("L1") == training_curve() and server.curve("validation/EPE") == [(3, score)]
    assert server.curve("validation sample 0/frame") == [(3, (24, 32, 3))]
    ((status, scores),) = server.endings
    assert (status, scores["best/EPE"], scores["last/EPE"]) == ("finished", score, score)
    assert not Path("work/.unsent-memory").exists()


def test_steps_that_a_resume_repeats_are_sent_once_and_a_new_run_is_another(cli, server):
    cli(RUN)
    shutil.copy(f"work/{LATEST}", "epoch1.pth")
    cli("--resume --total_epochs 2")
    shutil.move("epoch1.pth", f"work/{LATEST}")  # as if killed before the second was saved
    cli("--resume --total_epochs 3")
    assert server.curve("L1") == training_curve() and len(training_curve()) == 9
    assert [step for step, _ in server.curve("validation sample 0/frame")] == [3, 6, 9]
    cli(RUN)
    assert len(server.runs) == 2


def test_an_outage_warns_and_a_resume_sends_the_rest(cli, server):
    server.failures = 10**6
    screen = cli(RUN)
    assert screen.err.count("cannot send to Memory (no route)") == 1
    assert "`runner --resume work` sends the rest" in screen.err
    server.failures = 0
    assert not cli("--resume work").err
    assert server.curve("L1") == training_curve() and server.curve("training sample 0/frame")
    assert {"evaluation/EPE", "best/EPE", "last/EPE"} < server.endings[-1][1].keys()


def test_a_server_that_hangs_does_not_hold_the_run_up(cli, server):
    server.answers.clear()
    screen = cli(RUN, "--callback_timeout 0.01")
    assert "has not received all of the run" in screen.err and len(training_curve()) == 3
    before = contents("work")
    server.answers.set()
    join_senders()
    assert contents("work") == before


def test_a_stopped_run_says_so(cli, server, signal_at):
    assert cli.attempt(QUICK, signal_at(2), "--callback2 Memory").status == 143
    assert server.endings == [("stopped", {})] and len(server.curve("L1")) == 2
    cli("--evaluate --resume work --callback Memory --worst_pairs 0")
    assert server.endings[1][0] == "stopped" and len(server.runs) == 1


def test_other_weights_are_not_scored_as_the_folder_s_run(cli, server):
    cli(RUN)
    shutil.copy(f"work/{LATEST}", "other.pth")
    cli("--evaluate --weights other.pth --callback Memory --validation_n_batches 1 -b 1 -nw 0")
    assert len(server.runs) == 2


def test_the_caller_s_own_exception_does_not_fail_the_run(cli, server):
    try:
        raise MemoryError
    except MemoryError:
        cli(RUN)
    assert server.endings[0][0] == "finished"


def test_an_image_that_keeps_failing_does_not_hold_up_the_others():
    outbox = Outbox(Path(), "memory")
    for step, name in enumerate(("refused", "fine")):
        outbox.add_arrays(name, step, image=[])
    assert [next(outbox.new_arrays(1))[0].name for _ in range(4)] == ["refused"] * 3 + ["fine"]


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "id": "a/b", "last_steps": {}}'])
def test_a_damaged_state_is_refused(cli, server, text):
    cli(RUN)
    Path("work/tracked-memory.json").write_text(text)
    assert "tracked-memory.json is damaged" in cli.refusal("--resume --total_epochs 2")


@pytest.mark.parametrize("name", ["MLflow", "WandB"])
def test_a_missing_library_is_named(cli, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name.lower(), None)
    assert f"pip install {name.lower()}" in cli.refusal(QUICK, "--callback", name)


def test_a_password_is_kept_out_of_the_config(cli):
    line = cli.refusal(
        QUICK, "--callback MLflow --callback_tracking_uri http://me:secret@127.0.0.1"
    )
    assert "set MLFLOW_TRACKING_URI" in line and "secret" not in line


def test_a_checkpoint_cannot_choose_a_server(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)  # Nothing may connect, whatever happens.
    cli(QUICK)
    stored = torch.load(f"work/{LATEST}")
    stored["training"]["config"] |= {
        "callback": "MLflow",
        "callback_tracking_uri": "https://a.test",
    }
    torch.save(stored, "theirs.pth")
    line = cli.refusal("--resume theirs.pth --total_epochs 2")
    assert "if you trust that, add --callback_tracking_uri https://a.test" in line


@pytest.mark.parametrize(
    ("name", "valid"),
    [
        ("lr/head*", "lr/head_"),
        ("../a", "_/a"),
        ("/a//b/", "_/a/_/b/_"),
        ("größe 1.5", "größe 1.5"),
    ],
)
def test_names_are_made_valid_for_mlflow(name, valid):
    assert _valid_name(name) == valid
