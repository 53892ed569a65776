"""The definition of a sweep, which all its trials share. A command must match it to resume."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runner.components.text import Words, to_text, to_words
from runner.config.options import BOOKKEEPING, DEVICE_CHOICE
from runner.errors import UserError
from runner.sweeps.axes import json_key
from runner.sweeps.preflight import Objective
from runner.sweeps.space import Space
from runner.sweeps.store import TrialStore

#: The version of what a sweep stores in its study and its folder.
FORMAT = 1
_MAY_CHANGE = (*BOOKKEEPING, *DEVICE_CHOICE, "save", "upload", "config", "no_local_plugins")


def check_definition(
    store: TrialStore, space: Space, objective: Objective, trial_gpus: int, advice: str
) -> None:
    """Save the definition of a new sweep, or raise if the command differs from the saved one."""
    # Values are compared as given, since resolved paths differ between machines.
    fixed = _normalize_flags(space.fixed_values()) | {"trial_gpus": str(trial_gpus)}
    now = {"format": FORMAT, "goal": str(objective), "varied": sorted(space.flags), "fixed": fixed}
    if store.study_attr("runner") is None and store.is_empty():
        store.set_study_attr("runner", now)
    stored, where = store.study_attr("runner"), store.location
    if not isinstance(stored, dict):
        raise UserError(f"{where}: its study {store.name!r} was not made by runner; {advice}")
    if (version := stored["format"]) > FORMAT:
        raise UserError(f"{where}: its format ({version}) is newer than this runner's ({FORMAT})")
    difference = _describe_change(space.respell(stored["fixed"]), fixed)
    if set(space.respell(dict.fromkeys(stored["varied"]))) != set(space.flags):
        difference = f"that varies {', '.join(stored['varied'])}"
    elif not difference and stored["goal"] != now["goal"]:
        difference = f"for {stored['goal']}"
    if difference:
        if {trial.state for trial in store.trials()} != {"failed"}:
            raise UserError(f"{where} holds a sweep {difference}; {advice}")
        store.clear()  # the user has fixed the command, and there is nothing to keep
        check_definition(store, space, objective, trial_gpus, advice)


def check_varied_files(store: TrialStore, space: Space) -> None:
    """Raise if a file of `--vary config` changed after its use. Trials store only its name."""
    used = {json_key(t.values.get("config")) for t in store.trials() if t.state != "failed"}
    for names, settings in space.varied_files():
        attr, now = f"runner files {json_key(names)}", _normalize_flags(settings)
        stored = store.study_attr(attr)
        if stored is None or (stored != now and json_key(names) not in used):
            store.set_study_attr(attr, now)
        elif difference := _describe_change(space.respell(stored), now):
            raise UserError(
                f"--vary config: the trials so far had a {to_text(names)} {difference}; give the "
                "changed file another name"
            )


def _describe_change(stored: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    for flag in {**stored, **now}:
        if (old := stored.get(flag)) != (new := now.get(flag)):
            was, wanted = (f"is {text[:80]}" if text else "is not given" for text in (old, new))
            return f"in which --{flag} {was}, and here it {wanted}"
    return None


def _normalize_flags(values: Mapping[str, Any]) -> dict[str, str]:
    return {flag: _normalize(raw) for flag, raw in values.items() if flag not in _MAY_CHANGE}


def _normalize(raw: Any) -> str:
    """Spell a value in one way, so that 1e-3 on the command line equals 0.001 in a file."""
    if isinstance(raw, Mapping):
        return json_key({key: _normalize(value) for key, value in raw.items()})
    if isinstance(raw, list | tuple) and any(isinstance(item, Mapping) for item in raw):
        return " ".join(map(_normalize, raw))
    words = ["true"] if isinstance(raw, Words) and not raw else to_words(raw)
    return to_text([_normalize_word(word) for word in words])


def _normalize_word(word: str) -> str:
    with suppress(ValueError):
        return str(int(word))
    with suppress(ValueError):
        return repr(float(word)).removesuffix(".0")
    return word.lower() if word.lower() in ("true", "false", "none") else word
