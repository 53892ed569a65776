"""Which of a checkpoint's settings a new command takes over."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.checkpoint.io import Checkpoint
from runner.components.lookup import candidates
from runner.components.signature import aliases_of
from runner.components.text import to_words
from runner.config.config import COMMAND_LINE, FALLBACK, Layer
from runner.config.options import DEVICE_CHOICE, MODE, STARTING, UNSTORED, Options
from runner.config.resolve import find_task
from runner.config.slots import kind_chosen_by, slot_of
from runner.errors import NeedsImports, UserError

_NEVER_INHERITED = (*UNSTORED, *STARTING, *MODE, "plugin")


def inherited_layers(
    checkpoint: Checkpoint, options: Options, layers: Sequence[Layer]
) -> list[Layer]:
    source = str(checkpoint.path)
    stored = Layer(source, checkpoint.config, trusted=False, sources=checkpoint.sources)
    task = find_task([stored.without(lambda flag: flag != "task"), *layers])
    if not checkpoint.config:
        model = task.recognise(checkpoint.weights)
        return [Layer(source, model.as_flags("model"))] if model else []

    if checkpoint.flag == "resume" and options.trains:
        values = checkpoint.training.get("config", checkpoint.config)
        fallbacks = checkpoint.training.get("fallbacks", checkpoint.fallbacks)
        if any(_slot(flag) == "training_dataset" for layer in layers for flag in layer.values):
            # What went with the old training data is chosen anew.
            outdated = {*fallbacks} - {"training_dataset"}
            values = {flag: v for flag, v in values.items() if _slot(flag) not in outdated}
        if any(flag in DEVICE_CHOICE for layer in layers for flag in layer.values):
            values = {flag: v for flag, v in values.items() if flag not in DEVICE_CHOICE}
        whole = replace(stored, values=values).without(_NEVER_INHERITED.__contains__)
        filled_in = {
            flag: value for flag, value in whole.values.items() if _slot(flag) in fallbacks
        }
        return [
            replace(stored, source=FALLBACK, values=filled_in),
            whole.without(filled_in.__contains__),
        ]

    # Scoring and inference take the run's model and data, but none of its limits.
    aliases = aliases_of(task)
    weight_options = [aliases.get(flag, flag) for flag in task.weight_options]

    def is_wanted(flag: str) -> bool:
        slot = slot_of(flag)
        if aliases.get(flag, flag) in ("task", *weight_options) or (slot and slot.kind == "model"):
            return True
        if checkpoint.flag != "resume":
            return False
        if slot and slot.kind == "dataset":
            return slot.name not in checkpoint.fallbacks
        return not options.inference and (flag == "metrics" or _slot(flag) == "loss")

    return [stored.without(lambda flag: not is_wanted(flag))]


def _slot(flag: str) -> str | None:
    slot = slot_of(flag)
    return slot.name if slot else None


def importing_flags(values: Mapping[str, Any]) -> dict[str, list[str]]:
    """The settings that import code, which every command has to give for itself."""
    flags = {"plugin": to_words(values.get("plugin") or [])}
    flags |= {
        f: [v]
        for f, v in values.items()
        if isinstance(v, str) and "." in v and kind_chosen_by(f) not in (None, "task")
    }
    metrics = to_words(values.get("metrics") or [])
    flags["metrics"] = metrics if any("." in name for name in metrics) else []
    return {flag: words for flag, words in flags.items() if words}


def _is_known(flag: str, names: Sequence[str]) -> bool:
    """Whether dotted names are only qualified ones, of plugins that are loaded anyway."""
    kind = kind_chosen_by(flag)
    return kind is not None and all(candidates(kind, name) for name in names)


def needing_imports(
    what: str, stored: Mapping[str, Any], layers: Sequence[Layer]
) -> UserError | None:
    """An error with the whole command, if the one typed lacks imports that a stored run made."""
    typed = {
        flag: to_words(words)
        for layer in layers
        if layer.source == COMMAND_LINE
        for flag, words in layer.values.items()
    }
    needed = {f: words for f, words in importing_flags(stored).items() if not _is_known(f, words)}
    flags = typed | {flag: words for flag, words in needed.items() if flag not in typed}
    if flags == typed:
        return None
    for flag, (name, *_) in needed.items():
        if name.startswith("__main__.") and flag not in typed:
            return UserError(
                f"{what}: its {flag} was defined in a script. Give runner.run the class again, as "
                f"{flag}={name.removeprefix('__main__.')}, or move it to a file in ./plugins"
            )
    return NeedsImports(
        f"{what}: its run imported code, which loading never does. If you trust that code, "
        f"run: {as_command(flags)}"
    )


def as_command(flags: Mapping[str, Sequence[str]]) -> str:
    words = [word for flag, values in flags.items() for word in (f"--{flag}", *values)]
    return shlex.join(["runner", *words])
