"""What a run prints at its end: the table of scores, the best checkpoint and the next command."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.callbacks.screen import format_scores, format_table
from runner.checkpoint.restore_config import as_command, importing_flags
from runner.components.lookup import candidates
from runner.components.signature import summary_of
from runner.console import console, notice, show_result, warn
from runner.data.datasets import labels_of, overlap
from runner.data.streams import size_of
from runner.engine.context import Context
from runner.engine.evaluator import PassResult
from runner.hooks import DatasetHooks, hooks_of
from runner.reports import sample_table
from runner.samples import Phase

_TRAINING_ONLY = ("optimizer", "scheduler", "strategy", "callback")


def show_score_table(context: Context, results: Sequence[PassResult]) -> dict[str, Any]:
    """Print a column for each validation set. Return what result.json says about the sets."""
    config = context.config
    sets = {result.name: _describe_set(context, result) for result in results}
    partial = [each["dataset"] for each in sets.values() if each["samples"] != each["whole"]]
    rows = [
        ["", *(each["dataset"] for each in sets.values()), ""],
        ["samples", *(_count(each["samples"], each["whole"]) for each in sets.values()), ""],
    ]
    for label in dict.fromkeys(label for result in results for label in result.scores):
        cells = [f"{each.scores[label]:.4f}" if label in each.scores else "-" for each in results]
        metrics = [each.factory for each in candidates("metric", label, config["task"])]
        metric = config.metrics.get(label) or next(iter(metrics), None)
        meaning = "The loss." if any(label in result.losses for result in results) else ""
        rows.append([label, *cells, summary_of(metric) if metric else meaning])
    with console.section("Scores", timed=False, is_result=True):
        for line in format_table(rows):
            show_result(line)
    for result in (result for result in results if result.worst):
        notice(f"{sets[result.name]['dataset']}: {result.worst}" if len(sets) > 1 else result.worst)
    for name in partial:
        show_result(f"{name} is partial: its scores are not those of the whole set")
    for each in sets.values():
        if each["seen"]:
            warn(f"these weights were trained on data in {each['dataset']}, which flatters them")
    return {"partial": bool(partial), "sets": sets}


def _describe_set(context: Context, result: PassResult) -> dict[str, Any]:
    loader = context.loaders[result.name]
    published_size = hooks_of(loader.dataset, DatasetHooks).whole_length or 0
    trained_on = [label for entry in context.state.history for label in entry.get("covers", ())]
    size = max(size_of(loader.dataset), published_size)
    # A stream that states no length, and is not read to its end, has an unknown size.
    is_unknown = not size and loader.sampler.is_limited
    return {
        "dataset": context.config[loader.slot],
        "samples": result.samples,
        "whole": None if is_unknown else max(size, result.samples),
        "seen": overlap(trained_on, labels_of([loader.dataset])),
    }


def _count(samples: int, whole: int | None) -> str:
    if whole is None:
        return f"the first {samples:,}"
    return f"{samples:,} of {whole:,}" if samples < whole else f"{samples:,}"


def show_outcome(context: Context, outputs: Sequence[Path]) -> None:
    """Print where the results are. After training, add the best scores and what to do next."""
    run_dir, options = context.run_dir, context.config.options
    if context.phase is Phase.TRAINING and not options.profile:
        return _show_training_outcome(context)
    if options.inference and not outputs:
        return show_result(f"No predictions were written; the log is in {run_dir.records}")
    reports = [folder for folder in map(run_dir.report, context.loaders) if folder.exists()]
    *places, last = map(str, [*(outputs or [run_dir.records]), *reports])
    show_result(
        f"Results are in {', '.join(places)} and {last}" if places else f"Results are in {last}"
    )
    if any((folder / sample_table.FILE).exists() for folder in reports):
        command = shlex.join(["runner", "compare", str(run_dir.records), "OTHER"])
        notice(f"Next, to test the gap to another evaluation: {command}")


def _show_training_outcome(context: Context) -> None:
    state, run_dir, config = context.state, context.run_dir, context.config
    best, stages = state.best.by_score.get(context.main_score or ""), len(context.plan.stages)
    if state.stage + 1 < stages:
        notice(
            f"The run has ended in stage {state.stage + 1} of {stages}; "
            "--stage_steps rehearses them all"
        )
    if best:
        show_result(f"Best at epoch {best['epoch']}: {format_scores(best['metrics'])}")
    if best and best["step"] == 0 and run_dir.latest.exists():
        warn(
            f"no validation beat the starting weights, so {run_dir.best()} holds those; the "
            f"trained ones are in {run_dir.latest}"
        )
    show_result(f"Results are in {run_dir.records}")
    if not run_dir.latest.exists():
        return
    if run_dir.best().exists():
        show_result(f"The best checkpoint is {run_dir.best()}")
    else:
        show_result(f"The latest checkpoint is {run_dir.latest}")
    if config.objects:  # No command can name those.
        return
    imports = importing_flags(config.stored(()), config.sources())
    imports = {f: words for f, words in imports.items() if not f.startswith(_TRAINING_ONLY)}
    # --evaluate runs no strategy, so it cannot score data that has no labels.
    if best and (context.criteria.strategy.needs_target or context.criteria.directions):
        command = as_command({"evaluate": [], "resume": [str(run_dir.root)], **imports})
        notice(f"Next, to see where it fails: {command}")
    else:
        notice(
            f"Next, to see its curves: {shlex.join(['tensorboard', '--logdir', str(run_dir.root)])}"
        )
