"""The callbacks that `--callback` chooses. Each is built once, however many stages it serves."""

import inspect
from collections.abc import Sequence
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

    def __init__(self, configs: Sequence[Config]) -> None:
        self._configs = configs
        self._by_stage: dict[int, dict[str, Any]] = {}
        self._open: list[Any] = []

    def of_stage(self, stage: int, config: Config, devices: Devices) -> dict[str, Any]:
        """Return a stage's callbacks by slot, and build those that do not exist yet."""
        if stage not in self._by_stage:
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
                _warn_if_never_called(callback, f"--{slot} {self._configs[stage][slot]}")
                combine([callback]).run_started(run)

    def close(self) -> None:
        """Close all that are still open, even if one of them fails."""
        callbacks, self._open = self._open, []
        with ExitStack() as closing:
            for callback in reversed(callbacks):
                closing.callback(combine([callback]).close)


def _arguments(config: Config, slot: str) -> dict[str, Any]:
    """Return the flags that a slot's constructor receives, including the task's shared ones."""
    factory = config.factories[slot]
    shared = {*config.task_class.shared_options} & {*(parameters_of(factory) if factory else ())}
    return {flag: config[flag] for flag in (*config.slot_settings(slot), *shared)}


def _warn_if_never_called(callback: Any, chosen: str) -> None:
    events = (*EVENTS, "close")
    if all(inspect.getattr_static(callback, e, None) in (None, vars(Callback)[e]) for e in events):
        warn(f"{chosen} is never called; the events are {', '.join(events)}")
