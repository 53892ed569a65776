"""Restoring a checkpoint's settings: all of them to resume, or only the model's to load it."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.checkpoint.io import Checkpoint
from runner.components.lookup import candidates
from runner.components.signature import aliases_of
from runner.components.text import to_words
from runner.config.config import COMMAND_LINE, FALLBACK, Layer, spell_flag
from runner.config.objects import OBJECT_PREFIX
from runner.config.options import DEVICE_CHOICE, MODE, STARTING, UNSTORED, Options
from runner.config.resolve import find_task, names_remote_server
from runner.config.slots import kind_chosen_by, slot_of
from runner.errors import NeedsImports, UserError

_NEVER_RESTORED = (*UNSTORED, *STARTING, *MODE, "plugin")


def restore_config(
    checkpoint: Checkpoint, options: Options, layers: Sequence[Layer]
) -> list[Layer]:
    """Return the checkpoint's settings for this command, as config layers below the user's."""
    source = str(checkpoint.path)
    stored = Layer(source, checkpoint.config, trusted=False, sources=checkpoint.sources)
    if not checkpoint.sources:  # without a record of its plugins, it means the built-in components
        stored = replace(stored, plugin="runner")
    task = find_task([stored.without(lambda flag: flag != "task"), *layers])
    if not checkpoint.config:
        model = task.recognise(checkpoint.weights)
        return [Layer(source, model.as_flags("model"))] if model else []

    if checkpoint.flag == "resume" and options.trains:
        values = checkpoint.training.get("config", checkpoint.config)
        fallbacks = checkpoint.training.get("fallbacks", checkpoint.fallbacks)
        if any(_slot(flag) == "training_dataset" for layer in layers for flag in layer.values):
            # The fallbacks that were chosen for the old training data are chosen again.
            outdated = {*fallbacks} - {"training_dataset"}
            values = {flag: v for flag, v in values.items() if _slot(flag) not in outdated}
        if any(flag in DEVICE_CHOICE for layer in layers for flag in layer.values):
            values = {flag: v for flag, v in values.items() if flag not in DEVICE_CHOICE}
        whole = replace(stored, values=values).without(_NEVER_RESTORED.__contains__)
        chosen = whole.without(lambda flag: _slot(flag) in fallbacks)
        return [replace(whole.without(chosen.values.__contains__), source=FALLBACK), chosen]

    # Evaluation and inference take the run's model and data, but not its other flags.
    aliases = aliases_of(task)
    weight_options = [aliases.get(flag, flag) for flag in task.weight_options]

    def is_wanted(flag: str) -> bool:
        slot = slot_of(flag)
        if aliases.get(flag, flag) in ("task", *weight_options) or (slot and slot.kind == "model"):
            return True
        if checkpoint.flag != "resume":
            return False
        if slot and slot.kind == "dataset":
            is_used = slot.phase == ("inference" if options.inference else "validation")
            was_object = str(checkpoint.config.get(slot.name)).startswith(OBJECT_PREFIX)
            return slot.name not in checkpoint.fallbacks and (is_used or not was_object)
        if flag.startswith("collate_fn"):
            return True
        return not options.inference and flag.partition("_")[0] in ("metrics", "loss")

    return [stored.without(lambda flag: not is_wanted(flag))]


def _slot(flag: str) -> str | None:
    slot = slot_of(flag)
    return slot.name if slot else None


def importing_flags(values: Mapping[str, Any], sources: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the settings that import code or name a server. A checkpoint cannot restore them."""
    flags = {"plugin": to_words(values.get("plugin") or [])}
    flags |= {
        f: [v]
        for f, v in values.items()
        if isinstance(v, str) and "." in v and kind_chosen_by(f) not in (None, "task")
    }
    nested = {
        key.removeprefix("import/"): name
        for key, name in sources.items()
        if key.startswith("import/")
    }
    flags |= {flag: [name] for flag, name in nested.items() if flag in values}
    flags |= {flag: [value] for flag, value in values.items() if names_remote_server(flag, value)}
    metrics = to_words(values.get("metrics") or [])
    flags["metrics"] = metrics if any("." in name for name in metrics) else []
    return {flag: words for flag, words in flags.items() if words}


def _is_known(flag: str, names: Sequence[str]) -> bool:
    """Return whether all dotted `names` refer to registered components, and so need no import."""
    kind = kind_chosen_by(flag)
    return kind is not None and all(candidates(kind, name) for name in names)


def missing_imports_error(
    what: str, stored: Mapping[str, Any], layers: Sequence[Layer], sources: Mapping[str, str]
) -> UserError | None:
    """Return an error naming the flags to add, if a stored run needs imports the command lacks."""
    typed = {
        flag: to_words(words)
        for layer in layers
        if layer.source == COMMAND_LINE
        for flag, words in layer.values.items()
    }
    missing = {
        flag: words
        for flag, words in importing_flags(stored, sources).items()
        if flag not in typed and not _is_known(flag, words)
    }
    if not missing or any(n.startswith(OBJECT_PREFIX) for words in missing.values() for n in words):
        return None
    for flag, (name, *_) in missing.items():
        if name.startswith("__main__."):
            return UserError(
                f"{what}: its {flag} was defined in a script. Give runner.run the class again, as "
                f"{flag}={name.removeprefix('__main__.')}, or move it to a file in ./plugins"
            )
    start = f"{what}: its run imported code, which loading never does. If you trust that code"
    if spell_flag("model", layers) != "--model":  # a teacher's flags are not the typed command
        flags = [f"{spell_flag(flag, layers)} {shlex.join(missing[flag])}" for flag in missing]
        return UserError(f"{start}, add {' '.join(flags)}")
    return NeedsImports(f"{start}, run: {as_command(typed | missing)}")


def as_command(flags: Mapping[str, Sequence[str]]) -> str:
    words = [word for flag, values in flags.items() for word in (f"--{flag}", *values)]
    return shlex.join(["runner", *words])
