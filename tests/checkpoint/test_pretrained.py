"""`--pretrained`, with downloads from a local test server."""

import hashlib
import io
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import ClassVar

import pytest
import torch

import runner
from runner_flow.models import RAFTSmall
from support import Constant, flow_in, make_kitti, result

SCORE = "--evaluate --model Published --validation_dataset Kitti2015 -nw 0"


def checkpoint_bytes(*flow):
    contents = io.BytesIO()
    torch.save({"module.flow": torch.tensor(flow)}, contents)
    return contents.getvalue()


FILES = {"/right.pth": checkpoint_bytes(3.0, 4.0), "/still.pth": checkpoint_bytes(0.0, 0.0)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        contents, failure = FILES[self.path], self.server.failure
        self.send_response(404 if failure == "absent" else 200)
        self.send_header("Content-Length", str(len(contents)))
        self.end_headers()
        self.wfile.write({"cut": contents[:99], "other": contents[::-1]}.get(failure, contents))

    def log_message(self, *arguments): ...


@pytest.fixture(autouse=True)
def server(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.failure = [], None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        pretrained = {
            name[1:-4]: runner.Pretrained(
                f"http://127.0.0.1:{server.server_port}{name}",
                hashlib.sha256(contents).hexdigest()[:8],
                "CC0",
                ("KITTI 2015",) if name == "/right.pth" else (),
            )
            for name, contents in FILES.items()
        }
        runner.register(type("Published", (Constant,), {"pretrained": pretrained}))
        make_kitti()
        yield server
        server.shutdown()


def test_weights_are_downloaded_once(cli, server, monkeypatch):
    cli(SCORE, "--pretrained --print_config")
    assert not server.requests
    for has_bar in (True, False):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True, raising=False)
        screen = cli(SCORE, "--pretrained")
        assert "Licence: CC0" in screen.out and ("B/s" in screen.err) == has_bar
        assert result()["metrics"]["EPE"] == 0 and "were trained on data in" in screen.err
    assert "trained on" not in cli(SCORE, "--pretrained_name still").err
    assert result()["metrics"]["EPE"] == 5 and server.requests == ["/right.pth", "/still.pth"]


def test_fine_tuning_resumes_without_downloading_again(cli, server):
    flags = "--model Published --pretrained --training_dataset Kitti2015 --crop_size 20 20 -nw 0"
    cli(flags, "--total_epochs 1 --optimizer_lr 0 --resume")
    assert flow_in("Published_checkpoint.pth.tar") == [3, 4]
    shutil.rmtree("cache")
    cli(flags, "--total_epochs 2 --resume")
    assert len(server.requests) == 1 and "KITTI 2015, behind the weights" in cli("inspect work").out
    cli("--config work/config.yaml --save again")
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("absent", "Not Found"),
        ("cut", "broke off after 99"),
        ("other", "checksum is wrong"),
        ("off", "refused"),
    ],
)
def test_a_failed_download_says_which_file_to_put_where(cli, server, failure, cause):
    server.failure = failure
    if failure == "off":
        server.shutdown()
        server.server_close()
    line = cli.refusal(SCORE, "--pretrained")
    assert cause in line and "/right.pth some other way" in line
    assert not [*Path("cache").rglob("*right.pth"), *Path("cache").rglob("*.partial")]
    path = Path(line.partition("save it as ")[2])
    path.write_bytes(FILES["/still.pth"])
    assert "wrong checksum" in cli.refusal(SCORE, "--pretrained")
    path.write_bytes(FILES["/right.pth"])
    cli(SCORE, "--pretrained")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            "--pretrained",
            "no published weights for --model FlowNet2; there are for RAFT, RAFTSmall",
        ),
        ("--model Published --pretrained_name best", "has right, still, and not 'best'"),
        ("--model Published --pretrained --weights a.pth", "exclude each other"),
    ],
)
def test_bad_pretrained_flags_are_refused(cli, flags, cause):
    assert cause in cli.refusal(flags)


def test_a_published_file_is_recognised_by_its_name(cli):
    name = RAFTSmall.pretrained["things"].path.name
    torch.save(RAFTSmall().state_dict(), name)
    cli(
        "--weights",
        name,
        "--model_iterations 1 --total_steps 1 --crop_size 8 8 -b 1 -nw 0 --skip_validation",
    )
    assert "FlyingThings3D/train, behind" in cli("inspect work").out


def test_packaged_weights_are_read_in_place_and_checksummed(cli, register, server):
    class Packaged(Constant):
        checksum = hashlib.sha256(FILES["/right.pth"]).hexdigest()
        pretrained: ClassVar = {"own": runner.Pretrained(Path("own.pth"), checksum, "MIT")}

    register("model", Packaged)
    make_kitti()
    flags = SCORE.replace("Published", "Packaged --pretrained")
    assert "own.pth is missing; install its package again" in cli.refusal(flags)
    Path("own.pth").write_bytes(FILES["/still.pth"])
    assert "wrong checksum; install its package again" in cli.refusal(flags)
    Path("own.pth").write_bytes(FILES["/right.pth"])
    cli(flags)
    assert result()["metrics"]["EPE"] == 0 and not Path("cache").exists()
