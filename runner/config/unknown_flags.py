"""Explaining why a flag is unknown, and what was probably meant."""

from runner.components.lookup import name_for
from runner.components.nested import Takes
from runner.components.registry import components
from runner.components.signature import parameters_of
from runner.config.config import Config
from runner.config.slots import declared_by
from runner.errors import format_names, nearest
from runner.hooks import DatasetHooks, hooks_of


def explain_unknown(flag: str, config: Config) -> str:
    if flag in config.unsettable:
        return f"this parameter cannot be set with a flag: {config.unsettable[flag]}"
    parents = [parent for parent in config.nested if flag.startswith(f"{parent}_")]
    if parents:
        return _explain_nested(flag, max(parents, key=len), config)
    if flag.startswith("metrics_"):
        return "no metric of this run takes it; see `runner --metrics NAME --help`"
    slot = config.slot_of(flag)
    if slot:
        chosen = f"--{slot.name} {config[slot.name] or 'none'}"
        name = flag.removeprefix(f"{slot.name}_")
        owners = [
            name_for(owner, config["task"])
            for owner in components(slot.kind)
            if flag in slot.flags_of(owner.factory, config.task_class)
        ]
        if owners:
            return f"it is a flag of {', '.join(sorted(owners))}, but this run has {chosen}"
        if name in config.task_class.facts:
            return f"no such flag; {name} comes from the data or the checkpoint"
        if name in config.task_class.shared_options:
            return f"no such flag; did you mean --{name}?"
        factory = config.factories[slot.name]
        if name in hooks_of(factory, DatasetHooks).training_only:
            return f"{config[slot.name]} has that flag only in training"
        if factory and name in parameters_of(factory):
            return f"the parameter {name} of {chosen} cannot be set with a flag"
        # Compared without the prefix, which would make every one of them look close.
        own = [each for each in config.slot_settings(slot.name) if each != slot.name]
        if match := nearest(name, [each.removeprefix(f"{slot.name}_") for each in own]):
            return f"no such flag; did you mean --{slot.name}_{match}?"
        if not factory:
            return f"no such flag, since this run has {chosen}"
        return f"no such flag; `runner {chosen} --help` lists those of {config[slot.name]}"
    strategies = components("strategy")
    owners = [c.name for c in strategies if any(s.owns(flag) for s in declared_by(c.factory))]
    if owners:
        chosen = config["strategy"] or "none"
        return f"it is a flag of --strategy {' or '.join(owners)}, but this run's is {chosen}"
    if tasks := [task.name for task in components("task") if flag in parameters_of(task.factory)]:
        return f"it is a flag of --task {' and '.join(tasks)}, but this run's is {config['task']}"
    match = nearest(flag, [*config.settings, "extends", "stages"])
    if match in ("extends", "stages"):
        return f"no such flag; config files have a key `{match}`"
    return f"no such flag; did you mean --{match}?" if match else "no such flag; see --help"


def _explain_nested(flag: str, parent: str, config: Config) -> str:
    argument = config.nested[parent]
    if argument.type.takes in (Takes.LIST, Takes.TUPLE):
        return f"--{parent} has no such item; they are numbered from 0"
    if argument.factory is None:
        return f"no such flag; first name a class with --{parent}"
    own = [
        each.removeprefix(f"{parent}_") for each in config.settings if each.startswith(f"{parent}_")
    ]
    if match := nearest(flag.removeprefix(f"{parent}_"), own):
        return f"no such flag; did you mean --{parent}_{match}?"
    name = getattr(argument.factory, "__name__", config[parent])
    return f"no such flag; {name} has {format_names(own) or 'none'}"
