"""What `runner check` and `runner export` need to know about flow."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner import Sample, UserError
from runner_flow.datasets import SyntheticFlow
from runner_flow.datasets.synthetic import LONGEST_SIDE
from runner_flow.predictions import FLOWNET_UNIT, NOT_FINEST_FIRST, Predictions, is_not_finest_first

_SIZES = ((64, 128), (101, 203), (67, 33), (9, 13))


def generated_items() -> dict[str, list[Any]]:
    scenes = partial(SyntheticFlow, max_motion=4, slot="validation_dataset")
    sets = {f"{height}×{width}": scenes(size=(height, width)) for height, width in _SIZES}
    return {size: [data[index] for index in range(3)] for size, data in sets.items()}


def generated_frames(size: tuple[int, ...]) -> list[Tensor]:
    if len(size) != 2 or max(size) > LONGEST_SIDE:
        raise UserError(f"--size: flow takes a height and a width, each up to {LONGEST_SIDE}")
    scenes = SyntheticFlow(size=(size[0], size[1]), max_motion=8, slot="validation_dataset")
    return [scenes[index][0].float() for index in range(3)]


def review(samples: list[Sample]) -> None:
    colours = torch.cat([sample.inputs.flatten() for sample in samples])
    low, high = colours.min().item(), colours.max().item()
    if low < -64 or high > 512 or (low != high and high <= 4):  # room for added noise
        raise UserError(
            f"its colours run from {low:.3g} to {high:.3g}, but frames are 0 to 255; leave "
            "scaling and centring to the model"
        )
    masks = [sample.extras["valid"] for sample in samples if sample.target is not None]
    if masks and not any(mask.any() for mask in masks):
        raise UserError("no pixel has valid flow; the mask is true where the flow is known")


def review_output(
    flow: Tensor, several: Predictions | None, trained: Tensor, trained_on: Predictions | None
) -> None:
    """The final flow and all predictions, in eval mode and then in training."""
    if several is not None and several.units[0] == FLOWNET_UNIT:
        raise UserError(
            f"in eval mode it returns a tuple that starts with {tuple(several[0].shape)}, which is "
            "resized and multiplied by 20, as flownet2-pytorch's training outputs are. Unless "
            "self.training is set, return one tensor of full-size flow in pixels"
        )
    for mode, outputs in (("eval mode", several), ("training", trained_on)):
        if outputs is not None and outputs.is_plain and is_not_finest_first(outputs):
            raise UserError(f"in {mode} it returns {NOT_FINEST_FIRST}")
    is_divided = trained_on is not None and trained_on.units[0] == FLOWNET_UNIT
    if is_divided and flow.any() and torch.allclose(trained, FLOWNET_UNIT * flow, 1e-3, 1e-5):
        raise UserError(
            "in training it returns a plain tuple or list, which is read as flownet2-pytorch's: "
            "finest first, in pixels ÷ 20. For flows in pixels, return "
            "runner_flow.Predictions(flows), with the final one first"
        )
