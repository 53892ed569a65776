"""One run from start to end: read the inputs, build, make room in the folder, go."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from setproctitle import setproctitle

from runner.callbacks.base import Callbacks
from runner.callbacks.records import Records
from runner.callbacks.screen import Screen, format_scores, show_arguments
from runner.callbacks.tensorboard import TensorBoard
from runner.config.config import Config, Layer
from runner.config.slots import SLOTS
from runner.console import console, notice, warn
from runner.engine.build import build, build_model, build_optimizer, build_task
from runner.engine.checkpoints import Checkpoint
from runner.engine.datasets import build_datasets
from runner.engine.devices import choose_devices
from runner.engine.feed import Feed
from runner.engine.folder import RunFolder, locked
from runner.engine.model_and_loss import ModelAndLoss
from runner.engine.network import Network
from runner.engine.origin import configure, epochs_done
from runner.engine.randomness import seed_everything
from runner.engine.scoring import Scorer
from runner.engine.signals import StopRequest, deferred_signals
from runner.engine.state import Progress, TrainingState
from runner.engine.training import Trainer
from runner.engine.updater import Updater
from runner.errors import UserError


def run(layers: Sequence[Layer]) -> None:
    config, checkpoint = configure(layers)
    setproctitle(str(config.options.save))
    with locked(config.options.save), ExitStack() as cleanup:
        # Bad input is found in here, before anything in the folder has been touched.
        current = _Run(config, checkpoint, cleanup)
        current.take_over_folder(checkpoint)
        del checkpoint  # it can be gigabytes
        try:
            with deferred_signals(current.stop):
                current.go()
        except torch.OutOfMemoryError:
            raise UserError(
                "the GPU ran out of memory; lower --batch_size or --inference_batch_size, "
                "or try --fp16"
            ) from None
        current.say_where()


class _Run:
    def __init__(self, config: Config, checkpoint: Checkpoint | None, cleanup: ExitStack) -> None:
        options = config.options
        task = self.task = build_task(config)
        seed_everything(options.seed)
        with console.section("Reading the datasets"):
            config, datasets = build_datasets(config, task)
        self.config, self.phases = config, tuple(datasets)
        self.stored_config = config.stored(self.phases)
        show_arguments(config, self.phases)
        for warning in task.unused_options(self.phases):
            warn(warning)

        trains = "training" in datasets
        self.folder = RunFolder(options.save, config["model"], self.phases)
        self.progress = Progress(epochs_done(checkpoint, config))
        if trains and options.start_epoch > options.total_epochs:
            raise UserError(
                f"--start_epoch {options.start_epoch} is past --total_epochs {options.total_epochs}"
            )
        self.stop, self.callbacks = StopRequest(), Callbacks()
        cleanup.callback(self.callbacks.close)

        with console.section("Building the model"):
            devices = choose_devices(options)
            seed_everything(options.seed)  # the weights do not depend on the data
            model = build_model(config, checkpoint, trains)
            loss = None if options.inference else build(config, "loss")
            network = Network(ModelAndLoss(model, loss, task), devices, options.fp16, trains)
            self.feeds = {p: Feed(data, p, config, task, devices) for p, data in datasets.items()}
            for feed in self.feeds.values():
                cleanup.callback(feed.close)
            batch_size = self.feeds[self.phases[0]].batch_size
            notice(f"Effective batch size {batch_size} on {devices}" + ", in fp16" * options.fp16)
        self.scorer = Scorer(
            options, task, network, self.feeds, devices, self.folder, self.callbacks, self.stop
        )

        self.state: TrainingState | None = None
        self.changed: set[str] = set()
        if trains:
            with console.section("Building the optimizer"):
                optimizer = build_optimizer(config, model, network.trained_parameters())
                self.state = TrainingState(
                    config,
                    self.stored_config,
                    network,
                    Updater(network, optimizer, options),
                    self.progress,
                    devices,
                    self.folder,
                    main_metric=next(iter(task.metrics()), None),
                )
                if checkpoint and checkpoint.flag == "resume" and checkpoint.training:
                    self.changed = self.state.restore(checkpoint)
                    notice(f"Going on from step {self.progress.step}")

    def take_over_folder(self, checkpoint: Checkpoint | None) -> None:
        """Go on in the folder if the checkpoint is its latest; otherwise move its files aside."""
        folder, progress = self.folder, self.progress
        resumes = checkpoint and checkpoint.flag == "resume" and checkpoint.training
        kept_until = None
        if self.state and checkpoint and resumes and folder.has_as_latest(checkpoint.path):
            kept_until = progress.step
            self.state.link_aliases()  # in case the run was killed before it had made them
            for flag in ("resume", "weights", "start_epoch"):  # config.yaml repeats the whole run
                self.stored_config[flag] = checkpoint.config.get(flag, self.stored_config[flag])
            if any(
                SLOTS["validation_dataset"].owns(f) or f == "validation_n_batches"
                for f in self.changed
            ):
                folder.move_aside([folder.best], "The best checkpoint on the old validation data")
                progress.best = {}
        else:
            source = checkpoint.path.resolve() if checkpoint else None
            moves = folder.make_room(self.scorer.output_folders(progress.epoch))
            if checkpoint:
                moved = (new for old, new in moves.items() if old.resolve() == source)
                self.stored_config[checkpoint.flag] = str(next(moved, checkpoint.path).absolute())
            progress.last, progress.best = {}, {}
            progress.owes_validation = checkpoint is not None  # a baseline

        console.log_to(folder.records / "log.txt")
        options = self.config.options
        self.callbacks.add(Screen(options.total_epochs))
        self.callbacks.add(
            Records(
                folder.records,
                self.config,
                self.stored_config,
                kept_until,
                progress.owes_validation,
            )
        )
        if self.phases != ("inference",):
            self.callbacks.add(
                TensorBoard(
                    folder.records, self.task, options, self.stored_config, self.phases, kept_until
                )
            )
        if self.state:
            self.callbacks.scored(progress.last, progress.best)

    def go(self) -> None:
        if self.state:
            feed = self.feeds["training"]
            Trainer(self.state, feed, self.scorer, self.callbacks, self.stop).train()
        else:
            self.scorer.validate(self.progress)

    def say_where(self) -> None:
        best: dict[str, Any] = self.progress.best
        if self.state and best:
            notice(f"Best at epoch {best['epoch']}: {format_scores(best['metrics'])}")
        places: list[Path] = [] if self.state else self.scorer.output_folders(self.progress.epoch)
        places = places or [self.folder.records]
        notice(f"Results are in {' and '.join(map(str, places))}")
