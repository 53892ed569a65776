"""Quicker ways to what layers compute. They stay torch's own; one with a hook is just called."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import has_torch_function

from runner_flow.ops import winograd


def is_untouched(*modules: nn.Module) -> bool:
    """Whether no part is hooked or swapped for another kind, so that the weights say all."""
    return not (_global_forward_hooks or _global_forward_pre_hooks) and all(
        type(part).__module__.startswith(("torch.nn.modules.", "runner_flow."))
        and not (part._forward_hooks or part._forward_pre_hooks or part._backward_hooks)
        and "forward" not in vars(part)
        and (not isinstance(part, nn.Conv2d) or _is_simple(part))
        for module in modules
        for part in module.modules()
    )


def is_watched(inputs: Tensor) -> bool:
    """By a compiler, an exporter or a measurement, which are all given the plain operations."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or has_torch_function((inputs,))


def infers_on_a_cpu(inputs: Tensor) -> bool:
    """In fp32, and with nothing recording."""
    if is_watched(inputs) or torch.is_grad_enabled():
        return False
    return inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1) -> Tensor:
    """With half the kernel's size as padding."""
    kernel = weight.shape[2:]
    if infers_on_a_cpu(inputs):
        if (*kernel, stride) == (3, 3, 1) and winograd.pays(inputs, weight):
            return winograd.winograd(inputs, weight, bias)
        inputs = _laid_out(inputs, weight)
    return F.conv2d(inputs, weight, bias, stride, [side // 2 for side in kernel])


def through(inputs: Tensor, *layers: nn.Module) -> Tensor:
    """Each layer's output is the next one's input. The last may have its channels last."""
    if not (infers_on_a_cpu(inputs) and is_untouched(*layers)):
        for layer in layers:
            inputs = layer(inputs)
        return inputs
    waiting = [part for layer in layers for part in _parts(layer)]
    while waiting:
        layer = waiting.pop(0)
        if type(layer) is nn.Conv2d:
            weight, bias = layer.weight, layer.bias
            if waiting and _is_fixed_norm(waiting[0]) and weight.numel() < inputs.numel():
                weight, bias = _folded(layer, waiting.pop(0))
            inputs = convolve(inputs, weight, bias, layer.stride[0])
        elif type(layer) is nn.ConvTranspose2d:
            inputs = layer(_laid_out(inputs, layer.weight))
        elif type(layer) is nn.InstanceNorm2d and len(inputs) == 1 and not layer.state_dict():
            # The same for one sample, and it leaves the channels last.
            inputs = F.batch_norm(inputs, *_mean_and_variance(inputs), eps=layer.eps)
        else:
            inputs = layer(inputs)
    return inputs


def rectified(inputs: Tensor, *layers: nn.Module) -> Tensor:
    """`through`, and a ReLU. Fresh memory costs more than the ReLU, so it is in place."""
    outputs = through(inputs, *layers)
    return F.relu(outputs, inplace=infers_on_a_cpu(outputs) and is_untouched(*layers))


def joined(*parts: Tensor) -> Tensor:
    """Along the channels. If the layouts differ, `torch.cat` picks the one that is slower here."""
    if not infers_on_a_cpu(parts[0]):
        return torch.cat(parts, 1)
    batch, _, height, width = parts[0].shape
    widths = [part.shape[1] for part in parts]
    whole = parts[0].new_empty(batch, height, width, sum(widths)).permute(0, 3, 1, 2)
    for place, part in zip(whole.split(widths, 1), parts, strict=True):
        place.copy_(part)
    return whole


def _laid_out(inputs: Tensor, weight: Tensor) -> Tensor:
    """oneDNN reorders the features unless their channels are last, and else the weights."""
    is_small = 2 * inputs.numel() < weight.numel()
    layout = torch.contiguous_format if is_small else torch.channels_last
    return inputs.contiguous(memory_format=layout)


def _mean_and_variance(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Of each channel, by way of each column's: one running sum over a whole frame loses digits."""
    _, channels, height, width = sample.shape
    rows = sample.permute(0, 2, 3, 1).reshape(height, width * channels)
    of_columns = torch.batch_norm_update_stats(rows, None, None, 0.0)
    means, variances = (each.view(width, channels) for each in of_columns)
    return means.mean(0), variances.mean(0) + means.var(0, correction=0)


def _parts(layer: nn.Module) -> list[nn.Module]:
    return [*layer] if type(layer) is nn.Sequential else [layer]


def _is_fixed_norm(layer: nn.Module) -> bool:
    return type(layer) is nn.BatchNorm2d and layer.track_running_stats and not layer.training


def _folded(layer: nn.Conv2d, norm: Any) -> tuple[nn.Parameter, nn.Parameter]:
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    return fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)


def _is_simple(layer: nn.Conv2d) -> bool:
    is_padded = layer.padding == tuple(side // 2 for side in layer.kernel_size)
    is_dense = (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
    return is_padded and is_dense and layer.stride[0] == layer.stride[1]
