"""Backward compatibility: flownet2-pytorch's conventions, and older spellings of our own names."""

import functools
import inspect
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

Factory = TypeVar("Factory", bound=Callable[..., Any])

#: Public names of earlier releases, which still work, with their current names.
OLD_NAMES = {
    "Notes": "RowCollector",
    "drawable": "ascii_label",
    "is_named_by": "name_matches",
    "is_picture": "is_image_file",
    "names_in": "list_folder",
    "open_picture": "open_image",
    "pictures_in": "list_images",
    "read_all": "check_readable",
    "read_picture": "read_image",
    "side_of_split": "hash_split",
    "some_names": "format_names",
    "write_picture": "write_image",
    "write_whole": "atomic_write",
}


def renamed(**new_names: str) -> Callable[[Factory], Factory]:
    """Decorate a class or function so that the old names of its parameters keep working.

    After `@renamed(size="width")`, `size` is accepted wherever `width` is: as a keyword, an
    attribute, a flag, and a key in config files and checkpoints.
    """

    def accepting_old_names(function: Any) -> Any:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            for old in new_names.keys() & kwargs.keys():
                kwargs[new_names[old]] = kwargs.pop(old)
            return function(*args, **kwargs)

        return wrapper

    def decorate(factory: Any) -> Any:
        if inspect.isclass(factory):
            constructor = accepting_old_names(factory.__init__)
            factory.__init__ = constructor  # type: ignore[method-assign]
            for old, new in new_names.items():
                setattr(factory, old, _attribute_alias(new))
        else:
            factory = accepting_old_names(factory)
        factory.renamed_parameters = getattr(factory, "renamed_parameters", {}) | new_names
        return factory

    return decorate


def _attribute_alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, v: setattr(self, name, v))


def parameter_aliases(factory: Any, parameters: Collection[str]) -> dict[str, str]:
    """Map the other spelling of each renamed parameter to the one that `factory` has."""
    aliases = {}
    for old, new in getattr(factory, "renamed_parameters", {}).items():
        if new in parameters and old not in parameters:
            aliases[old] = new
        elif old in parameters and new not in parameters:  # a subclass that kept the old name
            aliases[new] = old
    return aliases


class AliasDict(dict[str, Any]):
    """A dict in which a key can also be looked up by an alias."""

    def __init__(self, items: Mapping[str, Any], aliases: Mapping[str, str]) -> None:
        super().__init__(items)
        self.aliases = aliases

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(self.aliases.get(key, key))

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self.aliases.get(key, key))

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self.aliases.get(key, key), default)


def takes_flownet2_args(parameters: Mapping[str, Any]) -> bool:
    """Tell whether a constructor's first parameter is flownet2-pytorch's `args`, not a flag."""
    first = next(iter(parameters.values()), None)
    if first is None or first.name != "args":
        return False
    is_untyped = first.type is None or first.type.metavar == "VALUE"
    return is_untyped and first.default in (inspect.Parameter.empty, None)


def flownet2_args(flags: Mapping[str, Any], gpus: int, on_cpu: bool) -> Namespace:
    """Make the `args` namespace that a class written for flownet2-pytorch takes first."""
    derived = {
        # Models cast to half themselves when it is set. On a CPU, and under --amp, they must not.
        "fp16": flags["fp16"] and not on_cpu,
        "cuda": gpus > 0,
        "number_gpus": gpus,
        "effective_batch_size": flags["batch_size"] * max(gpus, 1),
        "effective_inference_batch_size": flags["inference_batch_size"] * max(gpus, 1),
        "effective_number_workers": flags["number_workers"],
        "grads": {},
    }
    return Namespace(**{**flags, **derived})


def label_losses(values: Sequence[Any], labels: Any, loss_name: str) -> dict[str, Any]:
    """Name the values of a loss that returns a list, by its flownet2-pytorch `loss_labels`."""
    if labels is None:
        labels = loss_name
    labels = [labels] if isinstance(labels, str) else list(labels)
    if len(labels) == 1 and isinstance(labels[0], list | tuple):  # from a stray comma
        labels = list(labels[0])
    losses: dict[str, Any] = {}
    for number, value in enumerate(values):
        if isinstance(value, Mapping):  # RAFT's loss returns its value and a dict of metrics.
            losses |= value
            continue
        has_label = number < len(labels) and labels[number] not in losses
        losses[labels[number] if has_label else f"{loss_name}_{number + 1}"] = value
    return losses
