"""`runner flow` runs several pairs at once: in threads, or as a batch."""

import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from footage import scene_image, write_video
from runner import World
from runner_flow import FlowEstimator
from runner_flow.clips import running
from runner_flow.clips.parallelism import choose_parallelism
from runner_flow.formats import read_flow
from runner_flow.models import TinyFlow
from runner_flow.models.tinyflow_video import VideoDesign
from support import contents


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def clip():
    write_video("clip.mp4", [scene_image(x) for x in range(8)])
    return "flow clip.mp4"


class Recorder(torch.nn.Module):
    """Gives each pair a flow that depends on the rest of its batch, as rounding may."""

    size_multiple = 1

    def forward(self, frames):
        if frames.any():  # not the probe of its memory
            self.calls.append((len(frames), threading.get_ident()))
        return frames[:, :2, 0] / 50 + frames.mean() / 50


@pytest.fixture
def calls(register, monkeypatch):
    register("model", Recorder)
    monkeypatch.setattr(Recorder, "calls", [], raising=False)
    return Recorder.calls


def test_tinyflow_gives_the_same_files_with_a_pair_on_each_core(cli, clip, threads, monkeypatch):
    threads(1)
    cli(clip, "--confidence --output one")
    encoders, encode = [], VideoDesign._encode

    def recording(self, frame):
        if frame.any():
            encoders.append((threading.get_ident(), torch.get_num_threads()))
        return encode(self, frame)

    monkeypatch.setattr(VideoDesign, "_encode", recording)
    threads(3)
    cli(clip, "--confidence --output three")
    assert contents("three") == contents("one")
    assert threading.get_ident() not in dict(encoders) and {n for _, n in encoders} == {1}
    assert torch.get_num_threads() == 3


def test_threads_encode_a_shared_frame_once():
    model, encoded = VideoDesign(4, 255, 1).eval(), []
    both_started = threading.Barrier(2)

    def encode():
        both_started.wait()
        model.encode_frame(lambda frame: encoded.append(1) or "features", torch.ones(3))

    with model.remembering_frames():
        workers = [threading.Thread(target=encode) for _ in range(2)]
        for action in (threading.Thread.start, threading.Thread.join):
            for worker in workers:
                action(worker)
    assert encoded == [1]


def test_a_model_runs_in_threads_only_if_it_allows_that(cli, clip, calls, threads, monkeypatch):
    threads(2)
    cli(clip, "--model Recorder --output plain")
    assert set(calls) == {(1, threading.get_ident())}
    calls.clear()
    monkeypatch.setattr(Recorder, "is_thread_safe", True, raising=False)
    cli(clip, "--model Recorder --output safe")
    assert len(calls) == 7 and threading.get_ident() not in dict(calls).values()


def test_a_changed_tinyflow_is_not_taken_to_be_thread_safe():
    class Recurrent(TinyFlow):
        pass

    hooked = TinyFlow()
    assert hooked.is_thread_safe
    hooked.encoder.register_forward_hook(print)
    assert not hooked.is_thread_safe and not Recurrent().is_thread_safe


def test_batches_give_the_flow_of_single_pairs(cli, clip):
    cli(clip, "--backward --output single")
    cli(clip, "--backward --output batched --batch_size 3")
    paths = sorted(Path("single").glob("*/*.flo"))
    assert len(paths) == 14
    for path in paths:
        batched = read_flow(Path("batched", *path.parts[1:]))
        np.testing.assert_allclose(batched, read_flow(path), atol=1e-3)


def test_a_resumed_job_runs_the_same_batches(cli, clip, calls):
    cli(clip, "--model Recorder --batch_size 3 --output out")
    assert [size for size, _ in calls] == [3, 3, 1]
    whole = contents("out")
    Path("out/flow/000004.flo").unlink()
    calls.clear()
    cli(clip, "--model Recorder --batch_size 3 --output out")
    assert [size for size, _ in calls] == [3] and contents("out") == whole


def test_processes_share_whole_batches():
    shares = [running._share(range(7), 2, World(rank, 2)) for rank in range(2)]
    assert shares == [range(4), range(4, 7)]


def test_a_batch_stays_within_the_memory_budget(cli, clip, calls, monkeypatch):
    monkeypatch.setattr(Recorder, "all_pairs_bytes", lambda *_: 10**9, raising=False)
    screen = cli(clip, "--model Recorder --batch_size 5 --memory_budget 3")
    assert "--batch_size 5 is lowered to 2" in screen.err
    assert [size for size, _ in calls] == [2, 2, 2, 1]


@pytest.mark.parametrize(("model", "expected"), [("TinyFlow", (8, 2)), ("Recorder", (1, 1))])
def test_a_gpu_gets_batches_unless_the_model_may_have_a_state(calls, monkeypatch, model, expected):
    estimator = FlowEstimator(model=model, devices="cpu")
    monkeypatch.setattr(estimator, "tile_for", lambda size: None)
    monkeypatch.setattr(estimator, "max_pairs_at_once", lambda size: 99)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    estimator.predictor.device = torch.device("cuda")
    options = SimpleNamespace(batch_size=None, warm_start=False)
    chosen = choose_parallelism(estimator, (1080, 1920), 100, options)
    assert (chosen.batch_size, chosen.workers) == expected


def test_a_warm_start_takes_one_pair_at_a_time(cli, clip):
    assert "each pair depends on the one before" in cli(clip, "--warm_start --batch_size 2").err


@pytest.mark.parametrize("device", ["cpu", pytest.param(0, marks=pytest.mark.gpu)])
def test_a_batch_has_zero_flow_for_its_identical_frames_only(device):
    first, second = (np.asarray(scene_image(x)).transpose(2, 0, 1) for x in (0, 2))
    estimator = FlowEstimator(devices=device)
    moved, still = estimator.batch_outputs([(first, second), (first, first)])
    assert not still["flow"].any()
    np.testing.assert_allclose(moved["flow"], estimator.estimate(first, second), atol=0.02)
