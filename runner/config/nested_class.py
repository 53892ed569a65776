"""Finding the class of a nested parameter: the one that its flag names, or an implied one."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.components.choices import (
    KIND,
    can_construct,
    choices_for,
    dotted_name,
    names_in,
    spellings,
)
from runner.components.importing import import_dotted
from runner.components.lookup import refuse_broken
from runner.components.nested import Takes
from runner.components.records import field_values, is_record
from runner.components.registry import Component, builtin_plugins, plugin_of
from runner.components.signature import REQUIRED
from runner.components.text import is_plain
from runner.config.config import Layer, NestedArgument
from runner.config.objects import GivenObject, ObjectName, refuse_stored_object
from runner.config.settings import context_of
from runner.errors import UnknownComponent, UserError, error_context, format_names, nearest


def with_named_class(
    argument: NestedArgument, flag: str, name: str, naming: Layer, task: str
) -> NestedArgument:
    """Fill in the class that the layer `naming` has chosen. A checkpoint never causes an import."""
    context, argument = context_of(flag, naming.source), replace(argument, is_set=True)
    if isinstance(naming.values[flag], ObjectName):
        factory = naming.values[flag].factory
        return replace(argument, factory=factory, is_imported=not isinstance(factory, GivenObject))
    refuse_stored_object(name, flag, context)
    groups = choices_for(argument.type, argument.owner, task)
    found = _find_choice(name, groups, naming, context)
    if found and _is_meant_as_a_part(found.factory, argument):
        return replace(argument, factory=found.factory, plugin=found.plugin)
    if found and not naming.trusted:
        raise UnknownComponent(f"{context}: {name} is called only if the command names it")
    if found:
        return replace(argument, factory=found.factory, is_imported=True)
    refuse_broken(name, context)
    if "." not in name:
        names = names_in(groups)
        listed = f"choose from {format_names(names)}, or " if names else ""
        match = nearest(name, names)
        advice = f"did you mean {match}?" if match else f"{listed}give a dotted path"
        raise UnknownComponent(f"{context}: there is no fitting class named {name!r}; {advice}")
    if not naming.trusted:
        raise UnknownComponent(f"{context}: {name} is imported only if the command names it")
    with error_context(context):
        return replace(argument, factory=import_dotted(name), is_imported=True)


def with_implied_class(argument: NestedArgument, default: Any) -> NestedArgument:
    """Fill in the class that needs no naming: the default's, or the annotation's only one."""
    bases = argument.type.bases
    if argument.type.takes is Takes.CLASS:
        if isinstance(default, functools.partial) and not default.args:
            return replace(argument, factory=default.func, preset=default.keywords)
        is_class = inspect.isclass(default) and default is not REQUIRED
        return replace(argument, factory=default) if is_class else argument
    if is_record(type(default)):
        return replace(argument, factory=type(default), preset=_differing_fields(default))
    if len(bases) != 1 or not can_construct(bases[0]):
        return argument
    if isinstance(default, Mapping) and is_record(bases[0]):
        return replace(argument, factory=bases[0], preset=dict(default))
    if default is REQUIRED or (default is None and is_record(bases[0])):
        return replace(argument, factory=bases[0])
    return argument


def _is_meant_as_a_part(factory: Any, argument: NestedArgument) -> bool:
    """Tell whether a checkpoint may choose this. A plugin's other helpers might do anything."""
    if argument.type.bases:
        return True
    is_callable = inspect.isclass(factory) and any("__call__" in vars(b) for b in factory.__mro__)
    return is_callable or is_record(factory)


def _find_choice(
    name: str, groups: list[list[Component]], naming: Layer, context: str
) -> Component | None:
    """Find a class by name. A checkpoint means the one that it was made with."""
    matches = [[choice for choice in group if name in spellings(choice)] for group in groups]
    if source := naming.sources.get(f"{KIND}/{name}"):
        same = [[choice for choice in group if choice.plugin == source] for group in matches]
        # A plugin may have been renamed, but a built-in class must not take its place.
        matches = same if any(same) or plugin_of(source) in builtin_plugins else matches[:2]
    found = list({choice.factory: choice for choice in next(filter(None, matches), [])}.values())
    if len(found) > 1:
        names = " or ".join(dotted_name(choice.factory) for choice in found)
        raise UserError(f"{context}: several classes are named {name}; choose {names}")
    return found[0] if found else None


def _differing_fields(record: Any) -> dict[str, Any]:
    """Return the fields of a default such as `Config(depth=3)`, or none for a bare `Config()`.

    Without them, a field that the record derives from others follows when a flag changes those.
    """
    try:
        usual = field_values(type(record)())
    except Exception:  # It has required fields, or refuses its own defaults.
        return field_values(record)
    return {
        name: value
        for name, value in field_values(record).items()
        if not (is_plain(value) and is_plain(usual[name]) and value == usual[name])
    }
