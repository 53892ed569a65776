"""`runner inspect`: show what a checkpoint holds. Only `--layers` builds its model."""

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch

from runner.callbacks.screen import format_scores
from runner.checkpoint.io import Checkpoint, read_checkpoint
from runner.checkpoint.run_dir import resolve_checkpoint
from runner.cli.layers import list_layers
from runner.components.text import to_text
from runner.components.values import at_least
from runner.config.options import PLUGIN_FLAGS
from runner.config.resolve import find_task
from runner.console import console, notice
from runner.errors import UserError


def inspect_checkpoint(
    path: Path | None = None,
    /,
    *,
    layers: bool = False,
    depth: Annotated[int, at_least(1)] | None = None,
    size: tuple[Annotated[int, at_least(1)], ...] | None = None,
    **flags: Any,
) -> None:
    """Show a checkpoint's architecture, scores, training data and config.

    Args:
        path: A checkpoint, or a run's folder.
        layers: List the model's layers with their shapes instead, as for --strategy_pairs. Flags
            such as --model may then take the place of the checkpoint.
        depth: With --layers, how many levels of submodules to list; by default 2.
        size: With --layers, the input's size, as in `runner export`.
    """
    if layers and (path or flags):
        return list_layers({"weights": str(path), **flags} if path else flags, depth or 2, size)
    if path is None:
        raise UserError("name a checkpoint or a run's folder, or give --model with --layers")
    given = {**flags, "depth": depth, "size": size}
    if others := [flag for flag, v in given.items() if v is not None and flag not in PLUGIN_FLAGS]:
        raise UserError(f"--{others[0]}: no such flag without --layers; see runner inspect --help")
    checkpoint = read_checkpoint(resolve_checkpoint(path, best=False), "")
    try:
        _show(checkpoint)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{checkpoint}: its stored scores or history are damaged") from None


def _show(checkpoint: Checkpoint) -> None:
    tensors = [value for value in checkpoint.weights.values() if torch.is_tensor(value)]
    notice(f"File: {checkpoint.path}")
    notice(f"Architecture: {_architecture(checkpoint)}")
    notice(f"Weights: {sum(map(torch.numel, tensors)):,} values in {len(tensors):,} tensors")
    progress = checkpoint.training.get("progress")
    step = f", step {progress['step']:,}" if progress else ""
    resumable = "can be resumed exactly" if progress else "holds no training state"
    notice(f"Epoch {checkpoint.latest_epoch}{step}; it {resumable}")

    with console.section("Scores", timed=False):
        for line in _scores(checkpoint) or ["none"]:
            notice(line)
    with console.section("Trained on, oldest first", timed=False):
        for line in [*map(_describe, checkpoint.history)] or ["not recorded"]:
            notice(line)
    if checkpoint.facts:
        with console.section("From the data", timed=False):
            for name, value in checkpoint.facts.items():
                notice(f"{name}: {textwrap.shorten(to_text(value), 300, placeholder=' ...')}")
    if checkpoint.config:
        with console.section("Config", timed=False):
            for flag, value in checkpoint.config.items():
                notice(f"{flag}: {to_text(value)}")


def _architecture(checkpoint: Checkpoint) -> str:
    flags = checkpoint.config
    if not flags:
        choice = find_task([]).recognise(checkpoint.weights)
        flags = choice.as_flags("model") if choice else {"model": "not recognised"}
    parameters = {f.removeprefix("model_"): v for f, v in flags.items() if f.startswith("model_")}
    return f"{flags['model']}{_in_brackets(parameters)}"


def _scores(checkpoint: Checkpoint) -> list[str]:
    scores = checkpoint.scores
    if not scores:
        best = {name: value for name, value in checkpoint.best.items() if math.isfinite(value)}
        return [f"best: {format_scores(best)}"] if best else []
    others = {f"best by {name}": best for name, best in scores["other_bests"].items()}
    return [
        f"{title}, at epoch {entry['epoch']} on {entry['samples']:,} samples: "
        + format_scores(entry["metrics"])
        for title, entry in {"last": scores, "best": scores["best"], **others}.items()
        if entry and entry["metrics"]
    ]


def _describe(entry: Mapping[str, Any]) -> str:
    part = f"{entry['part']}: " if "part" in entry else ""
    if "dataset" not in entry:
        data = ", ".join(entry.get("covers", ["unknown data"]))
        return f"{part}{data}, behind the weights of {entry['weights']}"
    sets = map(_describe_dataset, (entry, *entry.get("mixed_with", ())))
    return f"{part}{entry['steps']:,} steps on {' and '.join(sets)}"


def _describe_dataset(entry: Mapping[str, Any]) -> str:
    name = f"{entry['dataset']}{_in_brackets(entry['parameters'])}"
    if not entry["samples"]:  # Only a stream of unknown length is stored with none.
        return f"the stream {name}"
    return f"{entry['samples']:,} samples of {name}"


def _in_brackets(parameters: Mapping[str, Any]) -> str:
    given = [f"{name} {to_text(value)}" for name, value in parameters.items() if value is not None]
    return f" ({', '.join(given)})" if given else ""
