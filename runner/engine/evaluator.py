"""Validation and inference: one pass over a dataset, without gradients."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runner.callbacks.base import Callback, Pass, Record, during
from runner.components.signature import optional_method
from runner.data.loader import Feed
from runner.engine.context import Parts
from runner.engine.meters import Row, Window, merged, series_of, timed
from runner.engine.metrics import Adapted, build_metrics
from runner.engine.score_table import Scored, show_table
from runner.engine.state import Progress
from runner.errors import Interrupted, UserError
from runner.runtime.seeding import random_state, restore_random_state
from runner.runtime.signals import StopRequest
from runner.task import Metric, Report, Writer


@dataclass
class _Share:
    """What one process has made of its samples."""

    metrics: dict[str, Adapted]
    report: Report | None = None
    rows: list[Row] = field(default_factory=list)
    speed: float = 0.0
    error: UserError | None = None


@dataclass
class Scorer:
    parts: Parts
    callbacks: Callback
    stop: StopRequest
    #: By phase, the scores of the task's reports.
    _reported: dict[str, dict[str, float]] = field(default_factory=dict)

    def validate(self, progress: Progress) -> float | None:
        """Score the validation sets and run the inference set, as far as the run has them.

        Returns the score that steers the stage, if there is one.
        """
        parts = self.parts
        feeds = [feed for name, feed in parts.feeds.items() if name != "training"]
        if not feeds:
            return None
        # Training goes on alike however often it is validated.
        randomness = random_state(parts.devices)
        parts.companions.set_training(False)
        try:
            with parts.network.scoring(parts.published_weights()):
                records = [self._run_pass(feed, progress) for feed in feeds]
        finally:
            restore_random_state(randomness, parts.devices)

        validations = [record for record in records if record.phase != "inference"]
        scores: dict[str, float] = {}
        candidates: dict[str, bool] = {}  # the scores with a best checkpoint, and their directions
        for record in validations or records:
            prefix = "" if record is records[0] else f"{record.phase}/"
            scores |= {prefix + label: v for label, v in self._scores_of(record).items()}
            # Without a metric that has a direction, the loss decides.
            losses = [
                label for label in record.values if label not in (*parts.config.metrics, "load")
            ]
            directions = parts.directions or dict.fromkeys(losses[:1], False)
            candidates |= {prefix + name: higher for name, higher in directions.items()}
        place = {"epoch": progress.latest_epoch, "step": progress.step}
        progress.last = {"metrics": scores, "samples": records[0].samples, **place}
        if validations and not parts.updater:
            progress.last |= self._evaluated(validations, progress)
        if validations and parts.updater and (among := parts.best_among()) != progress.best_among:
            progress.best_among, progress.bests, progress.to_beat = among, {}, math.inf
        is_preparation = parts.stage_score and progress.stage + 1 < len(parts.plan.stages)
        for name, higher in candidates.items() if validations and not is_preparation else ():
            sign = -1 if higher else 1
            best = (
                sign * progress.bests[name]["metrics"][name] if name in progress.bests else math.inf
            )
            if sign * scores.get(name, math.nan) < best:
                progress.bests[name] = progress.last
        main = parts.main_score(progress)
        self.callbacks.scored(parts.result(progress))
        return scores.get(parts.stage_score or main or "") if validations else None

    def _scores_of(self, record: Record) -> dict[str, float]:
        own = {label: value for label, value in record.values.items() if label != "load"}
        reported = self._reported.get(record.phase, {})
        chosen = {label: own[label] for label in self.parts.config.metrics if label in own}
        values = own | reported | chosen
        return {label: values[label] for label in (*chosen, *reported, *own)}

    def _evaluated(self, records: list[Record], progress: Progress) -> dict[str, Any]:
        """Show the table, and return what result.json says of the sets."""
        config, sets = self.parts.config, {}
        slots = {slot.data_name: slot.name for slot in config.slots_of_kind("dataset")}
        for record in records:
            name, dataset = config[slots[record.phase]], self.parts.feeds[record.phase].dataset
            sets[record.phase] = Scored.of(name, dataset, record.samples, progress.history)
        show_table(config, [(sets[record.phase], self._scores_of(record)) for record in records])
        return {
            "partial": any(scored.is_partial for scored in sets.values()),
            "sets": {phase: asdict(scored) for phase, scored in sets.items()},
        }

    def _run_pass(self, feed: Feed, progress: Progress) -> Record:
        world, epoch = self.parts.devices.world, progress.latest_epoch
        writer = _writer(self.parts, epoch) if feed.name == "inference" else None
        own, window = _Share(build_metrics(self.parts.config, self.parts.devices)), Window()
        if feed.name != "inference" and not self.parts.updater:
            own.report = self.parts.task.report()
        batching = feed.batching
        current = Pass(
            feed.name, epoch, epoch, progress.step, batching.own_samples, batching.steps()
        )
        try:
            with during(self.callbacks, current):
                self._go_through(feed, own, window, writer, progress.step)
        except UserError as error:
            own.error = error  # the other processes are waiting for this one's share
        own.rows, own.speed = window.take()

        total, *others = shares = world.gather(own)
        rows = [row for share in shares for row in share.rows]
        means, indices = merged(rows)
        if writer and world.leads and indices:
            writer.finish(sorted(indices))
        for share in shares:
            if share.error:
                raise share.error
        if total.report:
            for report in filter(None, (other.report for other in others)):
                total.report.merge(report)
            self._reported[feed.name] = total.report.scores()
            if world.leads:
                total.report.finish(self.parts.folder.report(feed.name), feed.dataset)
        values = {}
        for name, metric in total.metrics.items():
            for other in others:
                metric.merge(other.metrics[name])
            if (score := metric.compute()) is not None:
                values[name] = score
            if feed.name == "validation" and progress.owes_validation:  # a baseline steers nothing
                progress.feedback = progress.feedback | metric.feedback()
        values |= {label: mean for label, mean in means.items() if label not in total.metrics}
        pictures = {k: v for metric in total.metrics.values() for k, v in metric.pictures().items()}
        series, step = series_of(rows), progress.step
        record = Record(feed.name, epoch, step, len(indices), values, series, own.speed, pictures)
        self.callbacks.logged(record)
        return record

    def _go_through(
        self,
        feed: Feed,
        own: _Share,
        window: Window,
        writer: Writer | None,
        step: int,
    ) -> None:
        scorers: list[Metric | Report] = [*own.metrics.values(), *filter(None, [own.report])]
        saved = self.parts.saved_predictions.get(feed.name)
        own_scores = optional_method(self.parts.strategy, "validation_scores", 2)
        for load_time, batches in timed(feed.steps()):
            if self.stop.signal_number:
                raise Interrupted(f"stopped during {feed.name}", 128 + self.stop.signal_number)
            predictions: list[Any] = []
            for batch in batches:
                losses, prediction = ({}, saved(batch)) if saved else self.parts.network(batch)
                for scorer in scorers if batch.target is not None else ():
                    scorer.update(prediction, batch)
                if writer:
                    writer.write(prediction, batch)
                if own_scores and feed.name != "inference":
                    losses = losses | own_scores(self.parts.companions, batch)
                window.add(losses | {"load": load_time}, [batch])
                predictions.append(prediction)
            self.callbacks.batch_finished(step, batches, predictions)


def output_folders(parts: Parts, epoch: int) -> list[Path]:
    writer = _writer(parts, epoch)
    return writer.folders if writer else []


def _writer(parts: Parts, epoch: int) -> Writer | None:
    if "inference" not in parts.feeds:
        return None
    options = parts.config.options
    stem = parts.folder.output_stem(options.name, epoch)
    rendering = options.render_validation and not options.inference
    return parts.task.writer(stem, parts.feeds["inference"].dataset, rendering)
