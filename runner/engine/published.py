"""`--pretrained`: a model's published weights, as the checkpoint that a run starts from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.components.lookup import name_for
from runner.components.registry import components
from runner.config.config import Config
from runner.console import notice
from runner.engine.checkpoints import Checkpoint, read_checkpoint
from runner.errors import UserError
from runner.pretrained import Pretrained, fetch


def published_checkpoint(config: Config) -> Checkpoint:
    offered, model = offered_by(config.factories["model"]), config["model"]
    if not offered:
        others = [name_for(c, None) for c in components("model") if offered_by(c.factory)]
        raise UserError(
            f"--pretrained: there are no published weights for --model {model}"
            + f"; there are for {', '.join(others)}" * bool(others)
        )
    name = config.options.pretrained_name or next(iter(offered))
    if name not in offered:
        raise UserError(f"--pretrained_name: {model} has {', '.join(offered)}, and not {name!r}")
    notice(f"Pretrained weights of {model}: {name}. Licence: {offered[name].licence}")
    try:
        path = fetch(offered[name])
    except UserError as error:
        raise UserError(f"--pretrained: {error}") from None
    return replace(read_checkpoint(path, "pretrained"), epoch=0, config={}, training={})


def history_of(checkpoint: Checkpoint, config: Config) -> list[dict[str, Any]]:
    """The data behind any weights. A published file is known by its name, wherever it lies."""
    if checkpoint.config:
        return checkpoint.history
    entry: dict[str, Any] = {"weights": checkpoint.path.name}
    for weights in offered_by(config.factories["model"]).values():
        if weights.path.name == checkpoint.path.name and weights.trained_on:
            entry["covers"] = list(weights.trained_on)
    return [entry]


def offered_by(factory: Any) -> Mapping[str, Pretrained]:
    offered = getattr(factory, "pretrained", None)
    entries = offered.items() if isinstance(offered, Mapping) else ()
    return {name: weights for name, weights in entries if isinstance(weights, Pretrained)}
