"""The frames before a pair, for models that see more than two.

Frames are in the order of time, so the pair is always the last two.
"""

import torch
from torch import Tensor, nn

from runner import OnnxModel, UserError, hooks_of, notice
from runner_flow.hooks import FlowModelHooks

_MAX_EARLIER_FRAMES = 100


def earlier_frames_of(model: nn.Module) -> int:
    """Return how many frames before the pair a model wants."""
    count = hooks_of(model, FlowModelHooks).earlier_frames
    if isinstance(model, OnnxModel):
        match model.input_shapes:
            case [[_, 3, int(frames), _, _]]:
                count = frames - 2
    if type(count) is not int or not 0 <= count <= _MAX_EARLIER_FRAMES:
        raise UserError(
            f"--model {type(model).__name__}: its earlier_frames ({count}) must be a whole number "
            f"from 0 to {_MAX_EARLIER_FRAMES}"
        )
    return count


def with_earlier_frames(frames: Tensor, count: int) -> Tensor:
    """Return …×T×H×W frames with exactly `count` before the pair, by repeating the earliest."""
    missing = count + 2 - frames.shape[-3]
    if missing <= 0:
        return frames[..., -missing:, :, :]
    return torch.cat([*[frames[..., :1, :, :]] * missing, frames], -3)


def notice_no_earlier_frames(dataset: object) -> None:
    """Tell the user that a dataset cannot give the model all that it would use."""
    notice(f"{type(dataset).__name__} has no frames before its pairs, so frame 1 is repeated")
