"""Split pairs into training and validation by whole sequences.

A validation pair next to a training pair would make the score look too good.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from runner import UserError, warn
from runner_flow.datasets.custom.entry import Entry

_Split = tuple[list[Entry], list[Entry]]


def split_by_sequence(entries: Sequence[Entry], fraction: float) -> _Split:
    """Split pairs into (training, validation) by whole sequences, holding out about `fraction`.

    The split is deterministic: it depends on no random seed.
    """
    sequences = _group_sequences(entries)
    wanted = fraction * len(entries)
    if len(sequences) == 1:
        return _hold_out_end(entries, max(round(wanted), 1))
    # Order by a hash of the name, so that adding sequences rarely moves the existing ones.
    sequences.sort(key=lambda members: _hash_key(entries[members[0]]))
    held: set[int] = set()
    for members in sequences:
        count = len(held) + len(members)
        if count < len(entries) and abs(count - wanted) < abs(len(held) - wanted):
            held.update(members)
    held = held or {*min(sequences, key=len)}
    kept = [entry for index, entry in enumerate(entries) if index not in held]
    return kept, [entries[index] for index in sorted(held)]


def _group_sequences(entries: Sequence[Entry]) -> list[list[int]]:
    """Group the indices of `entries` into sequences, by union-find.

    Two pairs are in one sequence if they share a file or a sequence name. If no pair has a sequence
    name and there are several folders, sharing a folder counts too.
    """
    is_named = any(entry.sequence for entry in entries)
    by_folder = not is_named and len({entry.pair.first.parent for entry in entries}) > 1
    parents = list(range(len(entries)))

    def find(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_with: dict[Path | str, int] = {}
    for index, entry in enumerate(entries):
        folder = entry.pair.first.parent if by_folder else None
        keys: list[Path | str | None] = [*entry.pair, entry.sequence, folder]
        for key in filter(None, keys):
            parents[find(index)] = find(first_with.setdefault(key, index))
    sequences = defaultdict(list)
    for index in range(len(entries)):
        sequences[find(index)].append(index)
    return [*sequences.values()]


def _hash_key(entry: Entry) -> bytes:
    return hashlib.sha256(ascii(entry.sequence or entry.pair.first.parts[-2:]).encode()).digest()


def _hold_out_end(entries: Sequence[Entry], count: int) -> _Split:
    """Hold out the last `count` pairs, and drop training pairs that share a frame with them."""
    held = list(entries[-count:])
    seen = {frame for entry in held for frame in entry.pair[:2]}
    kept = [entry for entry in entries[:-count] if seen.isdisjoint(entry.pair[:2])]
    if not kept:
        raise UserError("it leaves no pair to train on", parameter="validation_fraction")
    warn("all pairs are from one sequence, so its end is held out and the scores are optimistic")
    return kept, held
