"""Several training sets as one."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from runner.errors import UserError


class ConcatDataset:
    """Their samples one after another, which an epoch shuffles together.

    Args:
        members: By slot.
    """

    def __init__(self, members: Mapping[str, Any]) -> None:
        self.members = members
        self._starts = list(accumulate(map(len, members.values()), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        slot, own_index = self.locate(index)
        try:
            return self.members[slot][own_index]
        except UserError as error:
            error.slot = slot
            raise

    def locate(self, index: int) -> tuple[str, int]:
        position = bisect_right(self._starts, range(len(self))[index]) - 1
        return list(self.members)[position], index - self._starts[position]


def members_of(training_set: Any) -> Mapping[str, Any]:
    if isinstance(training_set, ConcatDataset):
        return training_set.members
    return {"training_dataset": training_set}


def locate(training_set: Any, index: int) -> tuple[Any, int]:
    """The dataset that a sample comes from, and its index there."""
    if not isinstance(training_set, ConcatDataset):
        return training_set, index
    slot, own_index = training_set.locate(index)
    return training_set.members[slot], own_index
