"""Preview images of one pair: its first frame, the prediction, the ground truth and the error."""

import math

import numpy as np
from torch import Tensor

from runner import Batch
from runner_flow.confidence import EXPECTED_ERROR
from runner_flow.model_call import holds_flow, is_map
from runner_flow.viz.colours import colour_flow, colour_heat, longest_vector
from runner_flow.viz.drawing import image_scale
from runner_flow.viz.errors import colour_epe, truth_and_error

_MAX_CHANNELS = 4


def previews(prediction: Tensor, batch: Batch, row: int, max_width: int) -> dict[str, np.ndarray]:
    """Render one sample of a batch as named H×W×3 images, at most `max_width` pixels wide."""
    step = math.ceil(prediction.shape[-1] / max_width)

    def subsample(tensor: Tensor) -> np.ndarray:
        return tensor[row, ..., ::step, ::step].cpu().numpy()

    frame = subsample(batch.inputs[:, :, -2]).transpose(1, 2, 0).clip(0, 255).astype(np.uint8)
    flow = subsample(prediction)
    if batch.target is None:
        return {"frame": frame, "prediction": colour_flow(flow, image_scale(flow))}
    truth = np.where(subsample(batch.extras["valid"]), subsample(batch.target), np.nan)
    radius = longest_vector(truth) or 1  # one scale for both, and for every epoch
    true_image, error = truth_and_error(flow, truth, frame, radius)
    predicted = colour_flow(flow, radius)
    return {"frame": frame, "prediction": predicted, "truth": true_image, "error": error}


def output_previews(batch: Batch, row: int, max_width: int) -> dict[str, np.ndarray]:
    """Render those of a model's other outputs that are maps of a few channels."""
    step = math.ceil(batch.inputs.shape[-1] / max_width)
    return {
        name: colour_output(name, value[row, ..., ::step, ::step].cpu().numpy())
        for name, value in batch.outputs.items()
        if is_map(value, batch.inputs)
        and (value.ndim == 3 or value.shape[1] <= _MAX_CHANNELS)
        and not (name.endswith("mixture") and EXPECTED_ERROR in batch.outputs)  # which sums it up
    }


def colour_output(name: str, value: np.ndarray) -> np.ndarray:
    """Render an H×W or C×H×W output: a flow and an expected error in their own colours.

    Anything else is a heat map of the channels' mean, from its lowest value to its highest.
    """
    if holds_flow(name, value[None]):
        return colour_flow(value)
    mean = value.reshape(-1, *value.shape[-2:]).mean(0, dtype=np.float32)
    if name == EXPECTED_ERROR:
        return colour_epe(mean)
    known = mean[np.isfinite(mean)]
    low, high = (known.min(), known.max()) if known.size else (0, 1)
    return colour_heat(mean - low, float(high - low))
