"""Loading a model from flags outside of a run: for prediction, for export and as a teacher."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.checkpoint.pretrained import chosen_weights, published_weights_of
from runner.components.text import to_plain
from runner.config.config import COMMAND_LINE, DEFAULT, Layer
from runner.config.instantiate import build_task
from runner.config.options import DEVICE_CHOICE, PLUGIN_FLAGS, WEIGHT_SOURCES
from runner.console import console, notice
from runner.engine.resume import find_resume_point
from runner.errors import UserError, reporting_out_of_memory
from runner.model.loading import build_model, facts_in, weights_sha256
from runner.model.parallel import wrap_model
from runner.runtime.devices import Devices, choose_amp, choose_devices, set_determinism
from runner.runtime.distributed import World, independent_world
from runner.runtime.host_copy import HostCopy
from runner.runtime.seeding import preserve_rng_state, seed_everything
from runner.samples import Batch, Sample, map_tensors, stack_by_shape, tensors_in

#: The core's flags that say which model is meant.
_MODEL_FLAGS = ("task", "config", "seed", "inference", *PLUGIN_FLAGS, *WEIGHT_SOURCES)
_HARDWARE_FLAGS = (*DEVICE_CHOICE, "fp16", "amp", "compile", "compile_mode", "deterministic")


class ModelLoader:
    """Finds the model and the weights that some flags mean, as `--inference` would."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self.start = find_resume_point([*layers, Layer(COMMAND_LINE, {"inference": True})], World())
        self.config, self.checkpoint = self.start.config, self.start.checkpoint

    def load(self, devices: Devices | None = None) -> nn.Module:
        """Build the model with its weights, on the CPU and in eval mode."""
        devices, parts = devices or Devices(), self.start.part_weights
        model = build_model(self.config, devices, self.checkpoint, parts, trains=False)
        model.eval()  # not chained, since many overrides of `train` return nothing
        return model

    def facts(self) -> dict[str, Any]:
        return facts_in(self.checkpoint, self.config)

    def prediction_flags(self) -> list[str]:
        """List the model's flags, and those of the task that its predictions depend on."""
        task = self.config.task_class
        own = self.config.task_flags([*task.weight_options, *task.prediction_options])
        return [*self.config.slot_settings("model"), *own]

    def refuse_other_flags(self, allowed: Sequence[str]) -> None:
        """Refuse typed flags that have no effect here. A config file may describe a whole run."""
        known = {*_MODEL_FLAGS, *allowed, *self.prediction_flags()}
        for layer in self._layers:
            for flag in layer.respelled(self.config.aliases).values:
                if layer.source == COMMAND_LINE and flag not in known:
                    raise UserError(f"--{flag}: it is a flag of runs, and has no effect here")

    def could_use_published_weights(self) -> bool:
        """Tell whether no weights are named, but published ones fit the model's flags."""
        config = self.config
        if self.checkpoint or self.start.part_weights or not published_weights_of(config):
            return False
        needed = chosen_weights(config)[1].settings
        given = [f for f, s in config.slot_settings("model").items() if s.source != DEFAULT]
        return all(needed.get(flag, config[flag]) == config[flag] for flag in given)


class Predictor:
    """A model with its task's pre- and post-processing. Get one from `runner.load_predictor`.

    Attributes:
        model: The bare module, on `device`.
        device: Where the model runs.
        task: The task, which pads the inputs and reads the output.
        settings: The flags that predictions depend on, as plain values.
        facts: The weights' dataset metadata, such as `classes`.
        weights_file: The checkpoint, or None for a model with random weights.
        weights_sha256: A hash of the tensors, whichever files they came from.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        loader = ModelLoader(layers)
        if loader.could_use_published_weights():
            loader = ModelLoader([Layer("no weights being named", {"pretrained": True}), *layers])
        loader.refuse_other_flags(_HARDWARE_FLAGS)
        config, options = loader.config, loader.config.options
        devices = replace(choose_devices(options, independent_world.get()), world=World())
        if options.deterministic:
            set_determinism(True)
        self.task = build_task(config)
        with preserve_rng_state():
            seed_everything(int(options.seed))
            self.model = loader.load(devices)
        self.task.adapt_to_model(self.model, [])
        flags = (*loader.prediction_flags(), "fp16")
        self.settings: dict[str, Any] = {flag: to_plain(config[flag]) for flag in flags}
        self.settings["amp"] = choose_amp(options.amp, devices.main)
        self.facts = loader.facts()
        self.weights_file: Path | None = loader.checkpoint.path if loader.checkpoint else None
        self.weights_sha256 = weights_sha256(self.model)
        self.device = devices.main
        self._wrapped = wrap_model(self.model, config, self.task, devices, trains=False)
        self._wrapped.module.eval()
        self._task_is_prepared = False
        notice(f"Running on {devices}")

    def __call__(self, inputs: Any, *more: Any) -> Any:
        """Predict for a path, an array or a Pillow image, a list of those, or a batch of tensors.

        One input gives a dict, as in the table of `runner predict`, and a list gives a list of
        them. A flow model takes two frames as two arguments. A batch gives the task's prediction.
        """
        if not more and (tensors := tensors_in(inputs)):
            return self._run(Batch(inputs, None, {}, [*range(len(tensors[0]))]))
        with console.muted(keep_warnings=True):
            self.prepare_task()
        if isinstance(inputs, list | Iterator) and not more:
            return [self(each) for each in inputs]
        return self.results([self.task.read_input(inputs, *more)])[0]

    def prepare_task(self) -> None:
        """Tell the task the weights' dataset metadata, such as the classes, that results name."""
        if not self._task_is_prepared:
            self.task.learn_input_facts({}, self.facts, True)
            self.task.learn_facts({}, self.facts, True)
            self._task_is_prepared = True

    def results(self, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """Run the model on samples from `Task.read_input`, and return the result of each."""
        batches = stack_by_shape([*enumerate(samples)])
        return [result for batch in batches for result in self.batch_results(batch)]

    def batch_results(self, batch: Batch, pin_memory: bool = False) -> list[dict[str, Any]]:
        """Like `results`, for samples that are stacked already.

        With `pin_memory`, a GPU's outputs come back in pinned memory. That is faster, but the
        results should not be kept for long.
        """
        prediction = self._run(batch, pin_memory)
        return [self.task.to_result(prediction, batch, row) for row in range(len(batch))]

    def _run(self, batch: Batch, pin_memory: bool = False) -> Any:
        """Return the prediction on the CPU, and put the model's other outputs into the batch."""
        on_device = batch.to(self.device)
        advice = "lower --batch_size" if len(batch) > 1 else "use smaller inputs"
        with torch.no_grad(), reporting_out_of_memory(advice):
            prediction = self._wrapped.run(on_device).prediction
            outputs = prediction, on_device.outputs
            if pin_memory:
                outputs = HostCopy(outputs).wait()
            prediction, batch.outputs = map_tensors(torch.Tensor.cpu, outputs)
        return prediction
