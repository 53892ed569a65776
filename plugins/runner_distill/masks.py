"""Hard masks: for each pruned tensor, which of its weights stay."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from runner import UserError, name_matches

Masks = dict[str, Tensor]
#: Each layer keeps at least this much of the share that the whole model keeps.
_FLOOR = 0.25


def prunable_weights(model: nn.Module, spared: Sequence[str] = ()) -> dict[str, Tensor]:
    """Kernels and matrices, and so no biases or norms. `spared` is as --freeze takes them."""
    weights: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.ndim > 1}
    for pattern in spared:
        names = [name for name, _ in model.named_parameters() if name_matches(name, [pattern])]
        if not names:
            raise UserError(f"{pattern} matches no parameter", parameter="spare")
        weights = {name: weight for name, weight in weights.items() if name not in names}
    if not weights:
        raise UserError("the model has no kernels or matrices to prune")
    return weights


def magnitude_masks(
    weights: Mapping[str, Tensor], sparsity: float, earlier: Masks, per_layer: bool
) -> Masks:
    """Without that share of the weights: first those that `earlier` lacks, then the smallest."""
    sizes = {
        name: weight.detach()
        .float()
        .abs()
        .where(earlier.get(name, weight.new_ones(()) > 0), -1)
        .contiguous()
        for name, weight in weights.items()
    }
    # A layer's scale is arbitrary where a norm follows, so some would otherwise vanish whole.
    for size in () if per_layer else sizes.values():
        largest = size.view(-1).topk(math.ceil((1 - sparsity) * _FLOOR * size.numel()))
        size.view(-1)[largest.indices[largest.values >= 0]] = math.inf
    masks: Masks = {}
    for group in [[name] for name in sizes] if per_layer else [[*sizes]]:
        flat = torch.cat([sizes[name].flatten() for name in group])
        stays = flat >= 0
        stays[flat.argsort(stable=True)[: round(sparsity * len(flat))]] = False
        parts = stays.split([sizes[name].numel() for name in group])
        masks |= {
            name: p.view(sizes[name].shape).clone() for name, p in zip(group, parts, strict=True)
        }
    return masks


def masks_from_state_dict(stored: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Masks:
    """A file's zeros. It may hold masks, pruned weights, or `*_mask` from torch.nn.utils.prune."""
    masks = {}
    for name, weight in weights.items():
        found = stored.get(f"{name}_mask", stored.get(name))
        if isinstance(found, Tensor):
            if found.shape != weight.shape:
                raise UserError(
                    f"its {name} is {tuple(found.shape)}, and the model's {tuple(weight.shape)}"
                )
            masks[name] = (found != 0).to(weight.device)
    if not masks:
        raise UserError(f"it has none of the model's tensors, such as {next(iter(weights))}")
    if all(mask.all() for mask in masks.values()):
        raise UserError(
            "it holds no zeros; `runner mask` makes a mask from weights by their magnitude"
        )
    return masks


def sparsity_of(masks: Masks, weights: Mapping[str, Tensor]) -> Tensor:
    """The share of `weights` that the masks take out."""
    gone = torch.stack([mask.numel() - mask.count_nonzero() for mask in masks.values()]).sum()
    return gone / sum(weight.numel() for weight in weights.values())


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
