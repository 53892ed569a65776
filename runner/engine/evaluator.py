"""Validation and inference: one pass over a dataset, without gradients."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runner.callbacks.base import Callback, Pass, Record, during
from runner.components.signature import optional_method
from runner.data.loader import Loader
from runner.engine.context import Context
from runner.engine.meters import Meter, Row, merged, series_of, timed
from runner.engine.metrics import MetricAdapter, build_metrics
from runner.engine.score_table import Scored, show_table
from runner.engine.state import TrainerState
from runner.errors import Interrupted, UserError
from runner.runtime.seeding import get_rng_state, set_rng_state
from runner.runtime.signals import StopRequest
from runner.task import Metric, Report, Writer


@dataclass
class _Share:
    """What one process has made of its samples."""

    metrics: dict[str, MetricAdapter]
    report: Report | None = None
    rows: list[Row] = field(default_factory=list)
    speed: float = 0.0
    error: UserError | None = None


@dataclass
class Evaluator:
    context: Context
    callbacks: Callback
    stop: StopRequest
    #: By phase, the scores of the task's reports.
    _reported: dict[str, dict[str, float]] = field(default_factory=dict)

    def validate(self, state: TrainerState) -> float | None:
        """Score the validation sets and run the inference set, as far as the run has them.

        Returns the score that steers the stage, if there is one.
        """
        context = self.context
        loaders = [loader for name, loader in context.loaders.items() if name != "training"]
        if not loaders:
            return None
        # Training goes on alike however often it is validated.
        randomness = get_rng_state(context.devices)
        context.auxiliary.set_training(False)
        try:
            with context.parallel_model.scoring(context.published_weights()):
                records = [self._run_pass(loader, state) for loader in loaders]
        finally:
            set_rng_state(randomness, context.devices)

        validations = [record for record in records if record.phase != "inference"]
        scores: dict[str, float] = {}
        candidates: dict[str, bool] = {}  # the scores with a best checkpoint, and their directions
        for record in validations or records:
            prefix = "" if record is records[0] else f"{record.phase}/"
            scores |= {prefix + label: v for label, v in self._scores_of(record).items()}
            # Without a metric that has a direction, the loss decides.
            losses = [
                label for label in record.values if label not in (*context.config.metrics, "load")
            ]
            directions = context.directions or dict.fromkeys(losses[:1], False)
            candidates |= {prefix + name: higher for name, higher in directions.items()}
        place = {"epoch": state.latest_epoch, "step": state.step}
        state.last = {"metrics": scores, "samples": records[0].samples, **place}
        if validations and not context.updater:
            state.last |= self._evaluated(validations, state)
        if validations and context.updater and (among := context.best_among()) != state.best_among:
            state.best_among, state.bests, state.to_beat = among, {}, math.inf
        is_preparation = context.stage_score and state.stage + 1 < len(context.plan.stages)
        for name, higher in candidates.items() if validations and not is_preparation else ():
            sign = -1 if higher else 1
            best = sign * state.bests[name]["metrics"][name] if name in state.bests else math.inf
            if sign * scores.get(name, math.nan) < best:
                state.bests[name] = state.last
        main = context.main_score(state)
        self.callbacks.scored(context.result(state))
        return scores.get(context.stage_score or main or "") if validations else None

    def _scores_of(self, record: Record) -> dict[str, float]:
        own = {label: value for label, value in record.values.items() if label != "load"}
        reported = self._reported.get(record.phase, {})
        chosen = {label: own[label] for label in self.context.config.metrics if label in own}
        values = own | reported | chosen
        return {label: values[label] for label in (*chosen, *reported, *own)}

    def _evaluated(self, records: list[Record], state: TrainerState) -> dict[str, Any]:
        """Show the table, and return what result.json says of the sets."""
        config, sets = self.context.config, {}
        slots = {slot.data_name: slot.name for slot in config.slots_of_kind("dataset")}
        for record in records:
            name, dataset = config[slots[record.phase]], self.context.loaders[record.phase].dataset
            sets[record.phase] = Scored.of(name, dataset, record.samples, state.history)
        show_table(config, [(sets[record.phase], self._scores_of(record)) for record in records])
        return {
            "partial": any(scored.is_partial for scored in sets.values()),
            "sets": {phase: asdict(scored) for phase, scored in sets.items()},
        }

    def _run_pass(self, loader: Loader, state: TrainerState) -> Record:
        world, epoch = self.context.devices.world, state.latest_epoch
        writer = _writer(self.context, epoch) if loader.name == "inference" else None
        own, meter = _Share(build_metrics(self.context.config, self.context.devices)), Meter()
        if loader.name != "inference" and not self.context.updater:
            own.report = self.context.task.report()
        sampler = loader.sampler
        current = Pass(loader.name, epoch, epoch, state.step, sampler.own_samples, sampler.steps())
        try:
            with during(self.callbacks, current):
                self._go_through(loader, own, meter, writer, state.step)
        except UserError as error:
            own.error = error  # the other processes are waiting for this one's share
        own.rows, own.speed = meter.take()

        total, *others = shares = world.gather(own)
        rows = [row for share in shares for row in share.rows]
        means, indices = merged(rows)
        if writer and world.is_main_process and indices:
            writer.finish(sorted(indices))
        for share in shares:
            if share.error:
                raise share.error
        if total.report:
            for report in filter(None, (other.report for other in others)):
                total.report.merge(report)
            self._reported[loader.name] = total.report.scores()
            if world.is_main_process:
                total.report.finish(self.context.folder.report(loader.name), loader.dataset)
        values = {}
        for name, metric in total.metrics.items():
            for other in others:
                metric.merge(other.metrics[name])
            if (score := metric.compute()) is not None:
                values[name] = score
            if loader.name == "validation" and state.owes_validation:  # a baseline steers nothing
                state.feedback = state.feedback | metric.feedback()
        values |= {label: mean for label, mean in means.items() if label not in total.metrics}
        pictures = {k: v for metric in total.metrics.values() for k, v in metric.pictures().items()}
        series, step = series_of(rows), state.step
        record = Record(loader.name, epoch, step, len(indices), values, series, own.speed, pictures)
        self.callbacks.logged(record)
        return record

    def _go_through(
        self,
        loader: Loader,
        own: _Share,
        meter: Meter,
        writer: Writer | None,
        step: int,
    ) -> None:
        scorers: list[Metric | Report] = [*own.metrics.values(), *filter(None, [own.report])]
        saved = self.context.saved_predictions.get(loader.name)
        own_scores = optional_method(self.context.strategy, "validation_scores", 2)
        for load_time, batches in timed(loader.steps()):
            if self.stop.signal_number:
                raise Interrupted(f"stopped during {loader.name}", 128 + self.stop.signal_number)
            predictions: list[Any] = []
            for batch in batches:
                losses, prediction = (
                    ({}, saved(batch)) if saved else self.context.parallel_model(batch)
                )
                for scorer in scorers if batch.target is not None else ():
                    scorer.update(prediction, batch)
                if writer:
                    writer.write(prediction, batch)
                if own_scores and loader.name != "inference":
                    losses = losses | own_scores(self.context.auxiliary, batch)
                meter.add(losses | {"load": load_time}, [batch])
                predictions.append(prediction)
            self.callbacks.batch_finished(step, batches, predictions)


def output_folders(context: Context, epoch: int) -> list[Path]:
    writer = _writer(context, epoch)
    return writer.folders if writer else []


def _writer(context: Context, epoch: int) -> Writer | None:
    if "inference" not in context.loaders:
        return None
    options = context.config.options
    stem = context.folder.output_stem(options.name, epoch)
    rendering = options.render_validation and not options.inference
    return context.task.writer(stem, context.loaders["inference"].dataset, rendering)
