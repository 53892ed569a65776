"""Which phases a run has, and the dataset of each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from runner.components.lookup import name_for
from runner.components.registry import components, task_of
from runner.components.text import to_text
from runner.config.config import COMMAND_LINE, DEFAULT, FALLBACK, Config, Layer
from runner.config.instantiate import blamed, build
from runner.config.resolve import resolve
from runner.config.slots import Slot
from runner.console import notice, warn
from runner.data.concat import ConcatDataset, members_of
from runner.errors import MissingData, UserError
from runner.model.model_and_loss import needs_target
from runner.runtime.devices import Devices
from runner.runtime.seeding import preserve_rng_state
from runner.samples import Sample
from runner.task import Task

MOST_SAMPLES = 100_000_000


def build_datasets(
    config: Config, task: Task, devices: Devices, known: Mapping[str, Any], are_fixed: bool
) -> tuple[Config, dict[str, Any]]:
    """Datasets by names such as "training", and the config with its fallbacks and facts.

    `known` and `are_fixed` are for `Task.learn_facts`.
    """
    config = _with_held_out(config, task)
    config = _matched(config, task) if config.options.trains else config
    wanted = wanted_slots(config)
    _check_unused_paths(config, wanted)
    datasets = {}
    for slot in wanted:
        try:
            dataset = build_dataset(config, task, slot, devices)
        except MissingData:
            if not config.left_alone(slot.name):
                raise
            config, dataset = _fall_back(config, task, slot, devices)
        is_essential = slot is wanted[0] or slot.phase == "training"
        if dataset is not None and _describe(dataset, config, task, slot, is_essential):
            datasets[slot.data_name] = dataset
    by_slot = {slot.name: datasets[slot.data_name] for slot in wanted if slot.data_name in datasets}
    trained_on = [s for s in wanted if s.phase == "training" and s.data_name in datasets]
    if trained_on and trained_on != wanted[:1]:
        if "training" not in datasets:
            raise UserError(f"--{trained_on[0].name} is mixed with --training_dataset; name both")
        members = {slot.name: datasets.pop(slot.data_name) for slot in trained_on}
        datasets = {"training": _mixed(members, config), **datasets}
    if not datasets:
        name, phase = wanted[0].name, wanted[0].phase
        meant_inference = phase != "inference" and not config.left_alone("inference_dataset")
        advice = "add --inference to run on the inference set" * meant_inference
        raise UserError(f"there is no data for {phase}; {advice or f'name some with --{name}'}")
    _note_overlaps(datasets)
    return replace(config, facts=task.learn_facts(by_slot, known, are_fixed)), datasets


def _with_held_out(config: Config, task: Task) -> Config:
    if config["training_dataset"] and config.left_alone("validation_dataset"):
        choice = task.held_out(config.choice("training_dataset"))
        if choice:
            return resolve([*config.layers, Layer(FALLBACK, choice.as_flags("validation_dataset"))])
    return config


def _matched(config: Config, task: Task) -> Config:
    filled = [slot for slot in config.slots_of_kind("dataset") if config[slot.name]]
    values = {
        f"{scored.name}_{name}": value
        for scored, trained in product(filled, filled)
        if (scored.phase, trained.phase) == ("validation", "training")
        for name, value in task.matching_settings(
            config.choice(scored.name), config.choice(trained.name)
        ).items()
        if config.settings[f"{scored.name}_{name}"].source == DEFAULT
    }
    return resolve([*config.layers, Layer(FALLBACK, values)]) if values else config


def _note_overlaps(datasets: Mapping[str, Any]) -> None:
    trained_on = labels_of(members_of(datasets.get("training")).values())
    for name, dataset in datasets.items():
        if name.startswith("validation") and overlap(trained_on, labels_of([dataset])):
            notice(f"{name.capitalize()} has scenes that are trained on, which flatters its scores")


def _mixed(members: dict[str, Any], config: Config) -> ConcatDataset:
    mixture = ConcatDataset(members)
    if len(mixture) > MOST_SAMPLES:
        raise UserError(
            f"the training sets together are over the limit of {MOST_SAMPLES:,} samples"
        )
    shares = [f"{len(data) / len(mixture):.1%} {config[slot]}" for slot, data in members.items()]
    notice(f"Mixture: {len(mixture):,} samples; {', '.join(shares)}")
    return mixture


def wanted_slots(config: Config) -> list[Slot]:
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
    return slot.phase != "inference" and needs_target(config.factories["loss"])


def label_free_advice(config: Config) -> str:
    names = [
        name_for(loss, config["task"])
        for loss in components("loss")
        if not needs_target(loss.factory) and task_of(loss) in (None, config["task"])
    ]
    return f"; --loss {' or '.join(names)} does without" * bool(names and config["loss"])


def _check_unused_paths(config: Config, wanted: list[Slot]) -> None:
    """Only those that were typed: a config may well name data that is on another machine."""
    for slot in config.slots_of_kind("dataset"):
        for flag, setting in config.slot_settings(slot.name).items() if slot not in wanted else ():
            is_typed_root = setting.source == COMMAND_LINE and setting.parameter.name == "root"
            if is_typed_root and isinstance(setting.value, Path) and not setting.value.exists():
                raise UserError(f"--{flag}: {setting.value} does not exist")


def build_dataset(config: Config, task: Task, slot: Slot, devices: Devices) -> Any:
    if config[slot.name] is None:
        return None
    dataset = build(config, slot.name, devices, slot=slot.base)
    try:
        is_indexed = getattr(type(dataset), "__getitem__", None) not in (None, Dataset.__getitem__)
        if not (is_indexed and hasattr(dataset, "__len__")):
            raise UserError("a dataset needs __len__ and __getitem__, so that a run can resume")
        size = dataset.__len__()  # len() would overflow at 2**63
        if not size:
            raise UserError("the dataset is empty")
        if size > MOST_SAMPLES:
            raise UserError(f"its {size:,} samples are over the limit of {MOST_SAMPLES:,}")
        task.check_dataset(dataset, slot.phase)
    except UserError as error:
        raise blamed(error, config, slot.name) from None
    return dataset


def _fall_back(config: Config, task: Task, slot: Slot, devices: Devices) -> tuple[Config, Any]:
    absent, root = f"No {slot.phase} data was named", config.settings.get(f"{slot.name}_root")
    if root is None or root.value is not None:
        absent += f", and the default folder of {config[slot.name]} is absent"
    named = {
        other.name: config.choice(other.name)
        for other in config.slots_of_kind("dataset")
        if not config.left_alone(other.name) and config[other.name]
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
    """Show the dataset's size and first sample. False if it is of no use to its phase."""
    chosen = config[slot.name]
    try:
        with preserve_rng_state():
            sample = task.prepare(dataset[0], slot.phase)
        if not isinstance(sample, Sample):
            raise UserError("its prepare() must return a runner.Sample", parameter="task")
        if sample.target is None and needs_labels(config, slot):
            if is_essential:
                cause = f"{slot.phase} needs ground truth, and this data has none"
                raise UserError(cause + label_free_advice(config))
            warn(f"--{slot.name} {chosen} has no ground truth, so {slot.data_name} is left out")
            return False
    except UserError as error:
        raise blamed(error, config, slot.name) from None
    shapes = ", ".join(f"{name} {shape}" for name, shape in sample.shapes().items())
    samples = f"{len(dataset):,} sample{'s' * (len(dataset) != 1)}"
    notice(f"{slot.data_name.capitalize()}: {chosen}, {samples}; {shapes}")
    return True


def labels_of(datasets: Iterable[Any]) -> list[str]:
    labels = (label for dataset in datasets for label in getattr(dataset, "covers", ()))
    return list(dict.fromkeys(map(str, labels)))


def overlap(first: Sequence[str], second: Sequence[str]) -> bool:
    """Labels go from coarse to fine, so "Sintel" overlaps "Sintel/cave_2"."""
    pairs = ((f"{one}/", f"{other}/") for one, other in product(first, second))
    return any(one.startswith(other) or other.startswith(one) for one, other in pairs)
