"""A model as a run would have it, for commands and programs that bring their own inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.pretrained import chosen_weights, offered_for
from runner.components.text import to_plain
from runner.config.config import COMMAND_LINE, DEFAULT, Config, Layer
from runner.config.instantiate import build_task
from runner.config.options import DEVICE_CHOICE, PLUGIN_FLAGS, WEIGHT_SOURCES
from runner.console import notice
from runner.engine.build import on_devices
from runner.engine.resume import ResumePoint, find_resume_point
from runner.errors import UserError, reporting_out_of_memory
from runner.model.loading import build_model, facts_in, weights_sha256
from runner.runtime.devices import choose_devices, set_determinism
from runner.runtime.distributed import World
from runner.runtime.seeding import preserve_rng_state, seed_everything
from runner.samples import Batch, map_tensors, tensors_in

#: Besides the model's own flags and some of the task's, what says which model is meant.
MODEL_FLAGS = ("task", "config", "seed", "inference", *PLUGIN_FLAGS, *WEIGHT_SOURCES)
_HARDWARE_FLAGS = (*DEVICE_CHOICE, "fp16", "amp", "compile", "deterministic")


class Predictor:
    """Calling it with a batch of inputs gives the task's prediction, on the CPU.

    Attributes:
        model: The bare module, on `device`.
        task: What pads the inputs and reads the output.
        settings: The flags that predictions depend on, as plain values.
        facts: What the weights know of their data, such as `classes`.
        weights_file: None for a model that has only its first weights.
        weights_sha256: Of the tensors, whichever files they came from.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        start = find_resume_point(layers, World())
        if not (start.checkpoint or start.part_weights):
            start = _published(start, layers)
        config, options = start.config, start.config.options
        refuse_other_flags(config, layers, (*MODEL_FLAGS, *_HARDWARE_FLAGS))
        devices = choose_devices(options, World())
        if options.deterministic:
            set_determinism(True)
        self.task = build_task(config)
        with preserve_rng_state():
            seed_everything(int(options.seed))
            self.model = build_model(config, devices, start.checkpoint, start.part_weights, False)
        flags = (*_deciding_flags(config), "fp16", "amp")
        self.settings: dict[str, Any] = {flag: to_plain(config[flag]) for flag in flags}
        self.facts = facts_in(start.checkpoint, config)
        self.weights_file: Path | None = start.checkpoint.path if start.checkpoint else None
        self.weights_sha256 = weights_sha256(self.model)
        self.device = devices.main
        self._parallel_model = on_devices(self.model, config, self.task, devices, trains=False)
        self._parallel_model.module.eval()
        notice(f"Running on {devices}")

    def __call__(self, inputs: Any) -> Any:
        if not (tensors := tensors_in(inputs)):
            raise UserError(f"a predictor takes a batch of tensors, not {type(inputs).__name__}")
        batch = Batch(inputs, None, {}, [*range(len(tensors[0]))]).to(self.device)
        with torch.no_grad(), reporting_out_of_memory("use smaller inputs"):
            return map_tensors(torch.Tensor.cpu, self._parallel_model(batch)[1])


def _deciding_flags(config: Config) -> list[str]:
    """The model's flags, and those of the task that its predictions depend on."""
    task = config.task_class
    own = [f for f in (*task.weight_options, *task.prediction_options) if f in config.settings]
    own += [other for pair in config.aliases.items() if {*pair} & {*own} for other in pair]
    return [*config.slot_settings("model"), *own]


def refuse_other_flags(config: Config, layers: Sequence[Layer], wanted: Sequence[str]) -> None:
    """Only those that were typed: a config file may well describe a whole run."""
    known = {*wanted, *_deciding_flags(config)}
    for flag in (f for layer in layers if layer.source == COMMAND_LINE for f in layer.values):
        if flag not in known:
            raise UserError(f"--{flag}: it is a flag of runs, and has no effect here")


def _published(start: ResumePoint, layers: Sequence[Layer]) -> ResumePoint:
    config = start.config
    if not offered_for(config):
        return start
    needed = chosen_weights(config)[1].settings
    for flag in config.slot_settings("model"):
        if (
            config.settings[flag].source != DEFAULT
            and needed.get(flag, config[flag]) != config[flag]
        ):
            return start  # they are for another architecture
    return find_resume_point(
        [Layer("no weights being named", {"pretrained": True}), *layers], World()
    )
