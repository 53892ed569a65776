"""Building a run's objects. Bad input is found here, before the folder has been touched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.callbacks.screen import show_arguments
from runner.config.config import Config
from runner.console import console, notice, warn
from runner.engine.build import build, build_model, build_optimizer, build_task
from runner.engine.checkpoints import Checkpoint
from runner.engine.datasets import build_datasets
from runner.engine.devices import Devices, choose_devices
from runner.engine.feed import Feed
from runner.engine.folder import RunFolder
from runner.engine.model_and_loss import ModelAndLoss
from runner.engine.network import Network
from runner.engine.randomness import seed_everything
from runner.engine.updater import Updater
from runner.task import Task


@dataclass(frozen=True)
class Parts:
    """A run's objects.

    Args:
        config: With the dataset fallbacks that were taken.
        stored_config: The same in plain values, for config.yaml and checkpoints.
        feeds: The batches of each phase that the run has.
        updater: None unless the run trains.
    """

    config: Config
    stored_config: dict[str, Any]
    task: Task
    devices: Devices
    folder: RunFolder
    feeds: Mapping[str, Feed]
    network: Network
    updater: Updater | None


def assemble(config: Config, checkpoint: Checkpoint | None) -> Parts:
    options = config.options
    task = build_task(config)
    seed_everything(options.seed)
    with console.section("Reading the datasets"):
        config, datasets = build_datasets(config, task)
    phases = tuple(datasets)
    trains = "training" in phases
    show_arguments(config, phases)
    for warning in task.unused_options(phases):
        warn(warning)

    with console.section("Building the model"):
        devices = choose_devices(options)
        seed_everything(options.seed)  # so that the first weights do not depend on the data
        model = build_model(config, checkpoint, trains)
        loss = None if options.inference else build(config, "loss")
        network = Network(ModelAndLoss(model, loss, task), devices, options.fp16, trains)
        feeds = {phase: Feed(datasets[phase], phase, config, task, devices) for phase in phases}
        precision = ", in fp16" if options.fp16 else ""
        notice(f"Effective batch size {feeds[phases[0]].batch_size} on {devices}{precision}")

    updater = None
    if trains:
        with console.section("Building the optimizer"):
            optimizer = build_optimizer(config, model, network.trained_parameters())
            updater = Updater(network, optimizer, options)
            notice(f"{config['optimizer']}, learning rate {updater.rate:g}")

    folder = RunFolder(options.save, config["model"], phases)
    return Parts(config, config.stored(phases), task, devices, folder, feeds, network, updater)
