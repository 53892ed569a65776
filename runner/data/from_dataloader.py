"""Taking over a DataLoader that `runner.run` is given: its dataset, batching and sampling."""

from typing import Any

from torch.utils import data

from runner.config.objects import GivenObject
from runner.console import warn
from runner.data.streams import is_stream, size_of
from runner.errors import UserError
from runner.samples import Phase


def unpack_dataloader(
    loader: data.DataLoader[Any], slot: str
) -> tuple[GivenObject, dict[str, Any]]:
    """Return a DataLoader's dataset with its hooks, and the flags that its settings mean.

    The run makes a loader of its own from these, so that it can resume and split the data.
    """
    if loader.batch_size is None:
        raise UserError(f"{slot}: its DataLoader needs a batch_size, and no batch_sampler")
    dataset, sampler, hooks = loader.dataset, loader.sampler, dict[str, Any]()
    trains = slot.startswith(Phase.TRAINING)
    if isinstance(sampler, data.SubsetRandomSampler):
        dataset = data.Subset(dataset, [int(index) for index in sampler.indices])
    elif isinstance(sampler, data.WeightedRandomSampler) and trains:
        if not sampler.replacement:
            raise UserError(f"{slot}: a WeightedRandomSampler needs replacement=True")
        hooks["sampling_weights"] = sampler.weights
    elif isinstance(sampler, data.SequentialSampler):
        if trains:
            warn(f"{slot}: training shuffles its samples, although its DataLoader does not")
    elif not (
        is_stream(dataset) or isinstance(sampler, data.RandomSampler | data.DistributedSampler)
    ):
        raise UserError(
            f"{slot}: a run cannot resume the sampler {type(sampler).__name__}; give the dataset "
            "`sampling_weights`, or make it an IterableDataset"
        )
    is_random = isinstance(sampler, data.RandomSampler | data.WeightedRandomSampler)
    if is_random and size_of(sampler) != size_of(dataset):
        warn(f"{slot}: an epoch has as many samples as the dataset, not its sampler's num_samples")
    if loader.worker_init_fn:
        warn(f"{slot}: its worker_init_fn is not called; the run seeds and splits the data itself")
    given = GivenObject(dataset)
    if loader.collate_fn is not data.default_collate:
        hooks["collate_fn"] = loader.collate_fn
    vars(given).update(hooks)
    size_flag = "inference_batch_size" if slot.startswith(Phase.INFERENCE) else "batch_size"
    return given, {size_flag: loader.batch_size, "number_workers": loader.num_workers}
