"""Pruning masks: hard masks by magnitude or from a file, and learnt soft masks."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from runner import UserError, name_matches

#: A boolean tensor for each pruned parameter, by name. True keeps a weight.
Masks = dict[str, Tensor]
#: In global pruning, a layer's density (1 − sparsity) is at least this times the model's density.
_MIN_LAYER_DENSITY = 0.25
#: Each gate starts at sigmoid(3) = 0.95, so that a trained model's output changes little.
_INITIAL_LOGIT = 3.0
#: With a target sparsity, a gate's logit starts at this times the log of its weight's magnitude.
_LOGIT_PER_LOG_MAGNITUDE = 4.0


def prunable_weights(model: nn.Module, exclude: Sequence[str] = ()) -> dict[str, Tensor]:
    """Return the parameters to prune, by name: kernels and matrices, but no biases or norms.

    `exclude` holds names or patterns of parameters to leave out, written as for --freeze.
    """
    weights: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.ndim > 1}
    for pattern in exclude:
        names = [name for name, _ in model.named_parameters() if name_matches(name, [pattern])]
        if not names:
            raise UserError(f"{pattern} matches no parameter", parameter="exclude")
        weights = {name: weight for name, weight in weights.items() if name not in names}
    if not weights:
        raise UserError("the model has no kernels or matrices to prune")
    return weights


def magnitude_masks(
    weights: Mapping[str, Tensor], sparsity: float, previous: Masks, per_layer: bool
) -> Masks:
    """Return masks that prune the fraction `sparsity` of the weights with the smallest magnitude.

    Weights that the masks in `previous` prune stay pruned, and count towards that fraction.
    """
    # Weights that are pruned already get a magnitude of −1, and protected ones get infinity.
    magnitudes = {}
    for name, weight in weights.items():
        magnitude = weight.detach().float().abs()
        if name in previous:
            magnitude = magnitude.where(previous[name], -1)
        magnitudes[name] = magnitude.contiguous()
    if per_layer:
        groups = [[name] for name in magnitudes]
    else:
        groups = [list(magnitudes)]
        # Protect each layer's largest weights. A layer before a norm can have any scale, so a
        # global threshold could prune all of it.
        for magnitude in magnitudes.values():
            flat = magnitude.view(-1)
            largest = flat.topk(math.ceil((1 - sparsity) * _MIN_LAYER_DENSITY * len(flat)))
            flat[largest.indices[largest.values >= 0]] = math.inf
    masks: Masks = {}
    for group in groups:
        flat = torch.cat([magnitudes[name].flatten() for name in group])
        keep = flat >= 0
        keep[flat.argsort(stable=True)[: round(sparsity * len(flat))]] = False
        parts = keep.split([magnitudes[name].numel() for name in group])
        for name, part in zip(group, parts, strict=True):
            masks[name] = part.view(magnitudes[name].shape).clone()
    return masks


def masks_from_state_dict(stored: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Masks:
    """Return masks for `weights` that prune every position where the state dict `stored` is zero.

    `stored` may hold masks, pruned weights, or the `*_mask` buffers of torch.nn.utils.prune.
    """
    masks = {}
    for name, weight in weights.items():
        found = stored.get(f"{name}_mask", stored.get(name))
        if isinstance(found, Tensor):
            if found.shape != weight.shape:
                raise UserError(
                    f"its {name} is {tuple(found.shape)}, but the model's is {tuple(weight.shape)}"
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
    """Return the fraction of `weights` that the masks prune."""
    pruned = torch.stack([mask.numel() - mask.count_nonzero() for mask in masks.values()]).sum()
    return pruned / sum(weight.numel() for weight in weights.values())


class Gates(nn.Module):
    """Soft masks: a learnt sigmoid gate for each weight.

    This follows continuous sparsification (Savarese et al., 2020).
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = list(weights)
        logits = (torch.full(weight.shape, _INITIAL_LOGIT) for weight in weights.values())
        self.logits = nn.ParameterList(logits)

    def forward(self, sharpness: float) -> dict[str, Tensor]:
        named = zip(self._names, self.logits, strict=True)
        return {name: (sharpness * logit).sigmoid() for name, logit in named}

    def hard_masks(self) -> Masks:
        """Return masks that keep the weights whose gates are above 0.5."""
        named = zip(self._names, self.logits, strict=True)
        return {name: logit.detach() > 0 for name, logit in named}

    @torch.no_grad()
    def rank_by_magnitude(self, weights: Mapping[str, Tensor]) -> None:
        """Give larger weights higher logits, so that the smallest are the first to be pruned."""
        for name, logit in zip(self._names, self.logits, strict=True):
            # Weights of zero get different logits too, or they would all be pruned at once.
            floor = torch.linspace(1e-12, 2e-12, logit.numel(), device=logit.device).view_as(logit)
            logit.copy_(_LOGIT_PER_LOG_MAGNITUDE * (weights[name].float().abs() + floor).log())

    @torch.no_grad()
    def shift_to(self, sparsity: float, masks: Masks, per_layer: bool) -> None:
        """Shift the logits so that the fraction `sparsity` of the gates is closed.

        Weights that `masks` prune count towards it. Layers are protected as in `magnitude_masks`.
        """
        # As there, pruned weights get a score of minus infinity, and protected ones infinity.
        scores = [
            logit.where(masks[name], -math.inf) if name in masks else logit
            for name, logit in zip(self._names, self.logits, strict=True)
        ]
        if per_layer:
            thresholds = [_quantile(score, sparsity) for score in scores]
        else:
            max_sparsity = 1 - (1 - sparsity) * _MIN_LAYER_DENSITY
            limits = [_quantile(score, max_sparsity) for score in scores]
            unprotected = [
                score.where(score <= limit, math.inf).flatten()
                for score, limit in zip(scores, limits, strict=True)
            ]
            shared = _quantile(torch.cat(unprotected), sparsity)
            thresholds = [shared.minimum(limit) for limit in limits]
        for logit, threshold in zip(self.logits, thresholds, strict=True):
            logit.sub_(threshold)


def _quantile(scores: Tensor, fraction: float) -> Tensor:
    """Return a threshold that this fraction of the scores do not exceed, but never minus infinity.

    Minus infinity marks pruned weights. If there are enough of them, no other score is reached.
    """
    flat, count = scores.flatten(), math.floor(fraction * scores.numel())
    below_all = flat.where(flat > -math.inf, math.inf).min() - 1e-3
    return flat.kthvalue(count).values.maximum(below_all) if count else below_all
