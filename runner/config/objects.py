"""Objects that `runner.run` gets in place of a class and its flags, such as a built model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from runner.errors import UnknownComponent

#: Checkpoints and config.yaml record an object as this, followed by the name of its class.
OBJECT_PREFIX = "object."
_wants_copies: ContextVar[bool] = ContextVar("wants_copies", default=False)


class ObjectName(str):
    """A flag's value that stands for an object or a class from Python, and carries it along."""

    factory: Any

    @classmethod
    def of(cls, name: str, factory: Any) -> "ObjectName":
        value = cls(name)
        value.factory = factory
        return value


class GivenObject:
    """Stands in for a component's class: calling it returns the object, whose hooks it shares."""

    def __init__(self, given: Any) -> None:
        self.given = given
        self.__doc__ = type(given).__doc__
        parameters = given.parameters() if isinstance(given, nn.Module) else ()
        self._trainable = [parameter for parameter in parameters if parameter.requires_grad]

    def __call__(self) -> Any:
        if _wants_copies.get() and isinstance(self.given, nn.Module):
            return copy.deepcopy(self).unfreeze()
        return self.unfreeze()

    def unfreeze(self) -> Any:
        """Undo what `--freeze` has done to the object in an earlier stage or run, and return it."""
        for parameter in self._trainable:
            parameter.requires_grad = True
        return self.given

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "given":
            raise AttributeError(name)
        return getattr(self.given, name)

    def name(self) -> ObjectName:
        class_name = getattr(self.given, "__name__", type(self.given).__name__)
        return ObjectName.of(OBJECT_PREFIX + class_name.strip("<>"), self)


@contextmanager
def copies_of_modules() -> Iterator[None]:
    """Build with copies of the given modules in the block, so that the user's stay untouched."""
    earlier = _wants_copies.set(True)
    try:
        yield
    finally:
        _wants_copies.reset(earlier)


def refuse_stored_object(name: str, flag: str, context: str) -> None:
    """Raise if a name only records that an earlier run got an object."""
    if name.startswith(OBJECT_PREFIX):
        raise UnknownComponent(
            f"{context}: it was a {name.removeprefix(OBJECT_PREFIX)} object, which a file cannot "
            f"hold; give it again, as in runner.run({flag}=..., resume=True)"
        )
