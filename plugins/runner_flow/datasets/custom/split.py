"""Holding out whole sequences: a pair next to one that was trained on would flatter the score."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from runner import UserError, warn
from runner_flow.datasets.custom.entry import Entry

_Split = tuple[list[Entry], list[Entry]]


def split_by_sequence(entries: Sequence[Entry], share: float) -> _Split:
    """The pairs to train on and those to validate on. It depends on nothing but the listing."""
    sequences = _sequences(entries)
    wanted = share * len(entries)
    if len(sequences) == 1:
        return _split_end_off(entries, max(round(wanted), 1))
    # Shuffled by name, so that new sequences mostly leave the old ones on their side.
    sequences.sort(key=lambda members: _shuffling_key(entries[members[0]]))
    held: set[int] = set()
    for members in sequences:
        count = len(held) + len(members)
        if count < len(entries) and abs(count - wanted) < abs(len(held) - wanted):
            held.update(members)
    held = held or {*min(sequences, key=len)}
    kept = [entry for place, entry in enumerate(entries) if place not in held]
    return kept, [entries[place] for place in sorted(held)]


def _sequences(entries: Sequence[Entry]) -> list[list[int]]:
    """Pairs are of one sequence if they share a file, a name or, failing names, a folder."""
    is_named = any(entry.sequence for entry in entries)
    by_folder = not is_named and len({entry.pair.first.parent for entry in entries}) > 1
    leaders = list(range(len(entries)))

    def leader_of(place: int) -> int:
        while leaders[place] != place:
            leaders[place] = leaders[leaders[place]]
            place = leaders[place]
        return place

    first_with: dict[Path | str, int] = {}
    for place, entry in enumerate(entries):
        folder = entry.pair.first.parent if by_folder else None
        marks: list[Path | str | None] = [*entry.pair, entry.sequence, folder]
        for mark in filter(None, marks):
            leaders[leader_of(place)] = leader_of(first_with.setdefault(mark, place))
    sequences = defaultdict(list)
    for place in range(len(entries)):
        sequences[leader_of(place)].append(place)
    return [*sequences.values()]


def _shuffling_key(entry: Entry) -> bytes:
    return hashlib.sha256(ascii(entry.sequence or entry.pair.first.parts[-2:]).encode()).digest()


def _split_end_off(entries: Sequence[Entry], count: int) -> _Split:
    held = list(entries[-count:])
    seen = {frame for entry in held for frame in entry.pair[:2]}
    kept = [entry for entry in entries[:-count] if seen.isdisjoint(entry.pair[:2])]
    if not kept:
        raise UserError("it leaves no pair to train on", parameter="validation_share")
    warn("the pairs are all of one sequence, so its end is held out, which flatters the scores")
    return kept, held
