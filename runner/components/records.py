"""Records, which are classes of named fields: dataclasses, attrs, pydantic and typed dicts."""

import dataclasses
import inspect
import typing
from collections.abc import Mapping
from typing import Any

_NO_DEFAULT: Any = inspect.Parameter.empty


def is_record(cls: Any) -> bool:
    """Tell whether a class only holds named fields, as a dataclass of settings does."""
    if not inspect.isclass(cls):
        return False
    markers = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__", "_field_defaults")
    return _is_typed_dict(cls) or any(hasattr(cls, marker) for marker in markers)


def declared_fields(cls: Any) -> list[inspect.Parameter] | None:
    """List the fields of a record whose `__init__` does not show them. For others, return None."""
    if _is_typed_dict(cls):
        return [_keyword(name, hint, _NO_DEFAULT) for name, hint in cls.__annotations__.items()]
    if inspect.isclass(cls) and hasattr(cls, "__pydantic_fields__"):
        return [
            _keyword(field.alias or name, field.annotation, _pydantic_default(field))
            for name, field in cls.__pydantic_fields__.items()
        ]
    return None


def field_default(cls: Any, declared: inspect.Parameter) -> Any:
    """Return a parameter's default. If it is a field with a default factory, call that."""
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            if field.name == declared.name and field.default_factory is not dataclasses.MISSING:
                return field.default_factory()
    for field in getattr(cls, "__attrs_attrs__", ()):
        has_factory = hasattr(field.default, "factory") and not field.default.takes_self
        if field.alias == declared.name and has_factory:
            return field.default.factory()
    return declared.default


def field_descriptions(cls: Any) -> dict[str, str]:
    """Return the descriptions that a pydantic model gives its fields."""
    fields = getattr(cls, "__pydantic_fields__", {})
    return {f.alias or name: f.description for name, f in fields.items() if f.description}


def may_omit(cls: Any, name: str) -> bool:
    """Tell whether a field is a key that a TypedDict need not have."""
    if not _is_typed_dict(cls):
        return False
    # __optional_keys__ misses a NotRequired whose annotation is still a string.
    return name in cls.__optional_keys__ or "NotRequired[" in str(cls.__annotations__[name])


def field_values(record: Any) -> dict[str, Any]:
    """Return a record's values by the keywords that its constructor takes."""
    if isinstance(record, Mapping):
        return dict(record)
    cls = type(record)
    if hasattr(cls, "__pydantic_fields__"):
        keywords = {name: f.alias or name for name, f in cls.__pydantic_fields__.items()}
    elif hasattr(cls, "__attrs_attrs__"):
        keywords = {field.name: field.alias for field in cls.__attrs_attrs__ if field.init}
    elif dataclasses.is_dataclass(cls):
        keywords = {field.name: field.name for field in dataclasses.fields(cls) if field.init}
    else:
        keywords = {name: name for name in cls._fields}
    return {keyword: getattr(record, name) for name, keyword in keywords.items()}


def _is_typed_dict(cls: Any) -> bool:
    # typing.is_typeddict does not know those of typing_extensions.
    return typing.is_typeddict(cls) or (inspect.isclass(cls) and hasattr(cls, "__optional_keys__"))


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _pydantic_default(field: Any) -> Any:
    if field.is_required():
        return _NO_DEFAULT
    return field.get_default(call_default_factory=True, validated_data={})
