"""Flow models as they were written: two images, another input range, and named outputs."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import runner
from runner_flow.inference.memory import Plan
from runner_flow.inference.pipeline import InferencePipeline
from runner_flow.model_call import ModelCall
from runner_flow.task import FlowTask
from support import SYNTHETIC, result, weights

# Ramps, which resizing leaves as they are, except at the edges.
FRAMES = (
    5 * torch.arange(12.0).view(2, 3, 2, 1, 1) + torch.arange(37)[:, None] + 2 * torch.arange(51)
)


class Difference(nn.Module):
    """Its flow is the red of each image, and its other outputs are the first one's green."""

    size_multiple = 16

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, image1, image2):
        assert image1.shape[-1] % 16 == 0
        green = self.gain * image1[:, 1:2]
        flow = self.gain * torch.stack([image1[:, 0], image2[:, 0]], 1)
        return {
            "flow": flow,
            "green": green,
            "coarse": F.avg_pool2d(green, 2)[:, 0],
            "mean": green.mean(),
        }


def test_two_images_go_in_and_the_maps_come_out_unpadded():
    (flow, _), others = ModelCall().run(Difference(), FRAMES)
    assert flow.equal(FRAMES[:, 0]) and others["green"].equal(FRAMES[:, 1:2, 0])
    torch.testing.assert_close(others["coarse"][:, 2:-2, 2:-2], FRAMES[:, 1, 0, 2:-2, 2:-2])
    assert others["mean"].ndim == 0


def test_the_input_range_comes_from_the_model_or_a_flag():
    model = Difference()
    model.expected_input_range = (-1, 1)
    torch.testing.assert_close(ModelCall().run(model, FRAMES).main[0], FRAMES[:, 0] / 127.5 - 1)
    torch.testing.assert_close(ModelCall((0, 1)).run(model, FRAMES).main[0], FRAMES[:, 0] / 255)


def test_the_last_of_a_list_of_iterations_is_the_final_flow():
    class Iterative(Difference):
        def forward(self, image1, image2, iterations=3):
            return [
                super(Iterative, self).forward(image1, image2)["flow"] * n
                for n in range(iterations)
            ]

    flow, predictions = ModelCall().run(Iterative(), FRAMES).main
    assert flow.equal(2 * FRAMES[:, 0]) and len(predictions) == 3


def test_the_maps_are_resized_and_tiled_with_the_flow():
    class Still(Difference):
        def forward(self, image1, image2):
            outputs = super().forward(image1, image2)
            flow = 0 * outputs["flow"]
            return outputs | {"flow": flow, "backward_flow": flow + 1, "bright": image1[:, 1] > 128}

    halved = InferencePipeline(scale=0.5).run_with_others(Still(), FRAMES).others
    assert (halved["green"] - FRAMES[:, 1:2, 0]).abs().mean() < 0.2
    assert halved["backward_flow"].mean().item() == pytest.approx(2, abs=0.1)
    tiled = InferencePipeline(budget=1, _plans={(2, 37, 51): Plan(tile=(24, 32))})
    others = tiled.run_with_others(Still(), FRAMES).others
    torch.testing.assert_close(others["green"], FRAMES[:, 1:2, 0])
    assert others["bright"].equal(FRAMES[:, 1, 0] > 128) and "backward_flow" not in others


def test_other_outputs_reach_the_loss_and_are_saved_and_drawn(cli):
    class GreenLoss(nn.Module):
        def forward(self, flow, green, target, valid):
            assert green.shape[-2:] == flow.shape[-2:] == target.shape[-2:] == valid.shape[-2:]
            return green.mean()

    runner.register(Difference)
    runner.register(GreenLoss)
    flags = "--model Difference --loss GreenLoss --input_range 0 1 --crop_size 19 23 -b 2 -nw 0"
    cli(flags, SYNTHETIC, "--total_epochs 1")
    assert 0 < result()["metrics"]["GreenLoss"] < 1
    assert list(weights("work/Difference_checkpoint.pth.tar")) == ["gain"]
    assert b"validation sample 0/green" in next(
        Path("work/validation").iterdir()
    ).read_bytes().replace(b"_", b" ")

    flags = "--inference --weights work --inference_dataset SyntheticFlow -nw 0 --save out"
    flags += " --inference_dataset_size 21 35 --inference_dataset_length 2 --save_outputs"
    cli(flags, "green")
    folder = Path("out/inference/run.epoch-0-output-green")
    green = np.load(folder / "000001.npy")
    assert green.shape == (1, 21, 35) and green.max() <= 1
    assert Image.open(folder / "000001-vis.png").size == (35, 21)
    assert "other outputs are: green, coarse" in cli.refusal(flags, "red")


@pytest.mark.parametrize(
    "make",
    [
        lambda one, two, flow: (one, two, flow),
        lambda one, two, flow: (one, two, flow, torch.ones(37, 51)),
        lambda one, two, flow: {"image1": one, "image2": two, "flow": flow},
    ],
)
def test_a_dataset_may_give_the_two_images_apart(make):
    items = [make(*frames.unbind(1), frames[0]) for frames in FRAMES]
    scored = runner.run(task="flow", model=Difference(), validation_dataset=items, evaluate=True)
    assert scored.metrics["EPE"] == 0 < scored.metrics["zero_flow_EPE"]


def test_raft_s_own_loss_gets_the_iterations_in_their_order():
    class Iterative(Difference):
        def forward(self, image1, image2):
            return [0 * super(Iterative, self).forward(image1, image2)["flow"] + n for n in (1, 2)]

    def sequence_loss(flow_preds, flow_gt, valid):
        errors = [(flow - flow_gt).abs().mean() for flow in flow_preds]
        return errors[0] / 10 + errors[1], {"iterations": len(errors)}

    items = [(frames, torch.zeros(2, 37, 51)) for frames in FRAMES]
    flags = {"task": "flow", "model": Iterative(), "validation_dataset": items, "evaluate": True}
    scores = runner.run(loss=sequence_loss, **flags).metrics
    assert (scores["sequence_loss"], scores["iterations"]) == pytest.approx((2.1, 2))
    assert runner.run(loss=nn.MSELoss(), **flags).metrics["MSELoss"] == 4


def test_of_a_coarse_and_a_full_flow_the_full_one_counts():
    class Testing(Difference):
        def forward(self, image1, image2):
            flow = super().forward(image1, image2)["flow"]
            return F.avg_pool2d(flow, 8) / 8, flow

    assert ModelCall().run(Testing(), FRAMES).main[0].equal(FRAMES[:, 0])


def test_only_a_task_that_passes_targets_itself_reads_target_as_the_truth(cli, register):
    class TwoFrames(torch.nn.Module):
        def forward(self, source, target): ...

    class Passing(FlowTask):
        def forward_with_target(self, model, inputs, target): ...

    register("model", TwoFrames), register("task", Passing)
    assert "loss: L1Loss" in cli("--print_config --task flow --model TwoFrames").out
    assert "L1Loss" not in cli("--print_config --task Passing --model TwoFrames").out
