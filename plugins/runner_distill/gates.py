"""Soft masks, in the manner of continuous sparsification (Savarese et al., 2020)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from runner_distill.masks import Masks

#: Each gate starts 95 % open, so that trained weights go on working.
_FIRST_LOGIT = 3.0


class Gates(nn.Module):
    """A sigmoid for each weight."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = list(weights)
        logits = (torch.full(weight.shape, _FIRST_LOGIT) for weight in weights.values())
        self.logits = nn.ParameterList(logits)

    def forward(self, sharpness: float) -> dict[str, Tensor]:
        return {
            n: (sharpness * logit).sigmoid()
            for n, logit in zip(self._names, self.logits, strict=True)
        }

    def hardened(self) -> Masks:
        return {n: logit.detach() > 0 for n, logit in zip(self._names, self.logits, strict=True)}
