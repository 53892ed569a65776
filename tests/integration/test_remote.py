"""Real fsspec back ends against servers on loopback: s3fs with moto, and HTTP."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import boto3
import fsspec.config
import pytest
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

from runner.checkpoint import upload
from support import LATEST, QUICK, contents, same_weights

LONG = f"{QUICK} --total_epochs 3 --validation_frequency 1"


@pytest.fixture(autouse=True)
def local(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(upload, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(upload, "_FINAL_RETRY_SECONDS", (0, 0, 0))


@pytest.fixture
def s3(monkeypatch):
    """Start an S3 server with the bucket `runs`, and yield a client. `calls` logs s3fs's calls."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url, "key": "a", "secret": "b"})
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    client = boto3.client("s3", "us-east-1", endpoint_url=url, **keys)
    client.create_bucket(Bucket="runs")
    client.calls, call = [], S3FileSystem._call_s3

    async def recorded(self, method, *arguments, **options):
        client.calls.append(method)
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", recorded)
    yield client
    fsspec.filesystem("s3").rm("runs", recursive=True)  # moto's state outlives its server
    server.stop()


def test_an_upload_needs_no_right_to_delete_or_to_make_buckets(cli, s3):
    cli(LONG, "--upload s3://runs/mine")
    stored = s3.get_object(Bucket="runs", Key=f"mine/{LATEST}")["Body"].read()
    assert stored == contents("work")[LATEST]
    assert "put_object" in s3.calls
    assert not [call for call in s3.calls if "delete" in call or "bucket" in call]


def test_another_machine_resumes_from_the_bucket(cli, s3):
    cli(LONG, "--save whole")
    cli(LONG, "--total_epochs 1 --upload s3://runs/mine")
    shutil.rmtree("work")
    cli("--resume --total_epochs 3 --upload s3://runs/mine")
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")


def test_an_earlier_run_s_upload_is_kept(cli, s3):
    cli(QUICK, "--upload s3://runs/mine")
    first = contents("work")[LATEST]
    cli(QUICK, "--seed 2 --upload s3://runs/mine")
    assert s3.get_object(Bucket="runs", Key=f"mine/previous/1/{LATEST}")["Body"].read() == first


def test_a_mistyped_bucket_is_not_created(cli, s3):
    assert "bucket does not exist" in cli(QUICK, "--upload s3://rusn/mine").err
    assert [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]] == ["runs"]


@pytest.mark.parametrize(
    ("status", "cause"), [(403, "403 Forbidden"), (503, "503 Service"), (404, "no such file")]
)
def test_a_server_s_refusal_is_not_called_a_missing_file(cli, status, cause):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        do_HEAD = do_GET

        def log_message(self, *arguments): ...

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        refusal = cli.refusal(f"--evaluate --weights http://127.0.0.1:{server.server_port}/a.pth")
        server.shutdown()
    assert cause in refusal
