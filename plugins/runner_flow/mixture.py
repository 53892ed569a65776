"""SEA-RAFT's model of a flow's error: a mixture of a wide and a narrow Laplace distribution.

A mixture is B×4×H×W. Channels 0 and 1 are the logits of the wide and the narrow part. Channels 2
and 3 are the logarithms of their scales in pixels. The wide scale is at least 1 px. The narrow one
is from `min_scale` to 1 px. In SEA-RAFT and MEMFOF, `min_scale` is 1, so channel 3 has no effect.
"""

import math

import torch
from torch import Tensor

_MAX_LOG_SCALE = 10
#: The `min_scale` of a model that also tells subpixel errors apart, as TinyFlow does.
SUBPIXEL_SCALE = 0.03


def expected_error(mixture: Tensor, min_scale: float = 1.0) -> Tensor:
    """Return the expected absolute error of a flow component in pixels, as B×1×H×W."""
    wide_share = (mixture[:, :1] - mixture[:, 1:2]).sigmoid()
    log_wide, log_narrow = _log_scales(mixture, min_scale)
    return wide_share * log_wide.exp() + (1 - wide_share) * log_narrow.exp()


def negative_log_likelihood(error: Tensor, mixture: Tensor, min_scale: float = 1.0) -> Tensor:
    """Return the cost of each component of a B×2×H×W flow error under the mixture."""
    log_shares, distance = mixture[:, :2].log_softmax(1).split(1, 1), error.abs()
    wide, narrow = (
        log_share - log_scale - distance * (-log_scale).exp()
        for log_share, log_scale in zip(log_shares, _log_scales(mixture, min_scale), strict=True)
    )
    return math.log(2) - torch.logaddexp(wide, narrow)


def _log_scales(mixture: Tensor, min_scale: float) -> tuple[Tensor, Tensor]:
    wide, narrow = mixture[:, 2:].split(1, 1)
    # The ONNX exporter needs both limits to have the same type.
    return wide.clamp(0, _MAX_LOG_SCALE), narrow.clamp(math.log(min_scale), 0.0)
