"""The callbacks that `--callback` chooses. Each is built once, however many stages it serves."""

import difflib
import inspect
from contextlib import ExitStack
from typing import Any

from runner.callbacks.base import Callback, RunInfo, combine
from runner.components.kinds import EVENTS
from runner.components.signature import parameters_of
from runner.config.config import Config
from runner.config.instantiate import build
from runner.console import warn
from runner.runtime.devices import Devices


class ChosenCallbacks:
    """Builds, starts and closes the user's callbacks.

    A stage keeps the previous stage's object, unless it changes that callback's flags.
    """

    def __init__(self) -> None:
        # Both are by the stage's index, from 0.
        self._configs: dict[int, Config] = {}
        self._by_stage: dict[int, dict[str, Any]] = {}
        self._open: list[Any] = []

    def of_stage(self, stage: int, config: Config, devices: Devices) -> dict[str, Any]:
        """Return a stage's callbacks by slot, and build those that do not exist yet."""
        if stage not in self._by_stage:
            self._configs[stage] = config
            callbacks = self._by_stage[stage] = {}
            for slot in (slot.name for slot in config.slots_of_kind("callback")):
                if self.is_kept(stage, slot):
                    callbacks[slot] = self._by_stage[stage - 1][slot]
                elif config[slot]:
                    callbacks[slot] = build(config, slot, devices)
                    self._open.append(callbacks[slot])
        return self._by_stage[stage]

    def is_kept(self, stage: int, slot: str) -> bool:
        """Tell whether a stage uses the same object in a slot as the stage before it."""
        if slot not in self._by_stage.get(stage - 1, {}) or slot not in self._configs[stage].slots:
            return False
        return _arguments(self._configs[stage - 1], slot) == _arguments(self._configs[stage], slot)

    def start_stage(self, run: RunInfo) -> None:
        """Close the callbacks that the stage has dropped, and start its new ones."""
        stage = run.stage - 1
        for slot, callback in self._by_stage.get(stage - 1, {}).items():
            if not self.is_kept(stage, slot):
                self._open = [each for each in self._open if each is not callback]
                combine([callback]).close()
        for slot, callback in self._by_stage[stage].items():
            if not self.is_kept(stage, slot):
                _warn_of_unusable_methods(callback, f"--{slot} {self._configs[stage][slot]}")
                combine([callback]).run_started(run)

    def close(self) -> None:
        """Close all that are still open, even if one of them fails."""
        callbacks, self._open = self._open, []
        with ExitStack() as closing:
            for callback in reversed(callbacks):
                closing.callback(combine([callback]).close)


def _arguments(config: Config, slot: str) -> dict[str, Any]:
    """Return what a slot's constructor receives: its flags, the task's, and dataset metadata."""
    factory = config.factories[slot]
    offered = config.all_facts | {flag: config[flag] for flag in config.task_class.shared_options}
    taken = {name: v for name, v in offered.items() if factory and name in parameters_of(factory)}
    return taken | {flag: config[flag] for flag in config.slot_settings(slot)}


def _warn_of_unusable_methods(callback: Any, chosen: str) -> None:
    """Point out a misspelt event or a wrong signature now, and not when the event first occurs."""
    events = (*EVENTS, "close")
    own = [name for name in dir(callback) if inspect.isroutine(getattr(type(callback), name, None))]
    if all(inspect.getattr_static(callback, e, None) in (None, vars(Callback)[e]) for e in events):
        warn(f"{chosen} is never called; the events are {', '.join(events)}")
    for name in (name for name in own if not name.startswith("_")):
        if name in events:
            expected = [*inspect.signature(vars(Callback)[name]).parameters][1:]
            try:
                inspect.signature(getattr(callback, name)).bind(*expected)
            except TypeError:
                warn(f"{chosen} will fail: it must define {name}({', '.join(['self', *expected])})")
        elif close := difflib.get_close_matches(name, events, 1, cutoff=0.9):
            warn(f"{chosen}: {name} is not an event; did you mean {close[0]}?")
