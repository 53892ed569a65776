"""What a run hands back to a Python program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.engine.folder import RunFolder
from runner.engine.progress import Progress


@dataclass(frozen=True)
class Result:
    """A finished run.

    Args:
        metrics: The scores of the last validation or inference pass.
        best: Those of the best validation, by the main metric.
        samples: How many samples `metrics` is over.
        epoch: The last epoch that was trained.
        step: The training steps taken in all.
        folder: Where the run's records are.
        checkpoint: The latest checkpoint in the run's folder, if there is one.
        best_checkpoint: Likewise the best.
        outputs: The folders that inference wrote.
    """

    metrics: Mapping[str, float]
    best: Mapping[str, float]
    samples: int
    epoch: int
    step: int
    folder: Path
    checkpoint: Path | None
    best_checkpoint: Path | None
    outputs: Sequence[Path]


def result_of(
    progress: Progress, main_score: str | None, folder: RunFolder, outputs: Sequence[Path]
) -> Result:
    scores = progress.result(main_score)
    return Result(
        metrics=scores["metrics"],
        best=scores["best"]["metrics"] if scores["best"] else {},
        samples=scores["samples"],
        epoch=progress.latest_epoch,
        step=progress.step,
        folder=folder.records,
        checkpoint=folder.latest if folder.latest.exists() else None,
        best_checkpoint=folder.best() if folder.best().exists() else None,
        outputs=outputs,
    )
