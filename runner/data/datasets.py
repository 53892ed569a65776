"""Building a run's datasets, with fallbacks for those that the user did not name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from runner.components.lookup import name_for
from runner.components.registry import components, task_of
from runner.components.text import to_text
from runner.config.config import COMMAND_LINE, DEFAULT, FALLBACK, Config, Layer
from runner.config.instantiate import build, errors_of_slot
from runner.config.resolve import resolve
from runner.config.slots import Slot
from runner.console import notice, warn
from runner.data.collate import make_collator
from runner.data.concat import NamedConcatDataset, members_of
from runner.data.loader import IndexedLoader, Loader
from runner.data.stream_loader import StreamLoader
from runner.data.streams import first_items, has_getitem, is_stream, size_of
from runner.errors import MissingData, UserError, format_names, pluralize
from runner.hooks import DatasetHooks, StrategyHooks, hooks_of, needs_target
from runner.runtime.devices import Devices
from runner.runtime.distributed import as_only_process
from runner.runtime.seeding import preserve_rng_state
from runner.samples import Phase, Sample
from runner.task import Task

MAX_SAMPLES = 100_000_000


def build_datasets(
    config: Config, task: Task, devices: Devices, known: Mapping[str, Any], are_fixed: bool
) -> tuple[Config, dict[str, Any]]:
    """Build the datasets, by names such as "training" and "validation2".

    Also return the config, with the fallbacks that were taken and the dataset metadata. `known`
    and `are_fixed` are passed to `Task.learn_facts`.
    """
    config = _with_held_out(config, task)
    if config.options.trains:
        config = _with_matching_settings(config, task)
    wanted = wanted_slots(config)
    _check_unused_paths(config, wanted)
    datasets = {}
    for slot in wanted:
        try:
            dataset = build_dataset(config, task, slot, devices)
        except MissingData:
            if not config.is_unset(slot.name):
                raise
            config, dataset = _fall_back(config, task, slot, devices)
        is_essential = slot is wanted[0] or slot.phase == Phase.TRAINING
        if dataset is not None and _describe(dataset, config, task, slot, is_essential):
            datasets[slot.data_name] = dataset
    by_slot = {slot.name: datasets[slot.data_name] for slot in wanted if slot.data_name in datasets}
    trained_on = [s for s in wanted if s.phase == Phase.TRAINING and s.data_name in datasets]
    if trained_on and trained_on != wanted[:1]:
        if "training" not in datasets:
            raise UserError(f"--{trained_on[0].name} is mixed with --training_dataset; name both")
        members = {slot.name: datasets.pop(slot.data_name) for slot in trained_on}
        datasets = {"training": _concatenate(members, config), **datasets}
    if not datasets:
        name, phase = wanted[0].name, wanted[0].phase
        advice = f"name some with --{name}"
        if phase != Phase.INFERENCE and not config.is_unset("inference_dataset"):
            advice = "add --inference to run on the inference set"
        raise UserError(f"there is no data for {phase}; {advice}")
    seen = labels_of(members_of(datasets.get("training")).values())
    for slot in wanted:
        if slot.phase == Phase.VALIDATION and overlap(seen, labels_of([by_slot.get(slot.name)])):
            name = slot.data_name.capitalize()
            notice(f"{name} has scenes that are trained on, which flatters its scores")
    of_inputs = task.learn_input_facts(by_slot, known, are_fixed)
    known = {name: value for name, value in known.items() if name not in task.input_facts}
    facts = {**task.learn_facts(by_slot, known, are_fixed), **of_inputs}
    return replace(config, facts=facts), datasets


def _with_held_out(config: Config, task: Task) -> Config:
    if config["training_dataset"] and config.is_unset("validation_dataset"):
        choice = task.held_out(config.choice("training_dataset"))
        if choice:
            return resolve([*config.layers, Layer(FALLBACK, choice.as_flags("validation_dataset"))])
    return config


def _with_matching_settings(config: Config, task: Task) -> Config:
    """Give the validation sets the settings that the task copies from the training sets."""
    filled = [slot for slot in config.slots_of_kind("dataset") if config[slot.name]]
    values: dict[str, Any] = {}
    for slot, other in product(filled, filled):
        if slot.phase == Phase.VALIDATION and other.phase == Phase.TRAINING:
            matched = task.matching_settings(config.choice(slot.name), config.choice(other.name))
            values |= {f"{slot.name}_{name}": value for name, value in matched.items()}
    values = {flag: v for flag, v in values.items() if config.settings[flag].source == DEFAULT}
    return resolve([*config.layers, Layer(FALLBACK, values)]) if values else config


def _concatenate(members: dict[str, Any], config: Config) -> NamedConcatDataset:
    for slot, dataset in members.items():
        if is_stream(dataset):
            raise UserError(
                f"--{slot} {config[slot]}: a stream cannot be mixed with other datasets"
            )
    combined = NamedConcatDataset(members)
    if len(combined) > MAX_SAMPLES:
        raise UserError(f"the training sets together are over the limit of {MAX_SAMPLES:,} samples")
    parts = [f"{len(data) / len(combined):.1%} {config[slot]}" for slot, data in members.items()]
    notice(f"Mixture: {len(combined):,} samples; {', '.join(parts)}")
    return combined


def wanted_slots(config: Config) -> list[Slot]:
    """List the dataset slots of the phases that this run has."""
    options = config.options
    phases = {
        "training": options.trains,
        "validation": not (options.skip_validation or options.inference),
        "inference": options.inference or options.render_validation,
    }
    if not any(phases.values()):
        raise UserError("--skip_training and --skip_validation leave nothing to do")
    return [slot for slot in config.slots_of_kind("dataset") if phases[slot.phase]]


def needs_labels(config: Config, slot: Slot) -> bool:
    return slot.phase != Phase.INFERENCE and config.needs_target


def _unsupervised_advice(config: Config) -> str:
    names = [
        name_for(loss, config["task"])
        for loss in components("loss")
        if not needs_target(loss.factory) and task_of(loss) in (None, config["task"])
    ]
    ways = [f"--loss {name}" for name in names if config["loss"]]
    for strategy in components("strategy"):
        if config.options.trains and not hooks_of(strategy.factory, StrategyHooks).needs_target:
            ways.append(f"--strategy {strategy.name}")
    return f"; {' or '.join(ways)} does without" if ways else ""


def _check_unused_paths(config: Config, wanted: list[Slot]) -> None:
    """Refuse a missing folder on the command line, even in a slot that this run does not use."""
    for slot in config.slots_of_kind("dataset"):
        if slot in wanted:
            continue
        # Only the command line counts: a config may well name data that is on another machine.
        for flag, setting in config.slot_settings(slot.name).items():
            is_typed_root = setting.source == COMMAND_LINE and setting.parameter.name == "root"
            if is_typed_root and isinstance(setting.value, Path) and not setting.value.exists():
                raise UserError(f"--{flag}: {setting.value} does not exist")


def build_dataset(config: Config, task: Task, slot: Slot, devices: Devices) -> Any:
    """Construct and check the dataset in a slot. Return None for an empty slot."""
    if config[slot.name] is None:
        return None
    dataset = build(config, slot.name, devices, slot=slot.base)
    if is_stream(dataset) and devices.world.size > 1:
        with as_only_process():  # It may have taken its rank's part, and the loader splits it too.
            dataset = build(config, slot.name, devices, slot=slot.base)
    with errors_of_slot(config, slot.name):
        _check_size(dataset)
        task.check_dataset(dataset, slot.phase)
    return dataset


def _check_size(dataset: Any) -> None:
    if isinstance(dataset, Mapping) and dataset and all(isinstance(key, str) for key in dataset):
        raise UserError(
            f"it gives several datasets ({format_names(list(dataset))}); choose a split"
        )
    if isinstance(dataset, Iterator) and not isinstance(dataset, Dataset):
        raise UserError("an iterator can be read only once; give a class with __iter__")
    if is_stream(dataset):
        size = len(first_items(dataset, 1))
    elif hasattr(dataset, "__len__") and has_getitem(dataset):
        size = dataset.__len__()  # len() would overflow at 2**63
    else:
        raise UserError("a dataset needs __len__ and __getitem__, or else __iter__")
    if not size:
        raise UserError("the dataset is empty")
    if size > MAX_SAMPLES:
        raise UserError(f"its {size:,} samples are over the limit of {MAX_SAMPLES:,}")


def make_loader(dataset: Any, slot: Slot, config: Config, task: Task, devices: Devices) -> Loader:
    loader_class = StreamLoader if is_stream(dataset) else IndexedLoader
    return loader_class(dataset, slot, config, task, devices)


def _fall_back(config: Config, task: Task, slot: Slot, devices: Devices) -> tuple[Config, Any]:
    """Replace a default dataset whose folder is absent by the task's fallback, or by none."""
    absent, root = f"No {slot.phase} data was named", config.settings.get(f"{slot.name}_root")
    if root is None or root.value is not None:
        absent += f", and the default folder of {config[slot.name]} is absent"
    named = {
        other.name: config.choice(other.name)
        for other in config.slots_of_kind("dataset")
        if not config.is_unset(other.name) and config[other.name]
    }
    choice = task.fallback_dataset(slot.name, named)
    if choice:
        fallback = resolve([*config.layers, Layer(FALLBACK, choice.as_flags(slot.name))])
        try:
            dataset = build_dataset(fallback, task, slot, devices)
        except UserError as error:
            absent += f"; {choice.name} cannot stand in ({error})"
        else:
            details = ", ".join(f"{key} {to_text(v)}" for key, v in choice.parameters.items())
            notice(f"{absent}: using {choice.name}" + (f" ({details})" if details else ""))
            return fallback, dataset
    notice(f"{absent}: {slot.phase} is left out")
    return resolve([*config.layers, Layer(FALLBACK, {slot.name: None})]), None


