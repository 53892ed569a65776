"""Which phases a run has, and the dataset of each."""

from typing import Any

from runner.components.text import to_text
from runner.config.config import FALLBACK, Config, Layer
from runner.config.options import Options
from runner.config.resolve import resolve
from runner.config.slots import DATASET_SLOTS
from runner.console import notice, warn
from runner.engine.build import blamed, build
from runner.engine.randomness import preserved_randomness
from runner.errors import MissingData, UserError
from runner.task import Task

MOST_SAMPLES = 100_000_000


def build_datasets(config: Config, task: Task) -> tuple[Config, dict[str, Any]]:
    """Datasets by phase, and the config with the fallbacks that were taken."""
    wanted = _wanted_phases(config.options)
    datasets = {}
    for phase in wanted:
        slot = f"{phase}_dataset"
        try:
            dataset = _build_checked(config, task, phase)
        except MissingData:
            if not config.left_alone(slot):
                raise
            config, dataset = _fall_back(config, task, phase)
        if dataset is not None and _describe(dataset, config, task, phase, wanted):
            datasets[phase] = dataset
    if not datasets:
        slot = f"{wanted[0]}_dataset"
        raise UserError(f"--{slot}: there is no data for {wanted[0]}; name some with --{slot}")
    return config, datasets


def _wanted_phases(options: Options) -> list[str]:
    if options.inference:
        return ["inference"]
    phases = {
        "training": options.trains,
        "validation": not options.skip_validation,
        "inference": options.render_validation,
    }
    if not any(phases.values()):
        raise UserError("--skip_training and --skip_validation leave nothing to do")
    return [phase for phase, wanted in phases.items() if wanted]


def _build_checked(config: Config, task: Task, phase: str) -> Any:
    slot = f"{phase}_dataset"
    if config[slot] is None:
        return None
    dataset = build(config, slot, slot=slot)
    try:
        size = dataset.__len__()  # len() would overflow at 2**63
        if not size:
            raise UserError("the dataset is empty")
        if size > MOST_SAMPLES:
            raise UserError(f"its {size:,} samples are over the limit of {MOST_SAMPLES:,}")
        task.check_dataset(dataset, phase)
    except UserError as error:
        raise blamed(error, config, slot) from None
    return dataset


def _fall_back(config: Config, task: Task, phase: str) -> tuple[Config, Any]:
    slot = f"{phase}_dataset"
    absent = f"No {phase} data was named, and the default folder of {config[slot]} is absent"
    named = {
        other: config.choice(other)
        for other in DATASET_SLOTS
        if not config.left_alone(other) and config[other]
    }
    choice = task.fallback_dataset(slot, named)
    if choice:
        fallback = resolve([*config.layers, Layer(FALLBACK, choice.as_flags(slot))])
        try:
            dataset = _build_checked(fallback, task, phase)
        except UserError as error:
            absent += f"; {choice.name} cannot stand in ({error})"
        else:
            details = ", ".join(f"{key} {to_text(v)}" for key, v in choice.parameters.items())
            notice(f"{absent}: using {choice.name}" + (f" ({details})" if details else ""))
            return fallback, dataset
    notice(f"{absent}: {phase} is left out")
    return resolve([*config.layers, Layer(FALLBACK, {slot: None})]), None


def _describe(dataset: Any, config: Config, task: Task, phase: str, wanted: list[str]) -> bool:
    """Show the dataset's size and first sample. False if it is of no use to its phase."""
    slot = f"{phase}_dataset"
    try:
        with preserved_randomness():
            sample = task.prepare(dataset[0], phase)
        if sample.target is None and phase != "inference":
            if phase == wanted[0]:
                raise UserError(f"{phase} needs ground truth, and this data has none")
            warn(f"--{slot} {config[slot]} has no ground truth, so {phase} is left out")
            return False
    except UserError as error:
        raise blamed(error, config, slot) from None
    shapes = ", ".join(f"{name} {shape}" for name, shape in sample.shapes().items())
    samples = f"{len(dataset):,} sample{'s' * (len(dataset) != 1)}"
    notice(f"{phase.capitalize()}: {config[slot]}, {samples}; {shapes}")
    return True
