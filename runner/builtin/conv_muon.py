from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.components.values import at_least, between

#: Of the odd quintic that drives all singular values near 1 in five rounds (Jordan et al., 2024).
_QUINTIC = (3.4445, -4.7750, 2.0315)
_NARROWEST = 16
#: Adam's updates have about this root mean square, so one rate suits both (Liu et al., 2025).
_USUAL_UPDATE = 0.2
_SQUARES_KEPT = 0.99


class ConvMuon(Optimizer):
    """Muon for a whole model: it takes a convolution as a matrix, and the rest with AdamW's rule.

    The rest is biases, norms and layers with fewer than 16 inputs or outputs.

    Args:
        lr: The rate, on the scale of Adam's.
        momentum: How much of the mean gradient each step keeps.
        weight_decay: As in AdamW.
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
                for name in ("mean",) if _is_matrix(each) else ("mean", "square"):
                    if name not in state:
                        state[name] = torch.zeros_like(each)
            gradients = [each.grad for each in weights]
            torch._foreach_lerp_(self._kept(weights, "mean"), gradients, 1 - group["momentum"])
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            if matrices := [each for each in weights if _is_matrix(each)]:
                self._muon(matrices, group["lr"], group["momentum"])
            if others := [each for each in weights if not _is_matrix(each)]:
                self._adam(others, group["lr"], group["momentum"])
        return loss

    def _kept(self, weights: list[Any], name: str) -> list[Any]:
        return [self.state[each][name] for each in weights]

    def _muon(self, weights: list[Any], rate: float, momentum: float) -> None:
        ahead = torch._foreach_lerp(
            [w.grad for w in weights], self._kept(weights, "mean"), momentum
        )
        matrices = [each.flatten(1) for each in ahead]
        for weight, update in zip(weights, orthogonalised(matrices), strict=True):
            size = _USUAL_UPDATE * max(update.shape) ** 0.5
            weight.sub_(update.unflatten(1, weight.shape[1:]), alpha=rate * size)

    def _adam(self, weights: list[Any], rate: float, momentum: float) -> None:
        gradients, squares = [each.grad for each in weights], self._kept(weights, "square")
        steps = self._kept(weights, "step")
        torch._foreach_mul_(squares, _SQUARES_KEPT)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - _SQUARES_KEPT)
        spreads = torch._foreach_div(squares, [1 - _SQUARES_KEPT**step for step in steps])
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, 1e-8)
        rates = [-rate / (1 - momentum**step) for step in steps]
        torch._foreach_addcdiv_(weights, self._kept(weights, "mean"), spreads, rates)


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), weight.numel() // len(weight)) >= _NARROWEST


def orthogonalised(matrices: list[Tensor]) -> list[Tensor]:
    """Each with its singular vectors, and singular values near 1."""
    results = list(matrices)
    by_short_side = defaultdict(list)
    for number, matrix in enumerate(matrices):
        by_short_side[min(matrix.shape)].append(number)
    for numbers in by_short_side.values():
        is_tall = [matrices[n].shape[0] > matrices[n].shape[1] for n in numbers]
        tall = [matrices[n] if t else matrices[n].mT for n, t in zip(numbers, is_tall, strict=True)]
        # Rows of zeros change nothing, and let many layers share each product.
        stack = torch.nn.utils.rnn.pad_sequence(tall, batch_first=True)
        stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
        for _ in range(5):
            gram = stack.mT @ stack
            powers = torch.baddbmm(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2])
            stack = torch.baddbmm(stack, stack, powers, beta=_QUINTIC[0])
        for number, was_tall, own, result in zip(numbers, is_tall, tall, stack, strict=True):
            results[number] = result[: len(own)] if was_tall else result[: len(own)].mT
    return results
