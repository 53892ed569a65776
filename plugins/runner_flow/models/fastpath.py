"""Patch the built-in models with faster inference code, so their own files stay plain PyTorch.

Importing `runner_flow.models` calls `enable_fast_paths`, so every model instance is patched.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner_flow.models import memfof, neuflow2, sea_raft
from runner_flow.models.flownet import EncoderDecoder
from runner_flow.models.layers import ConvNeXtBlock, MotionEncoder
from runner_flow.models.raft import (
    RAFT,
    BottleneckBlock,
    ConvGRU,
    Encoder,
    FlowHead,
    ResidualBlock,
    UpdateBlock,
)
from runner_flow.models.resnet import BasicBlock, RAFTBlock, ResNet
from runner_flow.ops.cpu_fastpath import (
    accelerate,
    cat,
    conv2d,
    is_same_conv,
    is_traced,
    is_unmodified,
    stand_in,
)


def enable_fast_paths() -> None:
    """Patch the models' blocks to use the fast paths. TinyFlow would gain nothing."""
    accelerate(EncoderDecoder, "predict_flows")

    accelerate(ResidualBlock, fuse={"conv1": "norm1", "conv2": "norm2"}, inplace=["relu"])
    accelerate(
        BottleneckBlock,
        fuse={"conv1": "norm1", "conv2": "norm2", "conv3": "norm3"},
        inplace=["relu"],
    )
    # The last 1×1 convolution already gets channels-last features, and has nothing to gain.
    accelerate(Encoder, fuse={"conv1": "norm1"}, inplace=["relu"], skip=["conv2"])
    accelerate(MotionEncoder, inplace=["relu"])
    accelerate(FlowHead, inplace=["relu"])
    _convolve_context_once()

    accelerate(ResNet, fuse={"conv1": "bn1"}, inplace=["relu"])
    for block in (BasicBlock, RAFTBlock):
        accelerate(block, fuse={"conv1": "bn1", "conv2": "bn2"}, inplace=["relu"])
    for block_class in (
        *(ConvNeXtBlock, sea_raft.SEARAFT, sea_raft.UpdateBlock),
        *(memfof.MEMFOF, memfof.Encoder, memfof.Aggregator, memfof.UpdateBlock),
        *(neuflow2.NeuFlow2, neuflow2.Backbone, neuflow2.AttentionLayer, neuflow2.Refiner),
    ):
        accelerate(block_class)
    accelerate(neuflow2.ConvBlock, fuse={"conv1": "norm1", "conv2": "norm2"})
    accelerate(neuflow2.Upsampler, inplace=["relu"])


def _convolve_context_once() -> None:
    """Patch `RAFT.forward` to convolve the context features once, and not in every iteration.

    The patch uses `CachedContextUpdate`, on every device and also in training.
    """
    plain_forward = RAFT.forward

    @functools.wraps(plain_forward)
    def forward(model: RAFT, frames: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_traced(frames) and CachedContextUpdate.can_replace(model.update_block):
            model = stand_in(model, update_block=CachedContextUpdate(model.update_block))
        return plain_forward(model, frames, *args, **kwargs)

    RAFT.forward = forward  # type: ignore[method-assign, assignment]


class CachedContextUpdate:
    """A faster equivalent of RAFT's `UpdateBlock`, for the iterations of one forward pass.

    Each GRU gate convolves the hidden state, the context and the motion features. The context is
    the same in all iterations, so its term is computed only once. The update and reset gates have
    the same inputs, so they become one convolution.
    """

    def __init__(self, block: UpdateBlock) -> None:
        self._block = block
        self._gates: list[tuple[_CachedContextConv, _CachedContextConv]] = []
        self.upsample = block.upsample

    @staticmethod
    def can_replace(block: nn.Module) -> bool:
        """Return whether `block` is the built-in update block, with no hooks or changed layers."""
        if not (type(block) is UpdateBlock and type(block.gru) is ConvGRU and is_unmodified(block)):
            return False
        return all(is_same_conv(conv) for convs in block.gru.gates() for conv in convs)

    def __call__(
        self, hidden: Tensor, context: Tensor, correlation: Tensor, flow: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not self._gates:
            self._gates = [
                (_CachedContextConv([convz, convr], context), _CachedContextConv([convq], context))
                for convz, convr, convq in self._block.gru.gates()
            ]
        motion = self._block.encoder(correlation.to(hidden.dtype), flow.to(hidden.dtype))
        for convzr, convq in self._gates:
            update, reset = convzr(hidden, motion).sigmoid_().chunk(2, 1)
            hidden = hidden + update * (convq(reset * hidden, motion).tanh_() - hidden)
        return hidden, self._block.flow_head(hidden)


class _CachedContextConv:
    """GRU gate convolutions fused into one, with the part for the constant context precomputed."""

    def __init__(self, convs: Sequence[nn.Conv2d], context: Tensor) -> None:
        weight = torch.cat([conv.weight for conv in convs])
        bias = torch.cat([conv.bias for conv in convs if conv.bias is not None])
        hidden_dim, context_dim = convs[0].out_channels, context.shape[1]
        hidden_weight, context_weight, motion_weight = weight.tensor_split(
            [hidden_dim, hidden_dim + context_dim], 1
        )
        self._weight = torch.cat([hidden_weight, motion_weight], 1)
        self._context_term = conv2d(context, context_weight, bias)

    def __call__(self, hidden: Tensor, motion: Tensor) -> Tensor:
        return conv2d(cat(hidden, motion), self._weight, None).add_(self._context_term)
