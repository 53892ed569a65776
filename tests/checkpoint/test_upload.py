import shutil
import sys
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import runner
from runner.checkpoint import upload
from support import BEST, LATEST, QUICK, contents, logged, result, same_weights

LONG = f"{QUICK} --total_epochs 3 --validation_frequency 1"


@pytest.fixture(autouse=True)
def quick_and_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(upload, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(upload, "_FINAL_RETRY_SECONDS", (0, 0, 0))


@pytest.fixture
def memory(tmp_path):
    return f"memory://{tmp_path.name}/run"


@pytest.fixture(params=["file", "memory"])
def url(request, memory):
    return memory if request.param == "memory" else f"file://{Path('copy').absolute()}"


def uploaded(url):
    system, root = fsspec.core.url_to_fs(url)
    return {path.removeprefix(f"{root}/"): system.cat_file(path) for path in system.find(root)}


def at_step(register, step, action):
    class AtStep:
        def logged(self, record):
            if (record.phase, record.step) == ("training", step):
                action()

    register("callback", AtStep)
    return "--callback AtStep"


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_copy_has_the_run_s_own_files_and_no_others(cli, url):
    Path("work/validation").mkdir(parents=True)
    for name in ("secret.txt", "Other_checkpoint.pth.tar", "validation/cat.png"):
        Path("work", name).write_text("mine")
    cli(LONG, "--keep_checkpoints 1 --upload", url)
    assert uploaded(url) == {
        name: data for name, data in contents("work").items() if data != b"mine"
    }
    cli("--evaluate --upload", url)
    assert uploaded(url) == {
        name: data for name, data in contents("work").items() if data != b"mine"
    }
    assert "upload" not in Path("work/config.yaml").read_text()


def test_a_run_whose_folder_is_deleted_resumes_from_its_upload(cli, url, signal_at):
    cli(LONG, "--save whole")
    stopped = cli.attempt(LONG, signal_at(4), "--upload", url)
    assert stopped.status == 143 and f"runner --resume work --upload {url}" in stopped.err
    shutil.rmtree("work")
    before = uploaded(url)
    assert "would keep it up to date" in cli("--resume", url).out
    assert uploaded(url) == before
    for name in (LATEST, BEST):
        assert same_weights(f"work/{name}", f"whole/{name}")
    assert [row["EPE"] for row in logged()] == [row["EPE"] for row in logged("whole")]
    assert not Path("work/previous").exists()


def test_the_same_command_resumes_with_or_without_the_local_folder(cli, memory):
    job = f"{QUICK} --resume --upload {memory} --total_epochs"
    cli(job, "1")
    shutil.copytree("work", "stale")
    shutil.rmtree("work")
    assert "Going on from step 3" in cli(job, "2").out
    assert "nothing is downloaded" in cli(job, "3").out
    assert "Going on from step 9" in cli(job, "4 --save stale").out
    assert not [name for name in uploaded(memory) if name.startswith("previous")]


def test_no_other_run_is_overwritten_at_either_end(cli, url):
    cli(QUICK, "--save first --upload", url)
    cli(QUICK, "--seed 2 --save second --upload", url)
    assert uploaded(f"{url}/previous/1") == contents("first")
    first = contents("first")
    cli("--resume", url, "--save first --total_epochs 2")
    assert contents("first/previous/1") == first and "seed: 2" in Path("first/args.txt").read_text()
    cli("--evaluate -nw 0 --resume", url, "--save third --upload", url)
    assert uploaded(f"{url}/evaluation") == contents("third")
    assert uploaded(url)[LATEST] == contents("second")[LATEST]


def test_weights_from_a_url_are_cached_until_they_change(cli, url):
    cli(QUICK, "--save a --upload", url)
    assert "Downloading" in cli(QUICK, "--weights", url, "--save b").out
    assert f"weights: {url}\n" in Path("b/config.yaml").read_text()
    assert logged("b")[0]["EPE"] == result("a")["metrics"]["EPE"]
    assert "Downloading" not in cli("export a.safetensors --weights", f"{url}/{BEST}").out
    cli(QUICK, "--seed 2 --save c --upload", url)
    torch.save({"state_dict": runner.load_model(url).state_dict()}, "loaded.pth")
    assert same_weights("loaded.pth", f"c/{BEST}")


def test_training_does_not_wait_for_the_upload(cli, memory, register, monkeypatch):
    put, has_ended = MemoryFileSystem.put_file, threading.Event()
    waits = []
    monkeypatch.setattr(
        MemoryFileSystem, "put_file", lambda *a: (waits.append(has_ended.wait(20)), put(*a))
    )
    cli(LONG, at_step(register, 9, has_ended.set), "--upload", memory)
    assert all(waits) and uploaded(memory) == contents("work")


def test_a_failed_upload_warns_and_catches_up_while_the_run_goes_on(
    cli, memory, register, monkeypatch
):
    put, failures = MemoryFileSystem.put_file, [OSError("the line is down")] * 3

    def put_or_fail(*arguments):
        if failures:
            raise failures.pop()
        put(*arguments)

    monkeypatch.setattr(MemoryFileSystem, "put_file", put_or_fail)
    waiting = at_step(register, 4, lambda: wait_for(lambda: LATEST in uploaded(memory)))
    screen = cli(LONG, waiting, "--upload", memory)
    assert screen.err.count("the line is down; the upload will be tried again") == 1
    assert "has caught up" in screen.out and uploaded(memory) == contents("work")

    failures += [OSError("the line is down")] * 9999
    assert (
        "is incomplete; everything is in other"
        in cli(QUICK, f"--save other --upload {memory}2").err
    )


def test_a_job_does_not_start_over_if_its_upload_is_unreachable(cli, memory, monkeypatch):
    cli(QUICK, "--save a")
    monkeypatch.setattr(MemoryFileSystem, "ls", lambda *a, **k: 1 / 0)
    assert "division by zero" in cli.refusal(QUICK, "--resume --save b --upload", memory)
    assert "without checking" in cli("--resume --save a --total_epochs 2 --upload", memory).err


def test_a_checkpoint_cannot_turn_on_uploading(cli, memory):
    cli(QUICK)
    checkpoint = torch.load(f"work/{LATEST}")
    checkpoint["training"]["config"]["upload"] = checkpoint["config"]["upload"] = memory
    torch.save(checkpoint, "given.pth")
    cli("--resume given.pth --total_epochs 2")
    assert not uploaded(memory)


def test_a_task_keeps_its_own_flag_called_upload(cli, register):
    from runner_flow.task import FlowTask

    class Uploading(FlowTask):
        def __init__(self, upload: bool = False, **flags):
            super().__init__(**flags)
            print("told", upload)

    register("task", Uploading)
    assert "told True" in cli(QUICK, "--task Uploading --upload").out
    assert "told True" in cli("--resume work --total_epochs 2").out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--upload folder", "--upload: expected a URL"),
        ("--upload nothing://a", "--upload nothing://a: Protocol not known"),
        ("--upload memory://me:secret@a", "would show the password"),
        ("--upload memory://a*", "patterns"),
        ("--upload file://work", "the run's own folder"),
        ("--resume memory://absent", "--resume memory://absent: there is no such file or folder"),
        ("--weights file://.", "holds no <Model>_checkpoint.pth.tar"),
    ],
)
def test_refusals(cli, flags, cause):
    line = cli.refusal(QUICK, flags)
    assert cause in line and "secret" not in line and not Path("work").exists()


def test_an_object_store_needs_only_the_put_permission(cli, monkeypatch, memory):
    class PutOnly(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("s3://"))

        def makedirs(self, *arguments, **options):
            raise PermissionError("Access Denied")

        def put_file(self, source, path):
            self.pipe_file(path, Path(source).read_bytes())

        mv = rm_file = cp_file = makedirs

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "s3", PutOnly)
    cli(LONG, "--upload", memory.replace("memory", "s3"))
    assert uploaded(memory)[BEST] == contents("work")[BEST]
