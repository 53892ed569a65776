"""Test inputs and sanity checks that `runner check` and `runner export` use for flow."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner import Sample, UserError
from runner_flow.datasets import SyntheticFlow
from runner_flow.datasets.synthetic import MAX_SIDE
from runner_flow.predictions import FLOWNET_UNIT, NOT_FINEST_FIRST, Predictions, is_not_finest_first

_SIZES = ((64, 128), (101, 203), (67, 33), (9, 13))


def generated_items() -> dict[str, list[Any]]:
    """Return three synthetic samples for each of several frame sizes, odd and tiny included."""
    scenes = partial(SyntheticFlow, max_motion=4, slot="validation_dataset")
    sets = {f"{height}×{width}": scenes(size=(height, width)) for height, width in _SIZES}
    return {size: [data[index] for index in range(3)] for size, data in sets.items()}


def generated_frames(size: tuple[int, ...]) -> list[Tensor]:
    """Return three synthetic 3×2×H×W frame pairs of this size, as example inputs for export."""
    if len(size) != 2 or max(size) > MAX_SIDE:
        raise UserError(f"--size: flow takes a height and a width, each up to {MAX_SIDE}")
    scenes = SyntheticFlow(size=(size[0], size[1]), max_motion=8, slot="validation_dataset")
    return [scenes[index][0].float() for index in range(3)]


def check_samples(samples: list[Sample]) -> None:
    """Raise UserError if the frames are not in the range 0 to 255, or no pixel has valid flow."""
    colours = torch.cat([sample.inputs.flatten() for sample in samples])
    low, high = colours.min().item(), colours.max().item()
    if low < -64 or high > 512 or (low != high and high <= 4):  # Noise may pass 0 or 255.
        raise UserError(
            f"its colours run from {low:.3g} to {high:.3g}, but frames are 0 to 255; leave "
            "scaling and centring to the model"
        )
    masks = [sample.extras["valid"] for sample in samples if sample.target is not None]
    if masks and not any(mask.any() for mask in masks):
        raise UserError("no pixel has valid flow; the mask is true where the flow is known")


def check_units(
    eval_flow: Tensor,
    eval_predictions: Predictions | None,
    train_flow: Tensor,
    train_predictions: Predictions | None,
) -> None:
    """Raise UserError if a model's output would be read in the wrong order or the wrong units.

    Each `*_flow` is the model's final flow, and each `*_predictions` is all of its flows, or None
    if it returned one tensor. `eval_*` come from eval mode, and `train_*` from training mode.
    """
    if eval_predictions is not None and eval_predictions.units[0] == FLOWNET_UNIT:
        shape = tuple(eval_predictions[0].shape)
        raise UserError(
            f"in eval mode it returns a tuple that starts with {shape}, which is "
            "resized and multiplied by 20, as flownet2-pytorch's training outputs are. Unless "
            "self.training is set, return one tensor of full-size flow in pixels"
        )
    for mode, outputs in (("eval mode", eval_predictions), ("training", train_predictions)):
        if outputs is not None and outputs.is_plain and is_not_finest_first(outputs):
            raise UserError(f"in {mode} it returns {NOT_FINEST_FIRST}")
    is_divided = train_predictions is not None and train_predictions.units[0] == FLOWNET_UNIT
    if (
        is_divided
        and eval_flow.any()
        and torch.allclose(train_flow, FLOWNET_UNIT * eval_flow, 1e-3, 1e-5)
    ):
        raise UserError(
            "in training it returns a plain tuple or list, which is read as flownet2-pytorch's: "
            "finest first, in pixels ÷ 20. For flows in pixels, return "
            "runner_flow.Predictions(flows), with the final one first"
        )
