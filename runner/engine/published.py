"""`--pretrained`: a model's published weights, as the checkpoint that a run starts from."""

import inspect
from collections.abc import Mapping
from typing import Any

from runner.components.lookup import name_for
from runner.components.registry import components, task_of
from runner.config.config import Config
from runner.console import notice
from runner.engine.build import blamed
from runner.engine.checkpoints import Checkpoint, read_checkpoint
from runner.errors import UserError
from runner.pretrained import Pretrained, fetch


def chosen_weights(config: Config) -> tuple[str, Pretrained]:
    offered, model = offered_for(config), config["model"]
    if not offered:
        others = [
            name_for(c, None)
            for c in components("model")
            if _offered_by(c.factory) and task_of(c) in (None, config["task"])
        ]
        raise UserError(
            f"--pretrained: there are no published weights for --model {model}"
            + f"; there are for {', '.join(others)}" * bool(others)
        )
    name = config.options.pretrained_name or next(iter(offered))
    if name not in offered:
        raise UserError(f"--pretrained_name: {model} has {', '.join(offered)}, and not {name!r}")
    return name, offered[name]


def published_checkpoint(config: Config) -> Checkpoint:
    name, weights = chosen_weights(config)
    notice(f"Pretrained weights of {config['model']}: {name}. Licence: {weights.licence}")
    try:
        path = fetch(weights)
    except UserError as error:
        raise UserError(f"--pretrained: {error}") from None
    # The hub's files are all called alike.
    entry: dict[str, Any] = {"weights": weights.url if weights.is_on_hub else path.name}
    entry |= {"covers": list(weights.trained_on)} if weights.trained_on else {}
    tensors = read_checkpoint(path, "pretrained").weights
    return Checkpoint("pretrained", path, tensors, history=[entry], facts=dict(weights.facts))


def history_of(checkpoint: Checkpoint, config: Config) -> list[dict[str, Any]]:
    """The data behind any weights. A published file is known by its name, wherever it lies."""
    if checkpoint.config or checkpoint.history:
        return checkpoint.history
    entry: dict[str, Any] = {"weights": checkpoint.path.name}
    for weights in _offered_by(config.factories["model"]).values():
        is_same = weights.path.name == checkpoint.path.name and not weights.is_on_hub
        if is_same and weights.trained_on:
            entry["covers"] = list(weights.trained_on)
    return [entry]


def offered_for(config: Config) -> Mapping[str, Pretrained]:
    """If a function builds the model, its `pretrained` may be a function of its flags."""
    factory = config.factories["model"]
    offer = getattr(factory, "pretrained", None)
    if inspect.isclass(factory) or not callable(offer):
        return _offered_by(factory)
    try:
        return dict(offer(config.choice("model").parameters))
    except UserError as error:
        raise blamed(error, config, "model") from None


def _offered_by(factory: Any) -> Mapping[str, Pretrained]:
    offered = getattr(factory, "pretrained", None)
    entries = offered.items() if isinstance(offered, Mapping) else ()
    return {name: weights for name, weights in entries if isinstance(weights, Pretrained)}
