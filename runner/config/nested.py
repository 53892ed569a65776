"""Turning a component's parameters into flags at any depth, as in `--model_encoder_width`."""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from runner.components import values
from runner.components.nested import NestedType, Takes
from runner.components.records import is_record
from runner.components.signature import (
    REQUIRED,
    Parameter,
    parameter_from,
    parameters_of,
    return_type_of,
    takes_any_keyword,
)
from runner.config.config import DEFAULT, Layer, NestedArgument, Setting
from runner.config.flatten import Pairs, expanded, names_class, nested_flags
from runner.config.nested_class import with_implied_class, with_named_class
from runner.config.objects import GivenObject, ObjectName
from runner.config.settings import context_of, dropped_flags, read_setting, read_settings
from runner.console import warn
from runner.errors import UserError, pluralize

MAX_DEPTH = 20
MAX_ITEMS = 200
_NAME = replace(values.union([values.TEXT, values.NONE]), metavar="NAME")
_COUNT = values.with_rule(values.INT, values.between(0, MAX_ITEMS))
_LENGTH = replace(values.union([_COUNT, values.NONE]), metavar="[NAME ...]")


@dataclass(frozen=True)
class _Owner:
    """A constructor whose parameters become flags.

    Args:
        flag: What its flags start with.
        path: Its place in Python's terms, such as "Net.encoder", for messages.
        outer: The constructors that it is nested in, and itself.
        from_run: The names of the values that the run passes to nested classes, such as
            `num_classes`.
        binds_only_given: Whether it gets only the arguments that flags give, as a partial does.
    """

    flag: str
    path: str
    outer: tuple[Any, ...]
    from_run: Collection[str] = ()
    binds_only_given: bool = False


class _SharedFlag(UserError):
    """Two parameters would have the same flag."""

    flag = ""


