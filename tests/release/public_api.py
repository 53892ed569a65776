"""Lists what is public: names with their signatures, components, flags and recipes.

Run as a script, it prints the list as JSON. A signature is a list of parameters, in which `name=`
has a default, and those after `*` are keywords only.
"""

import inspect
import json
import pkgutil
import re
from importlib import import_module

import runner
from runner.components.discovery import discover, recipes
from runner.components.registry import components
from runner.components.signature import parameters_of
from runner.config.options import ALIASES, Options
from runner.config.slots import SLOTS

PLUGINS = ("runner_flow", "runner_classify", "runner_detect", "runner_distill")
SUBPACKAGES = ("models", "datasets", "ops", "formats")
#: The plugins' classes whose members the manual tells people to use.
DOCUMENTED = (
    "runner_flow.FlowEstimator",
    "runner_flow.Predictions",
    "runner_flow.datasets.pairs.PairFiles",
)
#: The core's commands, with the function or class that declares their flags.
COMMANDS = {
    "export": "runner.export:export",
    "inspect": "runner.cli.inspection:inspect_checkpoint",
    "compare": "runner.cli.comparing:compare_runs",
    "sweep": "runner.sweeps.options:SweepOptions",
}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("runner")


def signature_of(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    old_names = {new: old for old, new in getattr(function, "renamed_parameters", {}).items()}
    words = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            words.append("**")
        elif parameter.kind is parameter.VAR_POSITIONAL:
            words += ["...", "*"]
        else:
            if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
                words.append("*")
            name = old_names.get(parameter.name, parameter.name)
            words.append(name + ("" if parameter.default is parameter.empty else "="))
    return " ".join(words)


def members_of(cls):
    """Methods, attributes and fields, apart from those that another library's class defines."""
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        assigned = re.findall(r"self\.(\w+)(?=[^\n(]* = )", inspect.getsource(base))
        members |= dict.fromkeys([*assigned, *inspect.get_annotations(base)])
        for name in vars(base):
            value = getattr(cls, name, None)
            members[name] = signature_of(value) if inspect.isroutine(value) else None
    return {name: s for name, s in members.items() if name == "__call__" or name[0] != "_"}


def exported_by(module):
    if hasattr(module, "__all__"):
        return module.__all__
    return [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and not inspect.ismodule(value) and (is_ours(value) or name.isupper())
    ]


def public_names():
    modules = [runner]
    for plugin in map(import_module, PLUGINS):
        inner = {module.name for module in pkgutil.iter_modules(plugin.__path__)}
        modules.append(plugin)
        modules += [import_module(f"{plugin.__name__}.{n}") for n in SUBPACKAGES if n in inner]
    paths = [f"{module.__name__}.{name}" for module in modules for name in exported_by(module)]
    names = {}
    for path in [*paths, *DOCUMENTED]:
        module, _, name = path.rpartition(".")
        value = getattr(import_module(module), name)
        names[path] = None if getattr(value, "_is_protocol", False) else signature_of(value)
        if inspect.isclass(value) and (module == "runner" or path in DOCUMENTED):
            names |= {f"{path}.{member}": s for member, s in members_of(value).items()}
    return names


def flags_of(factory):
    """Each flag, and also each value of a flag that lists its choices."""
    flags = []
    for name, parameter in parameters_of(factory).items():
        if parameter.type or parameter.nested:
            metavar = parameter.type.metavar if parameter.type else ""
            choices = ",".join(re.findall(r"\{(.*?)\}", metavar))
            flags += [name, *(f"{name}={choice}" for choice in choices.split(",") if choice)]
    return [*flags, *getattr(factory, "renamed_parameters", {})]


def public_flags():
    from runner.cli.commands import BUILT_IN

    discover(local=False)
    flags = {"runner": [*flags_of(Options), *SLOTS, *ALIASES], "recipes": [*recipes()]}
    for command in BUILT_IN:
        declared = COMMANDS.get(command)
        flags[f"runner {command}"] = flags_of(pkgutil.resolve_name(declared)) if declared else []
    for component in components():
        if is_ours(component.factory):
            own = flags_of(component.factory)
            if component.kind == "strategy":
                own += [slot.name for slot in component.factory.slots]
            flags[f"{component.kind} {component.qualified_name}"] = own
    return {owner: " ".join(own) for owner, own in flags.items()}


def stored_paths():
    """The module paths that `runner.run` of f26cb28 stored for a class, with their kinds."""
    builtins = [c for c in components() if c.is_builtin and c.kind not in ("command", "format")]
    return {
        f"{c.factory.__module__}.{c.factory.__name__}": f"{c.kind} {c.qualified_name}"
        for c in builtins
        if is_ours(c.factory) or c.name == "MSELoss"
    }


def broken_calls(released, current):
    """Why a call that fitted the released signature may not fit the current one."""
    if released is None:
        return []
    if current is None:
        return ["it can no longer be called"]
    old, new = released.split(), current.split()
    faults = []
    for position, word in enumerate(old):
        name = word.rstrip("=")
        is_positional = "*" not in old[: position + 1] and word != "**"
        if word == "*":
            continue
        if word not in new and f"{name}=" not in new:
            faults.append(f"{name} is now required" if name in new else f"{name} is gone")
        elif is_positional and (
            [each.rstrip("=") for each in new].index(name) != position or "*" in new[:position]
        ):
            faults.append(f"{name} has moved")
    known = {word.rstrip("=") for word in old}
    required = [word for word in new if word.isidentifier() and word not in known]
    return faults + [f"{name} is new and has no default" for name in required]


if __name__ == "__main__":
    listed = {"names": public_names(), "flags": public_flags(), "stored_paths": stored_paths()}
    print(json.dumps(listed, indent=1))
