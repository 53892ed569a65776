"""Validation and inference: one pass over each dataset. It returns scores and decides nothing."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from runner.callbacks.base import Callback, Pass, Record, during
from runner.data.loader import Loader
from runner.engine.context import Context
from runner.engine.meters import Meter, Row, merge_rows, series_of, timed
from runner.engine.metrics import MetricAdapter, build_metrics
from runner.engine.state import TrainerState
from runner.errors import Interrupted, UserError
from runner.hooks import StrategyHooks, hooks_of
from runner.model.loading import weights_sha256
from runner.reports.report import EvaluationReport
from runner.reports.sample_scorer import SampleScorer
from runner.runtime.seeding import preserve_rng_state
from runner.runtime.signals import StopRequest
from runner.samples import Phase
from runner.task import Writer


@dataclass(frozen=True)
class PassResult:
    """The scores of one pass over a dataset, over all processes.

    Args:
        name: The dataset's name, such as "validation2".
        prefix: What its scores' names start with in result.json. The first dataset has none.
        scores: The metrics, then the scores of the task's report, then the losses.
        losses: The names of the losses among the scores, the main one first.
        feedback: What the metrics return for `Task.sampling_weights`.
        worst: Under `--evaluate`, a line about the worst samples.
    """

    name: str
    phase: Phase
    prefix: str
    samples: int
    scores: dict[str, float]
    losses: list[str]
    feedback: dict[str, Any]
    worst: str

    @property
    def loss(self) -> str | None:
        return next(iter(self.losses), None)


@dataclass
class _Shard:
    """The metrics, losses and report that one process computed from its part of a dataset."""

    metrics: dict[str, MetricAdapter]
    report: EvaluationReport | None = None
    rows: list[Row] = field(default_factory=list)
    error: UserError | None = None
    has_targets: bool = False


class Evaluator:
    """Runs the model without gradients on the validation sets and the inference set."""

    def __init__(self, context: Context, callbacks: Callback, stop: StopRequest) -> None:
        self._context, self._callbacks, self._stop = context, callbacks, stop

    def evaluate(self) -> list[PassResult]:
        """Make one pass over each dataset except the training set."""
        context, model = self._context, self._context.model
        loaders = [each for each in context.loaders.values() if each.phase is not Phase.TRAINING]
        if not loaders:
            return []
        context.auxiliary.set_training(False)
        # The RNG is preserved so that validating does not change the training.
        with preserve_rng_state(context.devices), model.evaluating(context.published_weights()):
            return [self._run_pass(loader, loader is loaders[0]) for loader in loaders]

    def _run_pass(self, loader: Loader, is_first: bool) -> PassResult:
        context, state, sampler = self._context, self._context.state, loader.sampler
        epoch, world = state.latest_epoch, context.devices.world
        writer = create_writer(context) if loader.phase is Phase.INFERENCE else None
        own, meter = _Shard(build_metrics(context.config, context.devices)), Meter()
        if loader.phase is Phase.VALIDATION and context.phase is not Phase.TRAINING:
            own.report = self._new_report(loader, own.metrics)
        current = Pass(loader.name, epoch, epoch, state.step, *sampler.own_length())
        try:
            with during(self._callbacks, current):
                self._run_batches(loader, own, meter, writer)
        except UserError as error:
            own.error = error  # raised later: the other processes are waiting for this shard
        own.rows, seconds = meter.take()

        metrics = own.metrics
        shards = world.gather(
            replace(own, metrics={n: m for n, m in metrics.items() if not m.syncs_itself})
        )
        rows = [row for shard in shards for row in shard.rows]
        means, indices = merge_rows(rows)
        if writer and world.is_main_process and indices:
            writer.finish(sorted(indices))
        for shard in shards:
            if shard.error:
                raise shard.error
        reported, worst = self._merge_reports(shards, loader)

        scores: dict[str, float] = {}
        images, feedback = dict[str, Any](), dict[str, Any]()
        is_scored = any(shard.has_targets for shard in shards)
        for name, metric in (metrics | shards[0].metrics).items():
            if not metric.syncs_itself:
                for shard in shards[1:]:
                    metric.merge(shard.metrics[name])
            elif not is_scored:
                continue  # It would fail, or give a score of zero.
            elif not all(shard.has_targets for shard in shards):
                raise UserError(f"--metrics {name} needs a {loader.name} sample for each process")
            for label, score in metric.compute().items():
                is_taken = label != name and (label in scores or label in metrics or label in means)
                scores[f"{name}_{label}" if is_taken else label] = score
            if loader.name == "validation" and state.validation_pending:  # not for a baseline
                feedback |= metric.feedback()
            images |= metric.draw_images()
        means = {label: mean for label, mean in means.items() if label not in own.metrics}
        name, count, series = loader.name, len(indices), series_of(rows)
        values, speed = scores | means, len(own.rows) / seconds
        record = Record(
            name, epoch, state.step, count, values, series, speed, images, seconds=seconds
        )
        self._callbacks.logged(record)

        losses = {k: v for k, v in record.values.items() if k not in (*scores, "load")}
        for label, value in [*reported.items(), *losses.items()]:
            scores.setdefault(label, value)
        prefix = "" if is_first else f"{name}/"
        return PassResult(name, loader.phase, prefix, count, scores, list(losses), feedback, worst)

    def _run_batches(
        self, loader: Loader, own: _Shard, meter: Meter, writer: Writer | None
    ) -> None:
        context = self._context
        read_saved = context.saved_predictions.get(loader.name)
        strategy_scores = hooks_of(context.strategy, StrategyHooks).validation_scores
        for load_time, batches in timed(loader.steps()):
            if self._stop.signal_number:
                raise Interrupted(f"stopped during {loader.name}", 128 + self._stop.signal_number)
            predictions = []
            for batch in batches:
                if read_saved:
                    losses, prediction = dict[str, Any](), read_saved(batch)
                else:
                    losses, prediction, _ = context.model.run(batch)
                if batch.target is not None:
                    own.has_targets = True
                    for metric in own.metrics.values():
                        metric.update(prediction, batch)
                if own.report:
                    own.report.update(prediction, batch, losses)
                if writer:
                    writer.write(prediction, batch)
                if loader.phase is Phase.VALIDATION:
                    losses = {**losses, **strategy_scores(context.auxiliary, batch)}
                meter.add(losses | {"load": load_time}, [batch])
                predictions.append(prediction)
            self._callbacks.batch_finished(context.state.step, batches, predictions)

    def _new_report(self, loader: Loader, metrics: dict[str, MetricAdapter]) -> EvaluationReport:
        config, devices, task = self._context.config, self._context.devices, self._context.task
        task_report = task.report()
        if callable(getattr(task_report, "sample_scores", None)):
            return EvaluationReport(task_report, None)
        names = [n for n, each in metrics.items() if each.scores_single_samples]
        scorer = SampleScorer(
            metrics={name: partial(MetricAdapter, name, config, devices) for name in names},
            directions={n: d for n, d in self._context.criteria.directions.items() if n in names},
            task=task,
            has_sample_losses=loader.sampler.per_call == 1,
        )
        return EvaluationReport(task_report, scorer)

    def _merge_reports(self, shards: list[_Shard], loader: Loader) -> tuple[dict[str, float], str]:
        """Merge the processes' reports and write the files. Return the scores and worst samples."""
        context, report = self._context, shards[0].report
        if not report:
            return {}, ""
        for other in filter(None, (shard.report for shard in shards[1:])):
            report.merge(other)
        scores = report.scores()
        if not context.devices.world.is_main_process:
            return scores, ""
        folder, sha256 = context.run_dir.report(loader.name), weights_sha256(context.model.model)
        return scores, report.finish(folder, loader.dataset, context.task, sha256)


def summarise(results: list[PassResult], state: TrainerState) -> dict[str, Any]:
    """Combine the validation sets' scores, or else the inference set's, for result.json."""
    scored = [each for each in results if each.phase is Phase.VALIDATION] or results
    return {
        "metrics": {each.prefix + label: v for each in scored for label, v in each.scores.items()},
        "samples": results[0].samples,
        "epoch": state.latest_epoch,
        "step": state.step,
    }


def create_writer(context: Context) -> Writer | None:
    """Ask the task for a writer of the inference set's predictions at the current epoch."""
    if Phase.INFERENCE not in context.loaders:
        return None
    options = context.config.options
    stem = context.run_dir.output_stem(options.name, context.state.latest_epoch)
    rendering = options.render_validation and not options.inference
    return context.task.writer(stem, context.loaders[Phase.INFERENCE].dataset, rendering)


def output_folders(context: Context) -> list[Path]:
    writer = create_writer(context)
    return writer.folders if writer else []
