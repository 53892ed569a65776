"""`runner mask`."""

from pathlib import Path
from typing import Any

import torch

import runner
from runner import UserError, atomic_write, notice
from runner_distill.masks import magnitude_masks, prunable_weights, sparsity_of
from runner_distill.pruning import Sparsity, warn_of_empty_layers

#: A mask file is a checkpoint of this version, of booleans.
FORMAT = 1


def mask(
    file: Path,
    *,
    weights: Path,
    sparsity: Sparsity = 0.0,
    per_layer: bool = False,
    spare: tuple[str, ...] = (),
    overwrite: bool = False,
    **flags: Any,
) -> None:
    """Write a pruning mask: a model's zeros, and its smallest weights.

    Args:
        file: What to write, for --strategy_mask.
        weights: A checkpoint, or a run's folder. Flags such as --model work too.
        sparsity: Take out the smallest weights, up to this share.
        per_layer: Take that share from each layer, rather than from all together.
        spare: Submodules or parameters to leave whole, by name or with * and ?.
        overwrite: Replace a mask that is there.
    """
    if file.exists() and not _is_mask(file):
        raise UserError(f"{file} is there, and is no mask; name another file")
    if file.exists() and not overwrite:
        raise UserError(f"{file} is there already; add --overwrite to replace it")
    tensors = prunable_weights(runner.load_model(weights, **flags), spare)
    masks = magnitude_masks(tensors, sparsity, {n: t != 0 for n, t in tensors.items()}, per_layer)
    if not (share := float(sparsity_of(masks, tensors))):
        raise UserError(f"{weights} holds no zeros; say how much to take out with --sparsity")
    warn_of_empty_layers(masks)
    with atomic_write(file) as output:
        torch.save({"runner_format": FORMAT, "state_dict": masks}, output)
    notice(f"Wrote {file}, which takes out {share:.1%} of the weights of {len(masks):,} tensors")


def _is_mask(file: Path) -> bool:
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=True)["state_dict"].values()
        return all(tensor.dtype == torch.bool for tensor in tensors)
    except Exception:  # other files raise nearly anything
        return False