class NestedFlags:
    """Resolves components' parameters into settings, and records how to build the nested ones.

    Args:
        stack: The layers. Their nested values are flattened as the classes become known.
        task: The task's name.

    Attributes:
        settings: The settings so far.
        arguments: How to build each nested parameter's value, by flag.
        unstored: The flags that a stored config leaves out, since giving them means something.
        unsettable: The parameters that have no flag, with the reason, by the flag they would have.
        dropped: See `Config.dropped`.
    """

    def __init__(self, stack: list[Layer], task: str) -> None:
        self.stack, self.task = stack, task
        self.settings: dict[str, Setting] = {}
        self.arguments: dict[str, NestedArgument] = {}
        self.unstored: set[str] = set()
        self.unsettable: dict[str, str] = {}
        self.dropped: dict[tuple[str, str], list[str]] = {}
        self._paths: dict[str, str] = {}  # The parameter that has taken each flag.
        self._prefixes: set[str] = set()  # The flags that further flags may start with.
        self._owners: dict[str, _Owner] = {}

    def add_component(
        self,
        prefix: str,
        factory: Any,
        parameters: Mapping[str, Parameter],
        from_run: Collection[str] = (),
        only_given: bool = False,
    ) -> None:
        """Add the flags of a component's parameters. With `only_given`, defaults are not stored."""
        name = getattr(factory, "__name__", prefix)
        self._add_parameters(_Owner(prefix, name, (factory,), from_run, only_given), parameters)

    def add_option(self, flag: str, parameter: Parameter) -> None:
        """Add a flag of the core or of the task."""
        if parameter.nested:
            self._add_nested(flag, parameter, parameter.nested, _Owner("", "", (None,)))
        else:
            self.settings |= read_settings({flag: parameter}, self.stack)

    def drop_defaults(self, unwanted: Callable[[str], bool]) -> None:
        """Forget some of the task's default values."""
        self.stack = [self.stack[0].without(unwanted), *self.stack[1:]]

    def add_free_keywords(self) -> None:
        """Give each unknown flag to the `**kwargs` of the constructor whose prefix it has."""
        while flag := next(filter(self._is_free, self._given_flags()), None):
            owner = self._owners[self._prefix_of(flag)]
            name = flag.removeprefix(f"{owner.flag}_")
            for match in difflib.get_close_matches(name, parameters_of(owner.outer[-1]), 1, 0.8):
                warn(f"--{flag} goes to **kwargs; did you mean --{owner.flag}_{match}?")
            self._add_parameters(owner, {name: _keyword_parameter(owner.outer[-1], name)})

    def _is_free(self, flag: str) -> bool:
        if flag in self.settings or flag in self.unsettable:
            return False
        owner = self._owners.get(self._prefix_of(flag))
        if owner is None or flag == owner.flag or not takes_any_keyword(owner.outer[-1]):
            return False
        return flag.removeprefix(f"{owner.flag}_") not in parameters_of(owner.outer[-1])

    def _prefix_of(self, flag: str) -> str:
        """Return the flag of the innermost slot or nested parameter that a flag starts with."""
        prefix = flag.rpartition("_")[0]
        while prefix and prefix not in self._owners and prefix not in self._prefixes:
            prefix = prefix.rpartition("_")[0]
        return prefix

    def _given_flags(self) -> list[str]:
        # The shortest first, since one that names a class brings the longer ones with it.
        return sorted(
            {flag for layer in self.stack for flag in layer.values}, key=lambda f: (len(f), f)
        )

    # --- One constructor

    def _add_parameters(self, owner: _Owner, parameters: Mapping[str, Parameter]) -> None:
        self._owners[owner.flag] = owner
        by_flag = {f"{owner.flag}_{name}": parameter for name, parameter in parameters.items()}
        nested = {flag: self._nested_type(flag, parameter) for flag, parameter in by_flag.items()}
        for flag, parameter in by_flag.items():
            if nested[flag] or parameter.type:
                self._take(flag, f"{owner.path}.{parameter.name}")
            if nested[flag]:
                self._prefixes.add(flag)
        for flag, parameter in by_flag.items():
            if nested_type := nested[flag]:
                self._add_nested_or_keep_default(flag, parameter, nested_type, owner)
            elif parameter.type:
                self._refuse_objects_in(flag)
                self.settings |= read_settings({flag: parameter}, self.stack)
                is_optional = owner.binds_only_given or parameter.is_from_run
                if is_optional and self.settings[flag].source == DEFAULT:
                    self.unstored.add(flag)
            elif flag not in self._paths:
                self.unsettable[flag] = f"no flag can make its type, {parameter.type_name}"

    def _refuse_objects_in(self, flag: str) -> None:
        """Refuse a list or dict of classes from Python, which a plain flag would read as text."""
        for layer in self.stack:
            value = layer.values.get(flag)
            items = list(value.values()) if isinstance(value, Mapping) else value
            if isinstance(items, list) and any(isinstance(item, ObjectName) for item in items):
                raise UserError(f"--{flag}: its annotation does not say that it holds objects")

    def _take(self, flag: str, path: str) -> None:
        if flag in self._paths:
            error = _SharedFlag(f"--{flag} would set both {self._paths[flag]} and {path}")
            error.flag = flag
            raise error
        self._paths[flag] = path

    def _nested_type(self, flag: str, parameter: Parameter) -> NestedType | None:
        """Return a parameter's nested type. Without one, a given object or class implies it."""
        given = [layer.values[flag] for layer in self.stack if flag in layer.values]
        if given and isinstance(getattr(given[-1], "factory", None), GivenObject):
            return NestedType(Takes.INSTANCE)
        if parameter.nested or (parameter.type and parameter.type.is_mapping):
            return parameter.nested
        for value in reversed(given):
            if isinstance(value, ObjectName) or (names_class(value) and _is_partial(value)):
                return NestedType(Takes.CLASS, may_be_none=True)
            if names_class(value):
                return NestedType(Takes.INSTANCE, may_be_none=True)
        return None

    def _add_nested_or_keep_default(
        self, flag: str, parameter: Parameter, nested: NestedType, owner: _Owner
    ) -> None:
        """Add a nested parameter. An unused one gives way if its flags clash with another's."""
        is_unused = parameter.default is not REQUIRED and not self._given_under(flag)
        tables: list[dict[str, Any]] = [self.settings, self.arguments, self._paths]
        sizes = [len(table) for table in tables]
        try:
            self._add_nested(flag, parameter, nested, owner)
        except _SharedFlag as error:
            if not is_unused:
                raise UserError(f"{error}; rename one of them") from None
            for table, size in zip(tables, sizes, strict=True):
                for added in list(table)[size:]:
                    del table[added]
            self.unsettable[flag] = f"{error}; rename one of them"
            if any(error.flag in layer.values for layer in self.stack if layer.trusted):
                warn(f"{error}, so it sets only the first")

    # --- One nested parameter

    def _add_nested(
        self, flag: str, parameter: Parameter, nested: NestedType, parent: _Owner
    ) -> None:
        if len(parent.outer) > MAX_DEPTH:
            raise UserError(f"--{flag[:80]}...: it is nested more than {MAX_DEPTH} deep")
        self._prefixes.add(flag)
        path = f"{parent.path}.{parameter.name}".lstrip(".")
        if nested.takes in (Takes.LIST, Takes.TUPLE):
            self._add_items(flag, parameter, nested, parent)
            return
        self._expand(flag, nested_flags)
        argument = NestedArgument(
            parent.flag,
            parameter.name,
            nested,
            parent.outer[-1],
            is_annotated=bool(parameter.nested),
        )
        parameter = replace(parameter, nested=nested)
        implied = with_implied_class(argument, parameter.default)
        if implied.factory in parent.outer and not self._given_under(flag):
            implied = argument  # A class that holds one of its own kind would nest for ever.
        naming = self._choose(flag, parameter, getattr(implied.factory, "__name__", None))
        if naming is None:
            argument = implied
        elif self.settings[flag].value is not None:
            argument = with_named_class(
                argument, flag, self.settings[flag].value, naming, self.task
            )
        elif nested.may_be_none or parameter.default is None:
            argument = replace(argument, is_set=True)
        else:
            raise UserError(f"{context_of(flag, naming.source)}: it cannot be none; name a class")
        self.arguments[flag] = argument
        if argument.factory is not None:
            outer = (*parent.outer, argument.factory)
            owner = _Owner(flag, path, outer, parent.from_run, argument.is_partial)
            self._add_class(owner, parameter)

    def _add_class(self, owner: _Owner, parameter: Parameter) -> None:
        """Add the flags of a nested parameter's class, and decide if its default is replaced."""
        argument, given = self.arguments[owner.flag], self._given_under(owner.flag)
        is_required = parameter.default is REQUIRED and not parameter.may_omit
        has_default = parameter.default is not None and parameter.default is not REQUIRED
        amends_default = has_default and not argument.is_set
        parameters = {
            name: replace(
                each,
                default=argument.preset.get(name, each.default),
                may_omit=each.may_omit or argument.is_partial or name in owner.from_run,
                is_from_run=name in owner.from_run and not (amends_default or argument.is_partial),
            )
            for name, each in parameters_of(owner.outer[-1]).items()
        }
        earlier = set(self.settings)
        self._add_parameters(owner, parameters)
        if amends_default:
            is_set = any(map(self._changes_default, given))
        else:
            is_set = bool(given) or is_required
        if not (is_set or amends_default):  # Stored, its flags would bring it into being.
            for flag in self.settings.keys() - earlier:
                unneeded = replace(self.settings[flag].parameter, may_omit=True)
                self.settings[flag] = replace(self.settings[flag], parameter=unneeded)
                self.unstored.add(flag)
        self.arguments[owner.flag] = replace(argument, is_set=is_set)

    def _changes_default(self, flag: str) -> bool:
        if flag in self.arguments:
            return self.arguments[flag].is_set
        return flag not in self.settings or self.settings[flag].changed

    def _add_items(
        self, flag: str, parameter: Parameter, nested: NestedType, parent: _Owner
    ) -> None:
        """Add a list or a tuple. Its flag holds the length, and `flag_0` and so on the items."""
        giving = [position for position, layer in enumerate(self.stack) if flag in layer.values]
        if giving:  # A new list replaces the whole of an older one.
            self._drop_below(giving[-1], flag)
        self._expand(flag, _item_flags)
        own = replace(parameter, type=_LENGTH, default=_describe_default(parameter.default))
        setting = self.settings[flag] = read_settings({flag: own}, self.stack)[flag]
        argument = NestedArgument(parent.flag, parameter.name, nested, parent.outer[-1])
        self.arguments[flag] = replace(argument, is_set=bool(giving))
        if not giving:
            self.unstored.add(flag)
        if not giving or setting.value is None:
            return
        annotations = nested.items * setting.value if nested.takes is Takes.LIST else nested.items
        if len(annotations) != setting.value:
            context = context_of(flag, setting.source)
            raise UserError(f"{context}: expected {len(annotations)} values; got {setting.value}")
        self.arguments[flag] = replace(argument, factory=nested.container, is_set=True)
        path, outer = f"{parent.path}.{parameter.name}", (*parent.outer, parent.outer[-1])
        owner = _Owner(flag, path, outer, parent.from_run)
        items = {str(n): parameter_from(str(n), each) for n, each in enumerate(annotations)}
        self._add_parameters(owner, items)
        del self._owners[flag]  # A list has no **kwargs.

    def _choose(self, flag: str, parameter: Parameter, implied: str | None) -> Layer | None:
        """Read the class's name, and drop the flags that lower layers gave to another class.

        Return the layer that names the class, if any does.
        """
        own = replace(parameter, type=_NAME, default=_describe_default(parameter.default))
        chosen, naming, name, before = Setting(own, own.default, DEFAULT), None, implied, self.stack
        for position, layer in enumerate(before):
            if flag in layer.values:
                value = read_setting(flag, replace(own, default=REQUIRED), layer).value
                if name and not _is_same_name(name, value):
                    self._drop_below(position, flag)
                chosen, naming, name = Setting(own, value, layer.source), layer, value
        if naming is None and implied and parameter.default is not None:
            chosen = Setting(replace(own, default=implied), implied, DEFAULT)
        self.settings[flag] = chosen
        self.dropped |= dropped_flags(flag, chosen, before, self.stack)
        if naming is None:
            self.unstored.add(flag)
        return naming

    # --- The layers

    def _expand(self, flag: str, expand: Callable[[str, Any], Pairs]) -> None:
        self.stack = [
            expanded(layer, flag, expand) if flag in layer.values else layer for layer in self.stack
        ]

    def _drop_below(self, position: int, flag: str) -> None:
        lower = [
            layer.without(lambda f: self._is_under(f, flag)) for layer in self.stack[:position]
        ]
        self.stack = lower + self.stack[position:]

    def _given_under(self, flag: str) -> list[str]:
        given = {each for layer in self.stack for each in layer.values if each.startswith(flag)}
        return [each for each in given if self._is_under(each, flag)]

    def _is_under(self, given: str, flag: str) -> bool:
        """Tell whether a flag belongs to a nested parameter, and not to one with a longer name."""
        if given == flag:
            return True
        return given not in self._paths and self._prefix_of(given) == flag


