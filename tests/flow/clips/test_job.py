"""`runner flow` reads, writes and renders in background threads."""

import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from footage import scene_image, write_video
from runner import mp4_writer
from runner_flow import FlowEstimator
from runner_flow.clips import pairs, parallelism, rendering
from runner_flow.clips.output_dir import OutputDir
from runner_flow.models import RAFTSmall
from runner_flow.viz.colours import colour_flow
from support import contents

pytestmark = pytest.mark.usefixtures("ruler")


@pytest.mark.parametrize("flags", ["", "--max_flow 9"])
def test_memory_stays_bounded_on_a_long_clip(cli, monkeypatch, flags):
    alive, counts = weakref.WeakValueDictionary(), []

    def track(array):
        alive[id(array)] = array
        counts.append(len(alive))
        return array

    def outputs(self, frames, start):
        track(frames[1])
        return {"flow": track(np.zeros((2, *frames[0].shape[1:]), np.float32))}

    monkeypatch.setattr(FlowEstimator, "outputs", outputs)
    monkeypatch.setattr(rendering, "colour_flow", lambda *given: track(colour_flow(*given)))
    write_video("clip.mp4", [scene_image(x) for x in range(40)])
    cli("flow clip.mp4 --model Ruler", flags)
    assert len(counts) >= 3 * 39 and max(counts) < 20


def test_reading_and_writing_overlap_with_the_model(cli, monkeypatch):
    calls, outputs = [], FlowEstimator.outputs
    model_advanced = threading.Event()

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            model_advanced.set()
        return outputs(*arguments)

    def waiting(self, name, flow, write=OutputDir.write_flow):
        assert name != "000001" or model_advanced.wait(20)
        write(self, name, flow)

    readers = set()
    monkeypatch.setattr(FlowEstimator, "outputs", counted)
    monkeypatch.setattr(OutputDir, "write_flow", waiting)
    monkeypatch.setattr(pairs, "is_scene_cut", lambda *_: bool(readers.add(threading.get_ident())))
    write_video("clip.mp4", [scene_image(x) for x in range(6)])
    cli("flow clip.mp4 --model Ruler")
    assert len(calls) == 5 and readers and threading.get_ident() not in readers


@pytest.mark.parametrize("flags", ["--occlusion", "--max_flow 3 --warm_start"])
def test_threads_and_the_feature_cache_change_no_file(cli, monkeypatch, flags):
    torch.save(RAFTSmall().state_dict(), "raft.pth")
    write_video("clip.mp4", [scene_image(x) for x in range(5)])
    command = f"flow clip.mp4 --weights raft.pth --model_iterations 2 {flags} --output"
    cli(command, "beside")
    monkeypatch.setattr(parallelism, "_MAX_THREADED_PIXELS", 0)
    cli(command, "in_turn")
    threaded, serial = contents("beside"), contents("in_turn")
    assert len(threaded) >= 11 and threaded == serial


def test_the_same_images_always_give_the_same_video():
    images = np.random.default_rng(0).integers(0, 255, (6, 68, 264, 3), np.uint8)
    images[1:] = [np.roll(images[0], n * (n % 2), 1) // (1 + n % 2) for n in range(1, 6)]
    videos = set()
    for _ in range(20):
        with mp4_writer(Path("a.mp4"), 10) as add:
            for number, image in enumerate(images):
                add(number / 10, image)
        videos.add(Path("a.mp4").read_bytes())
    assert len(videos) == 1
