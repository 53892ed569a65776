"""Channel concatenation as a layer."""

import torch
from torch import Tensor, nn


class Concat(nn.Module):
    """Concatenates along the channels. Unlike `torch.cat`, it can be hooked or replaced."""

    def forward(self, *tensors: Tensor) -> Tensor:
        return torch.cat(tensors, 1)
