"""List frame pairs from globs like img/*_a.png. Files whose `*` match the same text are a pair."""

import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from runner import UserError, list_folder
from runner_flow.datasets.custom.entry import Entry
from runner_flow.datasets.pairs import Pair, warn_incomplete_pairs

_MAX_STARS_PER_NAME = 3
#: Files, keyed by the text that the pattern's stars matched.
_Matches = dict[tuple[str, ...], Path]


def match_patterns(root: Path, patterns: Mapping[str, str]) -> list[Entry]:
    """List the pairs that the patterns for frames1, frames2, flows and masks match."""
    if "masks" in patterns and "flows" not in patterns:
        raise UserError("masks need flows", parameter="masks")
    found = {name: _match(root, pattern, name) for name, pattern in patterns.items()}
    firsts = found["frames1"]
    for name, matches in found.items():
        if not matches.keys() & firsts.keys():
            example, first_example = (" and ".join(next(iter(each))) for each in (matches, firsts))
            raise UserError(
                f"its stars match text like {example}, but those of frames1 match {first_example}",
                name,
            )
    if "frames2" not in found:
        neighbours = pairwise(firsts.items())
        found["frames2"] = {key: b for (key, a), (_, b) in neighbours if a.parent == b.parent}
        firsts = {key: firsts[key] for key in found["frames2"]}

    entries, missing = [], []
    for key, first in firsts.items():
        if absent := [name for name in patterns if key not in found[name]]:
            missing.append(root / _fill_stars(patterns[absent[0]], key))
        else:
            flow, mask = (found.get(name, {}).get(key) for name in ("flows", "masks"))
            entries.append(Entry(Pair(first, found["frames2"][key], flow), mask))
    if not entries:
        raise UserError("no frame has a match in all the other patterns", "frames1")
    warn_incomplete_pairs(missing)
    return entries


def _match(root: Path, pattern: str, parameter: str) -> _Matches:
    """Return the files that a glob matches, keyed by the text that each `*` matched.

    Files are in natural order, and hidden ones are skipped. `*` is the only wildcard.
    """
    parts = Path(pattern.replace("\\", "/")).parts
    parts = (str(Path.home()), *parts[1:]) if parts[:1] == ("~",) else parts
    if any("**" in part or part.count("*") > _MAX_STARS_PER_NAME for part in parts):
        raise UserError(
            f"write one * for each level of folders, and up to {_MAX_STARS_PER_NAME} in a name",
            parameter,
        )
    paths: _Matches = {(): root}
    for part in parts:
        if "*" not in part:
            paths = {key: parent / part for key, parent in paths.items()}
            continue
        regex = re.compile("(.*)".join(map(re.escape, part.split("*"))), re.IGNORECASE)
        paths = {
            (*key, *match.groups()): parent / name
            for key, parent in paths.items()
            for name in list_folder(parent)
            if (match := regex.fullmatch(name))
        }
    files = {key: path for key, path in paths.items() if path.is_file()}
    if not files:
        raise UserError(f"no file matches {root / pattern}", parameter)
    return files


def _fill_stars(pattern: str, texts: tuple[str, ...]) -> str:
    """Replace each `*` in a glob pattern with the next string of `texts`."""
    remaining = iter(texts)
    return re.sub(r"\*", lambda star: next(remaining, "*"), pattern)
