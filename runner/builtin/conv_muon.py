"""The Muon optimizer, extended to convolutions and to a whole model."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.components.values import at_least, between

#: Five Newton-Schulz steps with these bring all singular values near 1 (Jordan et al., 2024).
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_MIN_SIDE = 16
#: Adam's updates have about this RMS, so one learning rate suits both (Liu et al., 2025).
_ADAM_UPDATE_RMS = 0.2
_BETA2 = 0.99


class ConvMuon(Optimizer):
    """Muon for a whole model: it flattens convolutions to matrices, and uses AdamW for the rest.

    The rest means biases, norm layers, and layers with fewer than 16 inputs or outputs.

    Args:
        lr: The learning rate, on the same scale as Adam's.
        momentum: The decay of the gradient's moving average.
        weight_decay: Decoupled weight decay, as in AdamW.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: Annotated[float, at_least(0)] = 1e-3,
        momentum: Annotated[float, between(0, 0.9999)] = 0.9,
        weight_decay: Annotated[float, at_least(0)] = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            if not weights:
                continue
            for each in weights:
                state = self.state[each]
                state["step"] = state.get("step", 0) + 1
                names = ("mean",) if _is_matrix(each) else ("mean", "square")
                for name in names:
                    if name not in state:
                        state[name] = torch.zeros_like(each)
            gradients = [each.grad for each in weights]
            torch._foreach_lerp_(self._states(weights, "mean"), gradients, 1 - group["momentum"])
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            if matrices := [each for each in weights if _is_matrix(each)]:
                self._muon(matrices, group["lr"], group["momentum"])
            if others := [each for each in weights if not _is_matrix(each)]:
                self._adam(others, group["lr"], group["momentum"])
        return loss

    def _states(self, weights: list[Any], name: str) -> list[Any]:
        return [self.state[each][name] for each in weights]

    def _muon(self, weights: list[Any], lr: float, momentum: float) -> None:
        gradients, means = [each.grad for each in weights], self._states(weights, "mean")
        nesterov = torch._foreach_lerp(gradients, means, momentum)
        matrices = [each.flatten(1) for each in nesterov]
        for weight, update in zip(weights, orthogonalize(matrices), strict=True):
            size = _ADAM_UPDATE_RMS * max(update.shape) ** 0.5
            weight.sub_(update.unflatten(1, weight.shape[1:]), alpha=lr * size)

    def _adam(self, weights: list[Any], lr: float, momentum: float) -> None:
        gradients, squares = [each.grad for each in weights], self._states(weights, "square")
        steps = self._states(weights, "step")
        torch._foreach_mul_(squares, _BETA2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - _BETA2)
        denominators = torch._foreach_div(squares, [1 - _BETA2**step for step in steps])
        torch._foreach_sqrt_(denominators)
        torch._foreach_add_(denominators, 1e-8)
        step_sizes = [-lr / (1 - momentum**step) for step in steps]
        torch._foreach_addcdiv_(weights, self._states(weights, "mean"), denominators, step_sizes)


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), weight.numel() // len(weight)) >= _MIN_SIDE


def orthogonalize(matrices: list[Tensor]) -> list[Tensor]:
    """Bring each matrix's singular values near 1 and keep its singular vectors (Newton-Schulz)."""
    results = list(matrices)
    by_short_side = defaultdict(list)
    for index, matrix in enumerate(matrices):
        by_short_side[min(matrix.shape)].append(index)
    a, b, c = _COEFFICIENTS
    for indices in by_short_side.values():
        is_tall = [matrices[n].shape[0] > matrices[n].shape[1] for n in indices]
        tall = [matrices[n] if t else matrices[n].mT for n, t in zip(indices, is_tall, strict=True)]
        # Padding with rows of zeros changes nothing, and lets many layers share each matmul.
        stack = torch.nn.utils.rnn.pad_sequence(tall, batch_first=True)
        stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
        for _ in range(5):
            gram = stack.mT @ stack
            powers = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            stack = torch.baddbmm(stack, stack, powers, beta=a)
        for index, was_tall, own, result in zip(indices, is_tall, tall, stack, strict=True):
            results[index] = result[: len(own)] if was_tall else result[: len(own)].mT
    return results
