"""What `runner check` needs to know about flow."""

from functools import partial
from typing import Any

import torch

from runner import Sample, UserError
from runner_flow.datasets import SyntheticFlow

_SIZES = ((64, 128), (101, 203), (67, 33), (9, 13))


def generated_items() -> dict[str, list[Any]]:
    scenes = partial(SyntheticFlow, max_motion=4, slot="validation_dataset")
    sets = {f"{height}×{width}": scenes(size=(height, width)) for height, width in _SIZES}
    return {size: [data[index] for index in range(3)] for size, data in sets.items()}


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
