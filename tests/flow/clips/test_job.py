"""`runner flow` reads, writes and draws beside the model."""

import threading
import weakref

import numpy as np
import pytest
import torch

from footage import picture, write_video
from runner_flow import FlowEstimator
from runner_flow.clips import job, rendering
from runner_flow.clips.output_dir import Folder
from runner_flow.models import RAFTSmall
from runner_flow.viz.colours import colour_flow
from support import contents

pytestmark = pytest.mark.usefixtures("ruler")


@pytest.mark.parametrize("flags", ["", "--max_flow 9"])
def test_frames_are_let_go_as_the_clip_goes_on(cli, monkeypatch, flags):
    alive, counts = weakref.WeakValueDictionary(), []

    def noted(array):
        alive[id(array)] = array
        counts.append(len(alive))
        return array

    def between(self, first, second, start):
        noted(second)
        return noted(np.zeros((2, *first.shape[1:]), np.float32))

    monkeypatch.setattr(FlowEstimator, "between", between)
    monkeypatch.setattr(rendering, "colour_flow", lambda *given: noted(colour_flow(*given)))
    write_video("clip.mp4", [picture(x) for x in range(40)])
    cli("flow clip.mp4 --model Ruler", flags)
    assert len(counts) >= 3 * 39 and max(counts) < 20


def test_reading_and_writing_go_on_beside_the_model(cli, monkeypatch):
    calls, between = [], FlowEstimator.between
    model_went_on = threading.Event()

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            model_went_on.set()
        return between(*arguments)

    def waiting(self, name, flow, write=Folder.write_flow):
        assert name != "000001" or model_went_on.wait(20)
        write(self, name, flow)

    readers = set()
    monkeypatch.setattr(FlowEstimator, "between", counted)
    monkeypatch.setattr(Folder, "write_flow", waiting)
    monkeypatch.setattr(job, "is_scene_cut", lambda *_: bool(readers.add(threading.get_ident())))
    write_video("clip.mp4", [picture(x) for x in range(6)])
    cli("flow clip.mp4 --model Ruler")
    assert len(calls) == 5 and readers and threading.get_ident() not in readers


@pytest.mark.parametrize("flags", ["--occlusion", "--max_flow 3 --warm_start"])
def test_threads_and_remembered_frames_change_no_file(cli, monkeypatch, flags):
    torch.save(RAFTSmall().state_dict(), "raft.pth")
    write_video("clip.mp4", [picture(x) for x in range(5)])
    command = f"flow clip.mp4 --weights raft.pth --model_iterations 2 {flags} --output"
    cli(command, "beside")
    monkeypatch.setattr(job, "_MOST_PIXELS_OVERLAPPED", 0)
    cli(command, "in_turn")
    beside, in_turn = contents("beside"), contents("in_turn")
    assert len(beside) >= 11 and beside == in_turn
