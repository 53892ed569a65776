"""Training on several datasets at once."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset

from runner.errors import UserError


class NamedConcatDataset(ConcatDataset[Any]):
    """A `ConcatDataset` of the training sets by slot, whose errors say which slot failed."""

    def __init__(self, members: Mapping[str, Any]) -> None:
        super().__init__(members.values())
        self.members = members

    def __getitem__(self, index: int) -> Any:
        try:
            return super().__getitem__(index)
        except UserError as error:
            error.slot = locate(self, index)[0]
            raise


def members_of(training_set: Any) -> Mapping[str, Any]:
    """Return the datasets that make up a training set, by slot."""
    if isinstance(training_set, NamedConcatDataset):
        return training_set.members
    return {"training_dataset": training_set}


def locate(training_set: Any, index: int) -> tuple[str, int]:
    """Return the slot of the dataset that a training sample is from, and its index there."""
    if not isinstance(training_set, NamedConcatDataset):
        return "training_dataset", index
    starts = [0, *training_set.cumulative_sizes]
    position = bisect_right(starts, index) - 1
    return list(training_set.members)[position], index - starts[position]