def _describe(dataset: Any, config: Config, task: Task, slot: Slot, is_essential: bool) -> bool:
    """Print a dataset's size and shapes. Return False if it lacks the labels that it needs."""
    chosen = config[slot.name]
    with errors_of_slot(config, slot.name):
        with preserve_rng_state():
            (item,) = first_items(dataset, 1)
            sample = make_collator(config, task, slot.name, dataset).sample(item)
        if not isinstance(sample, Sample):
            raise UserError("its prepare() must return a runner.Sample", parameter="task")
        if sample.target is None and needs_labels(config, slot):
            if is_essential:
                cause = f"{slot.phase} needs ground truth, and this data has none"
                raise UserError(cause + _unsupervised_advice(config))
            warn(f"--{slot.name} {chosen} has no ground truth, so {slot.data_name} is left out")
            return False
    shapes = ", ".join(f"{name} {shape}" for name, shape in sample.shapes().items())
    samples = pluralize(size_of(dataset), "sample")
    if is_stream(dataset):
        samples = f"a stream of {samples}" if size_of(dataset) else "a stream"
    notice(f"{slot.data_name.capitalize()}: {chosen}, {samples}; {shapes}")
    return True


def labels_of(datasets: Iterable[Any]) -> list[str]:
    """Collect the datasets' `covers` labels."""
    labels = (label for dataset in datasets for label in hooks_of(dataset, DatasetHooks).covers)
    return list(dict.fromkeys(map(str, labels)))


def overlap(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tell whether two lists of `covers` labels share data: "Sintel" overlaps "Sintel/cave_2"."""
    pairs = ((f"{one}/", f"{other}/") for one, other in product(first, second))
    return any(one.startswith(other) or other.startswith(one) for one, other in pairs)
