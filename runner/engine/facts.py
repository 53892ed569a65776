"""What a model is built from besides its flags, such as the number of classes in its data."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from runner.config.config import Config, asked
from runner.engine.checkpoints import Checkpoint
from runner.engine.randomness import preserved_randomness


def facts_in(checkpoint: Checkpoint | None, config: Config) -> dict[str, Any]:
    """Those that it stores, or else those that its weights' shapes or the model's flags tell."""
    if checkpoint is None:
        return {}
    facts = checkpoint.facts or config.task_class.facts_of(checkpoint.weights)
    facts = facts or dict(asked(config.factories["model"], "bare_facts", "model", config.settings))
    return {name: value for name, value in facts.items() if name in config.task_class.facts}


def differ(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """One that either side does not know is no difference."""
    both = [name for name in ours if ours[name] is not None and theirs.get(name) is not None]
    return any(ours[name] != theirs[name] for name in both)


def sized_by_facts(
    model: nn.Module, config: Config, build: Callable[[Config], nn.Module]
) -> list[str]:
    """The tensors whose shapes follow a count. A second model shows which: no name tells."""
    larger = {name: _one_more(value) for name, value in config.facts.items()}
    with preserved_randomness():
        other = build(replace(config, facts=larger)).state_dict()
    shapes = {name: getattr(value, "shape", None) for name, value in model.state_dict().items()}
    return [name for name in shapes if getattr(other.get(name), "shape", None) != shapes[name]]


def _one_more(value: Any) -> Any:
    if isinstance(value, list):
        return value + value[-1:]
    return value + 1 if type(value) is int else value
