"""The trials of a sweep, which several processes take from one study without a lock.

Each attempt at a trial is one entry of the study, written whole in one call. Entries are numbered
in the order of writing. So of two claims to the same attempt the lower number wins, and both
processes can see that.
"""

import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from optuna.distributions import FloatDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState, create_trial

from runner.sweeps.axes import key_of
from runner.sweeps.presence import Presence
from runner.sweeps.space import Values
from runner.sweeps.storage import Study

#: "stopped" is a trial that was left unfinished, for any process to go on with.
State = Literal["running", "stopped", "done", "pruned", "failed"]

_STATES: dict[State, TrialState] = {
    "running": TrialState.RUNNING,
    "done": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "stopped": TrialState.FAIL,
}


@dataclass(frozen=True)
class Trial:
    """A set of values, as its latest attempt has left it.

    Args:
        number: Its place in the order of first claims, from 1.
        token: Tells it from the trials of any other sweep.
        entry: The number of that attempt in the study.
        reports: Its validation scores so far, by epoch.
        notes: The attempt's `owner` and `heartbeat`; then its `outcome`, or its `cause`.
    """

    number: int
    values: Values
    state: State
    score: float | None = None
    token: str = ""
    attempt: int = 0
    entry: int = 0
    reports: Mapping[int, float] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"

    @property
    def is_over(self) -> bool:
        return self.state in ("done", "pruned", "failed")


class Ledger:
    def __init__(self, study: Study, presence: Presence) -> None:
        self._study, self._presence = study, presence

    def trials(self) -> list[Trial]:
        with self._study.opened() as (storage, study):
            entries = storage.get_all_trials(study, deepcopy=False)
        found: dict[str, Trial] = {}
        for entry in (entry for entry in entries if "token" in entry.user_attrs):
            key = key_of(entry.user_attrs["values"])
            if (earlier := found.get(key)) is None:
                found[key] = _trial(len(found) + 1, entry.user_attrs["token"], entry)
            elif entry.user_attrs["attempt"] > earlier.attempt:
                found[key] = _trial(earlier.number, earlier.token, entry)
        return list(found.values())

    def is_abandoned(self, trial: Trial) -> bool:
        if trial.state != "running" or self._presence.vouches_for(trial.notes):
            return False
        # Looked at again, since its process may have recorded it and ended in between.
        now = self.trials()[trial.number - 1]
        return (now.entry, now.state) == (trial.entry, "running")

    def claim(self, values: Values, earlier: Trial | None = None) -> Trial | None:
        """A new trial, or another attempt at an `earlier` one. None if another process has it."""
        token = uuid.uuid4().hex
        notes = {"values": dict(values), "attempt": earlier.attempt + 1 if earlier else 0}
        notes |= {"token": token, "owner": self._presence.owner, "heartbeat": time.time()}
        # For Optuna's own tools. It refuses a list of choices that changes, so those are left out.
        numbers = {
            f: float(v) for f, v in values.items() if type(v) in (int, float) and abs(v) < 1e300
        }
        template = create_trial(
            state=TrialState.RUNNING,
            params=numbers,
            distributions={flag: FloatDistribution(v, v) for flag, v in numbers.items()},
            user_attrs=notes,
            intermediate_values=dict(earlier.reports) if earlier else {},
        )
        with self._study.opened() as (storage, study):
            entry = storage.get_trial_number_from_id(storage.create_new_trial(study, template))
        won = next((trial for trial in self.trials() if trial.entry == entry), None)
        if not won:
            self._close(entry, "stopped", None, {"cause": "another process was quicker"})
        elif earlier and earlier.state == "running":
            self._close(earlier.entry, "stopped", None, {"cause": "its process was gone"})
        return won

    def report(self, trial: Trial, epoch: int, score: float) -> None:
        with self._study.opened() as (storage, study), suppress(UpdateFinishedTrialError):
            entry = storage.get_trial_id_from_study_id_trial_number(study, trial.entry)
            storage.set_trial_intermediate_value(entry, epoch, score)

    def keep(self, trial: Trial) -> bool:
        """Show that it is alive. False if another process has given up waiting and has taken it."""
        with self._study.opened() as (storage, study), suppress(UpdateFinishedTrialError):
            entry = storage.get_trial_id_from_study_id_trial_number(study, trial.entry)
            storage.set_trial_user_attr(entry, "heartbeat", time.time())
            return True
        return False

    def finish(self, trial: Trial, state: State, score: float | None = None, **notes: Any) -> None:
        self._close(trial.entry, state, score, notes)

    def _close(self, number: int, state: State, score: float | None, notes: Values) -> None:
        with self._study.opened() as (storage, study), suppress(UpdateFinishedTrialError):
            entry = storage.get_trial_id_from_study_id_trial_number(study, number)
            for name, note in {**notes, "state": state}.items():
                storage.set_trial_user_attr(entry, name, note)
            storage.set_trial_state_values(
                entry, _STATES[state], None if score is None else [score]
            )


def _trial(number: int, token: str, entry: FrozenTrial) -> Trial:
    notes = entry.user_attrs
    state: State = notes.get("state", "failed") if entry.state.is_finished() else "running"
    return Trial(
        number,
        notes["values"],
        state,
        entry.value,
        token,
        notes["attempt"],
        entry.number,
        entry.intermediate_values,
        notes,
    )
