"""SEA-RAFT's model of a flow's error: a mixture of a wide and a narrow Laplace distribution.

A mixture is B×4×H×W. Channels 0 and 1 are the logits of the wide and the narrow part, and channel 2
is the logarithm of the wide part's scale in pixels. The narrow part's scale is 1 px, so channel 3
is not used.
"""

import math

import torch
from torch import Tensor

_MAX_LOG_SCALE = 10


def expected_error(mixture: Tensor) -> Tensor:
    """Return the expected absolute error of a flow component in pixels, as B×1×H×W."""
    wide_share = (mixture[:, :1] - mixture[:, 1:2]).sigmoid()
    return wide_share * _log_scale(mixture).exp() + (1 - wide_share)


def negative_log_likelihood(error: Tensor, mixture: Tensor) -> Tensor:
    """Return the cost of each component of a B×2×H×W flow error under the mixture."""
    log_wide_share, log_narrow_share = mixture[:, :2].log_softmax(1).split(1, 1)
    log_scale, distance = _log_scale(mixture), error.abs()
    wide = log_wide_share - log_scale - distance * (-log_scale).exp()
    return math.log(2) - torch.logaddexp(wide, log_narrow_share - distance)


def _log_scale(mixture: Tensor) -> Tensor:
    return mixture[:, 2:3].clamp(0, _MAX_LOG_SCALE)
