"""CPU inference fast paths: conv-BN fusion, Winograd, channels-last layouts and in-place ReLU.

A model is written with plain layers, and `accelerate` is called on its blocks from outside:

    accelerate(ResidualBlock, fuse={"conv1": "norm1", "conv2": "norm2"}, inplace=["relu"])

In fp32 or bf16 inference on a CPU, the block's own `forward` then runs on a temporary shallow copy
that has the faster layers. The model is never modified and nothing is cached. So its layers stay
torch's own, and copies, state dicts and in-place weight updates need no special care.
A layer that is hooked, replaced, compiled or exported is called as usual.
"""

import functools
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import has_torch_function

from runner_flow.ops import winograd
from runner_flow.ops.concat import Concat

Block = TypeVar("Block", bound=nn.Module)

#: The kinds of layer that `run_layers` can speed up.
_FAST_LAYER_TYPES = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.InstanceNorm2d, nn.Sequential)


def accelerate(
    block_class: type[nn.Module],
    method: str = "forward",
    *,
    fuse: Mapping[str, str] | None = None,
    inplace: Collection[str] = (),
    skip: Collection[str] = (),
) -> None:
    """Make a block's direct child layers take the fast paths in CPU inference.

    Convolutions, linear layers, instance norms, `nn.Sequential`s and `Concat`s are found by type.

    Args:
        block_class: The class to patch. Its subclasses inherit the patched method.
        method: The method that calls the layers. Its first argument must be a tensor, and it must
            not assign to `self`. Its outputs may become channels-last.
        fuse: Names of convolutions, each with the name of the norm layer that is always applied
            to its output. Pairs inside an `nn.Sequential` are found without being listed.
        inplace: Names of `nn.ReLU` layers whose input is never used again.
        skip: Names of layers to leave as they are. List any layer that the method indexes or
            reads an attribute of.
    """
    plain_method = getattr(block_class, method)

    @functools.wraps(plain_method)
    def fast_method(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not args or not _takes_fast_layers(args[0]):
            return plain_method(block, *args, **kwargs)
        layers = _fast_layers(block, fuse or {}, inplace, skip)
        return plain_method(stand_in(block, **layers), *args, **kwargs)

    setattr(block_class, method, fast_method)


def _fast_layers(
    block: nn.Module, fuse: Mapping[str, str], inplace: Collection[str], skip: Collection[str]
) -> dict[str, Callable[..., Tensor]]:
    """Return faster replacements for a block's child layers, by name."""
    children = dict(block.named_children())
    modified = {name for name, layer in children.items() if not is_unmodified(layer)}
    fast: dict[str, Callable[..., Tensor]] = {}
    for name, layer in children.items():
        if name in modified or name in skip or name in fuse or name in fuse.values():
            continue
        if type(layer) in _FAST_LAYER_TYPES:
            fast[name] = functools.partial(run_layers, [layer])
        elif type(layer) is Concat:
            fast[name] = cat
    for conv, norm in fuse.items():
        if {conv, norm} <= children.keys() - modified:
            fast[conv] = functools.partial(run_layers, [children[conv], children[norm]])
            fast[norm] = _identity
    # Allocating the output costs more than the ReLU. But a hook may have kept the input.
    if not modified:
        for name in inplace:
            if type(children.get(name)) is nn.ReLU:
                fast[name] = torch.relu_
    return fast


def _identity(inputs: Tensor) -> Tensor:
    return inputs


def stand_in(block: Block, **attributes: Any) -> Block:
    """Return a shallow copy of `block` in which `attributes` replace those of the same name."""
    copy = object.__new__(type(block))
    # Python looks in the instance's dict before nn.Module looks among the child modules.
    vars(copy).update(vars(block), **attributes)
    return copy


def is_cpu_inference(inputs: Tensor) -> bool:
    """Return whether `inputs` is fp32 on a CPU, with no autograd, autocast or tracing."""
    return _takes_fast_layers(inputs) and not torch.is_autocast_enabled("cpu")


def _takes_fast_layers(inputs: Tensor) -> bool:
    """Return whether this is inference on a CPU, in fp32 or under autocast to bf16.

    Layouts, fusion and in-place ReLU help in both. Winograd is too inexact for bf16.
    """
    if is_traced(inputs) or torch.is_grad_enabled() or not inputs.is_cpu:
        return False
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu") == torch.bfloat16
    return inputs.dtype == torch.float32


def is_traced(inputs: Tensor) -> bool:
    """Return whether a compiler, an exporter or a `TorchFunctionMode` is recording operations."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or has_torch_function((inputs,))


def is_unmodified(module: nn.Module) -> bool:
    """Return whether `module` has only standard layers, so that a fast path may replace it.

    False if any submodule is hooked, patched or of a third party's class, or is a convolution that
    does not pad with a given number of zeros.
    """
    if _global_forward_hooks or _global_forward_pre_hooks:
        return False
    return all(_is_plain_layer(layer) for layer in module.modules())


def _is_plain_layer(layer: nn.Module) -> bool:
    if not type(layer).__module__.startswith(("torch.nn.modules.", "runner_flow.")):
        return False
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
        return False
    if "forward" in vars(layer):
        return False
    if isinstance(layer, nn.Conv2d):
        return layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
    return True


def is_same_conv(conv: nn.Conv2d) -> bool:
    """Return whether `conv2d` can compute this layer: a dense one that pads by half its kernel."""
    has_same_padding = conv.padding == tuple(side // 2 for side in conv.kernel_size)
    is_dense = conv.dilation == (1, 1) and conv.groups == 1
    return has_same_padding and is_dense and conv.stride[0] == conv.stride[1]


def run_layers(layers: list[nn.Module], inputs: Tensor) -> Tensor:
    """Apply `layers` in order, by the fast paths in CPU inference.

    The layers must be unmodified (see `is_unmodified`). The output may be channels-last.
    """
    if not _takes_fast_layers(inputs):
        for layer in layers:
            inputs = layer(inputs)
        return inputs

    pending: deque[nn.Module] = deque()
    for layer in layers:
        pending.extend(layer if type(layer) is nn.Sequential else [layer])
    while pending:
        layer = pending.popleft()
        if type(layer) is nn.Conv2d:
            weight, bias = layer.weight, layer.bias
            # Fusing rescales the weights in every call, so it only helps if the input is larger.
            if pending and _is_frozen_batch_norm(pending[0]) and weight.numel() < inputs.numel():
                weight, bias = _fuse_conv_bn(layer, pending.popleft())
            if is_same_conv(layer):
                inputs = conv2d(inputs, weight, bias, layer.stride[0])
            else:
                inputs = layer._conv_forward(_to_best_layout(inputs, weight), weight, bias)
        elif type(layer) is nn.Linear:
            inputs = linear(inputs, layer.weight, layer.bias)
        elif type(layer) is nn.ConvTranspose2d:
            inputs = layer(_to_best_layout(inputs, layer.weight))
        elif type(layer) is nn.InstanceNorm2d and len(inputs) == 1 and not layer.state_dict():
            # For one sample this equals instance norm, and it keeps the channels-last layout.
            inputs = F.batch_norm(inputs, *_channel_statistics(inputs), eps=layer.eps)
        else:
            inputs = layer(inputs)
    return inputs


def conv2d(inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1) -> Tensor:
    """Convolve with half the kernel size as padding, by the fastest method for these shapes."""
    kernel = weight.shape[2:]
    fits_winograd = kernel == (3, 3) and stride == 1 and is_cpu_inference(inputs)
    if fits_winograd and winograd.is_faster(inputs, weight):
        return winograd.conv3x3(inputs, weight, bias)
    if _takes_fast_layers(inputs):
        inputs = _to_best_layout(inputs, weight)
    return F.conv2d(inputs, weight, bias, stride, [side // 2 for side in kernel])


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, as a 1×1 convolution in CPU inference.

    The convolution is twice as fast on CPUs where MKL is slow, such as AMD's.
    """
    if not is_cpu_inference(inputs):
        return F.linear(inputs, weight, bias)
    image = inputs.reshape(1, -1, 1, inputs.shape[-1]).permute(0, 3, 1, 2)
    outputs = F.conv2d(image, weight[:, :, None, None], bias)
    return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


def cat(*tensors: Tensor) -> Tensor:
    """Concatenate along the channels, into a channels-last tensor in CPU inference.

    If the inputs' layouts differ, `torch.cat` picks channels-first, which is slower to convolve.
    """
    if not _takes_fast_layers(tensors[0]):
        return torch.cat(tensors, 1)
    batch, _, height, width = tensors[0].shape
    channels = [tensor.shape[1] for tensor in tensors]
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    result = tensors[0].new_empty(batch, height, width, sum(channels), dtype=dtype)
    result = result.permute(0, 3, 1, 2)
    for destination, tensor in zip(result.split(channels, 1), tensors, strict=True):
        destination.copy_(tensor)
    return result


def _to_best_layout(inputs: Tensor, weight: Tensor) -> Tensor:
    """Convert `inputs` to the memory format in which oneDNN has the least to reorder.

    oneDNN reorders the weights if the inputs are channels-last, and otherwise the inputs.
    """
    if 2 * inputs.numel() < weight.numel():
        return inputs.contiguous()
    return inputs.contiguous(memory_format=torch.channels_last)


def _channel_statistics(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Compute each channel's mean and variance in a 1×C×H×W tensor, in fp32.

    Columns are reduced first, because one running sum over a whole frame loses precision.
    """
    _, channels, height, width = sample.shape
    rows = sample.float().permute(0, 2, 3, 1).reshape(height, width * channels)
    means, variances = torch.batch_norm_update_stats(rows, None, None, 0.0)
    means, variances = means.view(width, channels), variances.view(width, channels)
    return means.mean(0), variances.mean(0) + means.var(0, correction=0)


def _is_frozen_batch_norm(layer: nn.Module) -> bool:
    return type(layer) is nn.BatchNorm2d and layer.track_running_stats and not layer.training


def _fuse_conv_bn(conv: nn.Conv2d, norm: Any) -> tuple[nn.Parameter, nn.Parameter]:
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    return fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
