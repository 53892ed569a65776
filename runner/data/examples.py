"""Example inputs for running a model outside a run, as `runner export` and `inspect` do."""

from runner.config.config import Config
from runner.data.collate import make_collator
from runner.data.datasets import build_dataset
from runner.data.streams import first_items
from runner.errors import UserError
from runner.runtime.devices import Devices
from runner.samples import Sample
from runner.task import Task


def example_samples(config: Config, task: Task, size: tuple[int, ...] | None) -> list[Sample]:
    """Return up to three samples of one shape: the task's own, or else the first of a dataset."""
    if samples := task.example_samples(size):
        return samples
    advice = "give one input's shape with --size, or name data with --inference_dataset"
    for slot in reversed(config.slots_of_kind("dataset")):
        if config[slot.name]:
            try:
                dataset = build_dataset(config, task, slot, Devices())
            except UserError as error:
                raise UserError(f"the model needs an example input ({error}); {advice}") from None
            collator = make_collator(config, task, slot.name, dataset)
            samples = [collator.sample(item) for item in first_items(dataset, 3)]
            return [sample for sample in samples if sample.shapes() == samples[0].shapes()]
    raise UserError(f"the model needs an example input; {advice}")
