"""Making batches from a dataset's items: with a `collate_fn`, or by stacking equal shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from runner.config.config import Config
from runner.config.instantiate import build_nested
from runner.config.objects import GivenObject
from runner.console import warn
from runner.data.concat import NamedConcatDataset
from runner.data.streams import first_items
from runner.errors import UserError, describe_exception
from runner.hooks import DatasetHooks, hooks_of
from runner.runtime.seeding import preserve_rng_state, seed_cpu
from runner.samples import Batch, Sample, grouped_by_shape, map_tensors, stack_by_shape
from runner.task import Task, takes_whole_batches

CollateFn = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Collator:
    """Reads items, and turns them into batches through the task."""

    task: Task
    phase: str
    collate_fn: CollateFn | None = None

    def read(
        self, dataset: Any, indices: Sequence[tuple[int, int]], step_seed: int
    ) -> list[tuple[int, Any]]:
        """Read (index, sample) pairs. For a `collate_fn`, the samples are the raw items."""
        samples = []
        for index, seed in indices:
            seed_cpu(seed)
            if self.collate_fn:
                samples.append((index, dataset[index]))
            else:
                samples.append(
                    (index, self.task.read_sample(dataset, index, self.phase, step_seed))
                )
        return samples

    def collate(self, samples: list[tuple[int, Any]]) -> list[Batch]:
        """Turn what `read` returned into batches."""
        if self.collate_fn is None:
            if self.phase == "training" and self.task.target_is_optional:
                samples = grouped_by_shape(samples)  # Only some of them may have labels.
            return stack_by_shape(samples)
        indices, items = map(list, zip(*samples, strict=True))
        collated = self.collate_fn(list(items))
        if takes_whole_batches(type(self.task)):
            stacked = self.task.prepare_batch(collated, self.phase)
            return [Batch(stacked.inputs, stacked.target, stacked.extras, indices)]
        prepared = [self.task.prepare(item, self.phase) for item in _split(collated, items)]
        return stack_by_shape(list(zip(indices, prepared, strict=True)))

    def sample(self, item: Any) -> Sample:
        """Prepare a single item as it would be in a batch, to show or to check it."""
        if self.collate_fn is None:
            return self.task.prepare(item, self.phase)
        (batch,) = self.collate([(0, item)])
        parts = (batch.inputs, batch.target, batch.extras)
        return Sample(*map_tensors(lambda tensor: tensor.squeeze(0), parts))


def make_collator(config: Config, task: Task, slot: str, dataset: Any) -> Collator:
    """Choose the `collate_fn` for a slot's dataset: that of the flag, or else its own."""
    collator = Collator(task, config.slots[slot].phase)
    if config.options.collate_fn:
        if _reads_itself(task):
            warn("with --collate_fn, the task cannot read the samples itself, as for a mosaic")
        return replace(collator, collate_fn=build_nested(config, "collate_fn", config.all_facts))
    members = dataset.members if isinstance(dataset, NamedConcatDataset) else {slot: dataset}
    sources = [hook_source(config, name, member) for name, member in members.items()]
    found = [function for source in sources for function in _collate_fns_of(source)]
    if not any(map(callable, found)):
        return collator
    functions = [getattr(each, "__func__", each) for each in found]
    if any(function != functions[0] for function in functions):
        warn("the training sets differ in their collate_fn, so none is used; give --collate_fn")
        return collator
    with_own = replace(collator, collate_fn=found[0])
    if not takes_whole_batches(type(task)) and (cause := _why_unfit(with_own, dataset)):
        warn(f"the collate_fn of {config[slot]} is not used, as it does not suit the task: {cause}")
        return collator
    return with_own


def hook_source(config: Config, slot: str, dataset: Any) -> Any:
    """Return what has a dataset's hooks. A DataLoader that `runner.run` was given adds its own."""
    return config.factories[slot] if config.is_object(slot) else dataset


def dataset_of(source: Any) -> Any:
    """Return the dataset itself, for what `hook_source` returned."""
    return source.given if isinstance(source, GivenObject) else source


def _collate_fns_of(source: Any) -> list[CollateFn | None]:
    """List a dataset's `collate_fn`, or those of the datasets that torch's wrappers hold."""
    own, dataset = hooks_of(source, DatasetHooks).collate_fn, dataset_of(source)
    if own is None and isinstance(dataset, Subset):
        return _collate_fns_of(dataset.dataset)
    if own is None and isinstance(dataset, ConcatDataset):
        return [function for part in dataset.datasets for function in _collate_fns_of(part)]
    return [own]


def _reads_itself(task: Task) -> bool:
    return type(task).read_sample is not Task.read_sample


def _why_unfit(collator: Collator, dataset: Any) -> str | None:
    if _reads_itself(collator.task):
        return "it reads the samples itself"
    with preserve_rng_state():
        try:
            collator.collate(list(enumerate(first_items(dataset, 3))))
        except Exception as error:
            return str(error) if isinstance(error, UserError) else describe_exception(error)
    return None


def _split(collated: Any, items: list[Any]) -> list[Any]:
    """Undo a `collate_fn`'s stacking, for a task that crops and augments each sample itself."""
    count = len(items)
    if isinstance(collated, list) and [*map(id, collated)] == [*map(id, items)]:
        return collated
    if isinstance(collated, Mapping):
        parts = list(collated.values())
    else:
        parts = list(collated) if isinstance(collated, list | tuple) else [collated]
    if not all(
        getattr(part, "ndim", 1) and hasattr(part, "__len__") and len(part) == count
        for part in parts
    ):
        raise UserError(
            "each part of a batch needs one row for each sample; --task generic takes any batch",
            parameter="collate_fn",
        )
    rows = list(zip(*parts, strict=True))
    if isinstance(collated, Mapping):
        return [dict(zip(collated, row, strict=True)) for row in rows]
    return rows if isinstance(collated, list | tuple) else [row[0] for row in rows]
