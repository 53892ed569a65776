"""A real MLflow server on loopback, and W&B offline."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from support import logged, result, start, write_plugin

#: Neither library may reach for its makers' servers.
LOCAL_ONLY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "no_proxy": "127.0.0.1",
}
PLUGIN = """
    import json, os, signal, time
    from pathlib import Path
    import runner
    from torch import nn

    class Telling(nn.Conv2d):
        size_multiple = 1

        def __init__(self):
            super().__init__(6, 2, 1)

        def forward(self, frames):
            runner.log("brightness", frames.mean())
            runner.log("first frame", frames[0, :, 0] / 255)
            runner.log("weights", self.weight)
            return super().forward(frames.flatten(1, 2) / 255)

    class Killer:
        '''Kills the run after step 6, once the tracker has steps that no checkpoint holds.'''

        def batch_finished(self, step, batches, predictions):
            while step == 7 and os.environ.get("KILL"):
                sent = json.loads(next(Path("work").glob("tracked-*")).read_text())["last_steps"]
                if sent.get("first frame") == sent.get("weights") == sent.get("L1") == 6:
                    time.sleep(2)  # so that W&B writes its file, even on a busy machine
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.05)
"""
RUN = (
    "--model Telling --crop_size 8 8 -b 1 --training_dataset SyntheticFlow "
    "--training_dataset_length 4 --validation_dataset SyntheticFlow --validation_dataset_length 1 "
    "--validation_dataset_size 16 16 --validation_frequency 1 --log_image_frequency 2"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(autouse=True)
def local_only(monkeypatch, tmp_path):
    for name, value in LOCAL_ONLY.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    write_plugin(PLUGIN)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("mlflow")
    command = f"-m mlflow server --host 127.0.0.1 --port {port} --workers 1".split()
    process = subprocess.Popen(
        [sys.executable, *command], cwd=folder, env=os.environ | LOCAL_ONLY, start_new_session=True
    )
    try:
        deadline = time.monotonic() + 300
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(flags, status=0, **environment):
    process = start(flags, env=os.environ | environment)
    try:
        _, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return errors


def kill_and_resume(tracker):
    flags = f"{RUN} -nw 0 --total_epochs 2 {tracker} --callback_timeout 300 --callback2 Killer"
    finish(flags, -signal.SIGKILL, KILL="1")
    assert not finish("--resume work --total_epochs 3 -nw 1")


def runs_in(server, experiment):
    import mlflow

    client = mlflow.MlflowClient(server)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_mlflow_and_tensorboard_have_every_step_once_after_a_kill(server):
    kill_and_resume(f"--callback MLflow --callback_tracking_uri {server} --callback_tags team=flow")
    client, (run,) = runs_in(server, "runner")
    history = client.get_metric_history(run.info.run_id, "brightness")
    expected = [(row["step"], row["brightness"]) for row in logged(phase="training")]
    assert sorted((each.step, each.value) for each in history) == expected and len(expected) == 12
    files = [each.path for each in client.list_artifacts(run.info.run_id, "images")]
    images = [f for f in files if f.startswith("images/first frame+") and f.endswith(".png")]
    assert sorted(int(name.split("+")[2]) for name in images) == [1, 2, 4, 6, 8, 10, 12]
    assert (run.info.status, run.data.params["model"]) == ("FINISHED", "Telling")
    assert (run.data.tags["team"], run.data.tags["resumed_with.total_epochs"]) == ("flow", "3")
    assert run.data.metrics["best/EPE"] == result()["best"]["metrics"]["EPE"]
    events = EventAccumulator("work/train", {"tensors": 0}).Reload()
    assert [each.step for each in events.Tensors("brightness")] == list(range(1, 13))


def test_mlflow_nests_a_sweep_s_trials(server):
    tracker = f"--callback MLflow --callback_tracking_uri {server} --callback_experiment swept"
    tracker += " --callback_timeout 300"
    finish(f"sweep {RUN} -nw 0 --total_steps 1 {tracker} --vary optimizer_lr=0.1,0.2 --parallel 2")
    _, runs = runs_in(server, "swept")
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    trials = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert sorted(run.data.params["optimizer_lr"] for run in trials) == ["0.1", "0.2"]


def test_a_run_goes_on_without_its_mlflow_server():
    with socket.socket() as reserved:  # bound, but nobody listens
        reserved.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        errors = finish(f"{RUN} --total_steps 2 --callback MLflow --callback_tracking_uri {uri}")
    assert "cannot send to MLflow" in errors and "refused" in errors and result()["step"] == 2
    assert all(line.startswith("warning: ") for line in errors.splitlines())


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        yield from map(Record.FromString, leveldb_records(path.read_bytes()))


def leveldb_records(data):
    """Split a .wandb file, a LevelDB log: blocks of 32 KiB, with 7 bytes before each fragment."""
    position, record = 7, b""
    while position + 7 <= len(data):
        if (left := -position % 2**15) and left < 7:
            position += left
            continue
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4) and position <= len(data):  # a whole record, or its last fragment
            yield record
            record = b""


def test_wandb_continues_one_run_after_a_kill():
    kill_and_resume("--callback WandB --callback_project flow --callback_tags a b")
    records = list(wandb_records("work"))
    runs = [each.run for each in records if each.HasField("run")]
    assert len({run.run_id for run in runs}) == 1 and len(runs) >= 2
    assert (runs[0].project, list(runs[0].tags)) == ("flow", ["a", "b"])
    assert {item.key: item.value_json for item in runs[0].config.update}["model"] == '"Telling"'
    steps = defaultdict(list)
    for history in (each.history for each in records if each.HasField("history")):
        row = {item.key or item.nested_key[0]: item.value_json for item in history.item}
        for name in row:
            steps[name].append(json.loads(row["step"]))
    assert steps["brightness"] == list(range(1, 13)) and steps["validation/EPE"] == [4, 8, 12]
    assert steps["first frame"] == steps["weights"] == [1, 2, 4, 6, 8, 10, 12]
    updates = [item for each in records for item in each.summary.update]
    summary = {item.key or item.nested_key[0]: item.value_json for item in updates}
    assert json.loads(summary["best/EPE"]) == result()["best"]["metrics"]["EPE"]


def test_wandb_groups_a_sweep_s_trials():
    finish(f"sweep {RUN} -nw 0 --total_steps 1 --callback WandB --vary seed=1,2 --save tries")
    records = [each for trial in Path("tries").glob("trial-*") for each in wandb_records(trial)]
    runs = {each.run.run_id: each.run.run_group for each in records if each.HasField("run")}
    (group,) = {*runs.values()}
    assert len(runs) == 2 and group.startswith("tries-")
