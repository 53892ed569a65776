"""Attention between the cells of feature maps."""

import torch.nn.functional as F
from torch import Tensor


def to_tokens(maps: Tensor) -> Tensor:
    """Reshape B×C×h×w maps to B×(h·w)×C tokens."""
    return maps.flatten(2).mT.contiguous()


def to_maps(tokens: Tensor, like: Tensor) -> Tensor:
    """Reshape tokens to maps with the height and width of `like`."""
    return tokens.mT.unflatten(2, like.shape[2:])


def attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
    """Apply attention with one head to B×N×C tokens, without storing the N×N weights."""
    # PyTorch chooses such a kernel only if there is a dimension for the heads.
    queries, keys, values = queries[:, None], keys[:, None], values[:, None]
    return F.scaled_dot_product_attention(queries, keys, values, scale=scale)[:, 0]
