"""Parsing YAML, JSON, TOML and Python config files into nested dicts and lists."""

import ast
import inspect
import json
import re
import tomllib
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from runner.errors import UserError

MAX_FILE_SIZE = 2**20
_MAX_VALUES = 100_000
_MAX_KEY_PARTS = 32
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\]|\\.)*+"|'[^']*+')[ \t]*+"""
#: A key starts a line, a [table] or an entry of an {inline, table}.
_TOO_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_MAX_KEY_PARTS}}}")
_YAML_SPELLINGS = {"": None, "~": None, "null": None, ".inf": "inf", "-.inf": "-inf"}


def read_yaml(path: Path) -> Any:
    """Read a YAML file safely. Numbers stay strings, and a `UserError` does not name the file."""
    return parse_file(path, ".yaml")


def parse_file(path: Path, language: str = "") -> Any:
    """Parse a config file by its extension. A `UserError` does not name the file."""
    parse = PARSERS.get(language or path.suffix.lower())
    if parse is None:
        raise UserError(f"a config's name ends in {', '.join(PARSERS)}")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise UserError(str(error.strerror).lower()) from None
    if len(raw) > MAX_FILE_SIZE:
        raise UserError(f"it is over the limit of {MAX_FILE_SIZE // 2**20} MiB")
    try:
        return parse(_decode(raw), path)
    except RecursionError:
        raise UserError("it is nested too deeply, or contains itself") from None


def _decode(raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    text = re.sub(r"\r\n?", "\n", text)
    # Text that is pasted from a web page has no-break spaces, up to where the value starts.
    lead_in = r"(?m)^[ \xa0-]*(\w[\w-]*[ \xa0]*[:=]\xa0*)?"
    return re.sub(lead_in, lambda start: start[0].replace("\xa0", " "), text)


def unique_dict(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise UserError(f"{key} is given twice")
        mapping[key] = value
    return mapping


def _parse_yaml(text: str, path: Path) -> Any:
    """Parse YAML but leave scalars as text, since PyYAML reads 1e-4 as text and 010 as 8."""
    seen = 0

    def convert(node: yaml.Node) -> Any:
        nonlocal seen
        seen += 1
        if seen > _MAX_VALUES:  # aliases can multiply a small file
            raise UserError(f"it is over the limit of {_MAX_VALUES:,} values")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _YAML_SPELLINGS.get(node.value.lower(), node.value)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item) for item in node.value]
        mapping = unique_dict((str(convert(key)), convert(value)) for key, value in node.value)
        merged = mapping.pop("<<", [])
        if not isinstance(merged, list):
            merged = [merged]
        for other in merged:
            if not isinstance(other, dict):
                raise UserError(f"line {node.start_mark.line + 1}: << takes a mapping")
            mapping = other | mapping
        return mapping

    try:
        trimmed = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
        root = yaml.compose(trimmed, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = "YAML takes spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise UserError(f"line {mark.line + 1 if mark else 1}: {problem}") from None
    except yaml.YAMLError:
        raise UserError("it holds characters that are not text") from None
    return convert(root) if root else {}


def _parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_dict)
    except ValueError as error:
        raise UserError(f"not valid JSON: {error}") from None


def _parse_toml(text: str, path: Path) -> Any:
    for number, line in enumerate(text.split("\n"), start=1):
        if _TOO_LONG_KEY.search(line):  # tomllib's memory grows with the square of their number
            raise UserError(f"line {number} has a key of over {_MAX_KEY_PARTS} dotted parts")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise UserError(f"not valid TOML: {error}") from None


def _parse_python(text: str, path: Path) -> Any:
    """Run a Python config and return its variables, without imports, functions and _names."""
    names: dict[str, Any] = {"__file__": str(path), "__name__": "config"}
    try:
        exec(compile(text, path, "exec"), names)
    except SyntaxError as error:
        raise UserError(f"line {error.lineno}: {error.msg}") from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)] or [1]
        raise UserError(f"line {lines[-1]}: {error!r}") from None
    imported = {
        alias.asname or alias.name.split(".")[0]
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    return {
        name: value
        for name, value in names.items()
        if not (name.startswith("_") or name in imported or inspect.isfunction(value))
    }


PARSERS: dict[str, Callable[[str, Path], Any]] = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
    ".toml": _parse_toml,
    ".py": _parse_python,
}
