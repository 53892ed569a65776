"""The `runner mask` command, which writes a pruning mask."""

from pathlib import Path
from typing import Any

import torch

import runner
from runner import UserError, atomic_write, notice, renamed
from runner_distill.masks import magnitude_masks, prunable_weights, sparsity_of
from runner_distill.pruning import Sparsity, warn_of_empty_layers

#: A mask file is a checkpoint of this format version, whose tensors are boolean.
FORMAT = 1


@renamed(spare="exclude")
def mask(
    file: Path,
    *,
    weights: Path,
    sparsity: Sparsity = 0.0,
    per_layer: bool = False,
    exclude: tuple[str, ...] = (),
    overwrite: bool = False,
    **flags: Any,
) -> None:
    """Write a pruning mask that prunes a model's zero weights and its smallest weights.

    Args:
        file: The file to write, for --strategy_mask.
        weights: A checkpoint, or a run's folder. Flags such as --model work too.
        sparsity: Prune the smallest weights, up to this fraction.
        per_layer: Prune that fraction of each layer, rather than globally.
        exclude: Submodules or parameters not to prune, by name or with * and ?.
        overwrite: Replace an existing mask file.
    """
    if file.exists() and not _is_mask(file):
        raise UserError(f"{file} exists and is not a mask; name another file")
    if file.exists() and not overwrite:
        raise UserError(f"{file} exists already; add --overwrite to replace it")
    tensors = prunable_weights(runner.load_model(weights, **flags), exclude)
    nonzero = {name: tensor != 0 for name, tensor in tensors.items()}
    masks = magnitude_masks(tensors, sparsity, nonzero, per_layer)
    if not (fraction := float(sparsity_of(masks, tensors))):
        raise UserError(f"{weights} holds no zeros; say how much to prune with --sparsity")
    warn_of_empty_layers(masks)
    with atomic_write(file) as output:
        torch.save({"runner_format": FORMAT, "state_dict": masks}, output)
    notice(f"Wrote {file}, which prunes {fraction:.1%} of the weights of {len(masks):,} tensors")


def _is_mask(file: Path) -> bool:
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=True)["state_dict"].values()
        return all(tensor.dtype == torch.bool for tensor in tensors)
    except Exception:  # torch.load can raise almost any error for a file of another kind.
        return False