def _keyword_parameter(factory: Any, name: str) -> Parameter:
    """Type a keyword for `**kwargs`. A function mostly passes it to the class that it returns."""
    made = return_type_of(factory) if inspect.isroutine(factory) else None
    declared = parameters_of(made).get(name) if inspect.isclass(made) else None
    if declared and declared.nested:
        return replace(declared, default=None)
    return Parameter(name, values.ANYTHING)


def _is_same_name(first: Any, second: Any) -> bool:
    """Tell whether two names are equal, but for a module in front of one."""
    first, second = sorted([f".{first}", f".{second}"], key=len)
    return bool(second.endswith(first))


def _describe_default(default: Any) -> Any:
    """Return a default object as the text that `--help` and `--print_config` show."""
    if default is None or default is REQUIRED:
        return default
    if isinstance(default, list | tuple) and not is_record(type(default)):
        return f"({pluralize(len(default), 'item')})"
    default = default.func if isinstance(default, functools.partial) else default
    return getattr(default, "__name__", f"{type(default).__name__}(...)")


def _is_partial(mapping: Mapping[str, Any]) -> bool:
    return str(mapping.get("_partial_")).lower() == "true"


def _item_flags(flag: str, value: Any) -> Pairs:
    """Yield a list's length and its items, as flags. A stored list is already in this form."""
    if isinstance(value, Mapping | ObjectName):
        value = [value]
    elif isinstance(value, str):
        value = value.split()
    if not isinstance(value, list | tuple):
        yield flag, value
    elif len(value) == 1 and re.fullmatch(r"(?i)none|\d+", str(value[0])):
        yield flag, value[0]
    else:
        yield flag, len(value)
        yield from ((f"{flag}_{number}", item) for number, item in enumerate(value[:MAX_ITEMS]))
