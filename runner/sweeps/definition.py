"""What all trials of a sweep share. A command that differs in it is another sweep."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runner.components.text import Words, to_text, to_words
from runner.config.options import BOOKKEEPING, DEVICE_CHOICE
from runner.errors import UserError
from runner.sweeps.axes import key_of
from runner.sweeps.preflight import Objective
from runner.sweeps.retention import Keep
from runner.sweeps.space import Space, without_bare_resume
from runner.sweeps.store import Study, TrialStore

#: The version of what a sweep keeps in its study, and of its folder.
FORMAT = 1
_ATTRIBUTE = "runner"
_FREE = (*BOOKKEEPING, *DEVICE_CHOICE, "save", "upload", "config", "no_local_plugins")


def definition_of(space: Space, objective: Objective, gpus: int) -> dict[str, Any]:
    """As it was typed, since resolved paths differ between machines. `gpus` are a trial's."""
    fixed = {
        flag: _plainly(raw)
        for layer in without_bare_resume(space.fixed_layers)
        for flag, raw in layer.values.items()
        if flag not in (*_FREE, *space.flags)
    }
    fixed["trial_gpus"] = str(gpus)
    return {"format": FORMAT, "goal": str(objective), "varied": sorted(space.flags), "fixed": fixed}


def agree_on(definition: Mapping[str, Any], study: Study, store: TrialStore, way_out: str) -> None:
    """Give a new study its definition, or hold an old one to it."""
    with study.opened() as (storage, number):
        stored = storage.get_study_user_attrs(number).get(_ATTRIBUTE)
        if stored is None and not storage.get_n_trials(number):
            storage.set_study_user_attr(number, _ATTRIBUTE, dict(definition))
        stored = storage.get_study_user_attrs(number).get(_ATTRIBUTE)
    if not isinstance(stored, dict):
        raise UserError(f"{study}: its study {study.name!r} is not runner's; {way_out}")
    if stored["format"] > FORMAT:
        raise UserError(
            f"{study}: its format ({stored['format']}) is newer than this runner's ({FORMAT})"
        )
    if difference := _difference(stored, definition):
        trials = store.trials()
        if not trials or any(trial.state != "failed" for trial in trials):
            raise UserError(f"{study} holds a sweep {difference}; {way_out}")
        study.start_anew()  # the command has been mended, and there is nothing to keep
        agree_on(definition, study, store, way_out)


def agree_on_files(space: Space, study: Study, store: TrialStore) -> None:
    """Trials know a varied config file by its name, so it must stay what it was for them."""
    used = {key_of(t.values.get("config")) for t in store.trials() if t.state != "failed"}
    for names, files in space.varied_files():
        now = {flag: _plainly(raw) for file in files for flag, raw in file.values.items()}
        now = {flag: text for flag, text in now.items() if flag not in _FREE}
        attribute = f"{_ATTRIBUTE} files {key_of(names)}"
        with study.opened() as (storage, number):
            stored = storage.get_study_user_attrs(number).get(attribute)
            if stored is None or (stored != now and key_of(names) not in used):
                storage.set_study_user_attr(number, attribute, stored := now)
        if difference := _changed_flag(stored, now):
            raise UserError(
                f"--vary config: the trials so far had a {to_text(names)} {difference}; give the "
                "changed file another name"
            )


def agree_on_keeping(keep: Keep | None, study: Study) -> Keep:
    """A command that leaves --keep out must not delete what an earlier one has kept."""
    with study.opened() as (storage, number):
        if keep is not None:
            storage.set_study_user_attr(number, f"{_ATTRIBUTE} keep", keep)
        agreed: Keep = storage.get_study_user_attrs(number).get(f"{_ATTRIBUTE} keep", 1)
    return agreed


def _difference(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    if stored["varied"] != now["varied"]:
        return f"that varies {', '.join(stored['varied'])}"
    other_goal = f"for {stored['goal']}" if stored["goal"] != now["goal"] else None
    return _changed_flag(stored["fixed"], now["fixed"]) or other_goal


def _changed_flag(stored: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    for flag in {**stored, **now}:
        if (was := stored.get(flag)) != (wanted := now.get(flag)):
            said = [f"is {text[:80]}" if text else "is not given" for text in (was, wanted)]
            return f"in which --{flag} {said[0]}, and here it {said[1]}"
    return None


def _plainly(raw: Any) -> str:
    """One spelling for a flag's 1e-3 and a file's 0.001."""
    if isinstance(raw, Mapping):
        return key_of({key: _plainly(value) for key, value in raw.items()})
    if isinstance(raw, list | tuple) and any(isinstance(item, Mapping) for item in raw):
        return " ".join(map(_plainly, raw))
    words = ["true"] if isinstance(raw, Words) and not raw else to_words(raw)
    return to_text([*map(_word, words)])


def _word(word: str) -> str:
    with suppress(ValueError):
        return str(int(word))
    with suppress(ValueError):
        return repr(float(word)).removesuffix(".0")
    return word.lower() if word.lower() in ("true", "false", "none") else word
