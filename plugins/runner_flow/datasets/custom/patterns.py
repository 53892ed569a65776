"""Pairs from patterns like img/*_a.png: files whose stars stand for the same text go together."""

import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from runner import UserError
from runner_flow.datasets.custom.entry import Entry
from runner_flow.datasets.pairs import Pair, warn_of_incomplete
from runner_flow.datasets.roots import list_folder

_MOST_STARS_IN_A_NAME = 3
#: By what a pattern's stars stand for.
_Matches = dict[tuple[str, ...], Path]


def match_patterns(root: Path, patterns: Mapping[str, str]) -> list[Entry]:
    if "masks" in patterns and "flows" not in patterns:
        raise UserError("masks need flows", parameter="masks")
    found = {name: _matches(root, pattern, name) for name, pattern in patterns.items()}
    firsts = found["frames1"]
    for name, matches in found.items():
        if not matches.keys() & firsts.keys():
            theirs, ours = (" and ".join(next(iter(each))) for each in (matches, firsts))
            raise UserError(
                f"its stars stand for text like {theirs}, but those of frames1 for {ours}", name
            )
    if "frames2" not in found:
        neighbours = pairwise(firsts.items())
        found["frames2"] = {key: b for (key, a), (_, b) in neighbours if a.parent == b.parent}
        firsts = {key: firsts[key] for key in found["frames2"]}

    entries, missing = [], []
    for key, first in firsts.items():
        if lacking := [name for name in patterns if key not in found[name]]:
            missing.append(root / _filled(patterns[lacking[0]], key))
        else:
            flow, mask = (found.get(name, {}).get(key) for name in ("flows", "masks"))
            entries.append(Entry(Pair(first, found["frames2"][key], flow), mask))
    if not entries:
        raise UserError("no file has a second frame and all else that was named", "frames1")
    warn_of_incomplete(missing)
    return entries


def _matches(root: Path, pattern: str, parameter: str) -> _Matches:
    """In natural order, without hidden files. Brackets and the like are plain letters."""
    parts = Path(pattern.replace("\\", "/")).parts
    parts = (str(Path.home()), *parts[1:]) if parts[:1] == ("~",) else parts
    if any("**" in part or part.count("*") > _MOST_STARS_IN_A_NAME for part in parts):
        raise UserError(
            f"write one * for each level of folders, and up to {_MOST_STARS_IN_A_NAME} in a name",
            parameter,
        )
    places: _Matches = {(): root}
    for part in parts:
        if "*" not in part:
            places = {key: place / part for key, place in places.items()}
            continue
        form = re.compile("(.*)".join(map(re.escape, part.split("*"))), re.IGNORECASE)
        places = {
            (*key, *match.groups()): place / name
            for key, place in places.items()
            for name in list_folder(place)
            if (match := form.fullmatch(name))
        }
    files = {key: path for key, path in places.items() if path.is_file()}
    if not files:
        raise UserError(f"no file matches {root / pattern}", parameter)
    return files


def _filled(pattern: str, texts: tuple[str, ...]) -> str:
    remaining = iter(texts)
    return re.sub(r"\*", lambda star: next(remaining, "*"), pattern)
