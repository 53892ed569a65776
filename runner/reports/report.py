"""One validation set's report: the task's own files, the samples' scores and the worst cases."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from runner.data.streams import is_stream
from runner.reports.sample_scorer import WORST_COUNT, SampleScorer
from runner.reports.sample_table import SampleTable
from runner.samples import Batch
from runner.task import Report, SampleScores, Task
from runner.vision.figures import image_grid
from runner.vision.images import write_image

_NAMED_ON_SCREEN = 3


@dataclass
class EvaluationReport:
    """The task's report, if it has one, and a `SampleScorer` unless that report scores samples."""

    task_report: Report | None
    scorer: SampleScorer | None

    def update(self, prediction: Any, batch: Batch, losses: Mapping[str, torch.Tensor]) -> None:
        if self.task_report and batch.target is not None:
            self.task_report.update(prediction, batch)
        if self.scorer:
            self.scorer.update(prediction, batch, losses)

    def merge(self, other: Self) -> None:
        if self.task_report and other.task_report:
            self.task_report.merge(other.task_report)
        if self.scorer and other.scorer:
            self.scorer.merge(other.scorer)

    def scores(self) -> dict[str, float]:
        return self.task_report.scores() if self.task_report else {}

    def finish(self, folder: Path, dataset: Any, task: Task, weights_sha256: str) -> str:
        """Write the files, and return a line that names the worst samples."""
        if self.task_report:
            self.task_report.finish(folder, dataset)
        source: Any = self.scorer or self.task_report
        scores: SampleScores | None = source.sample_scores()
        if not (scores and scores.rows):
            can_help = self.scorer and not self.scorer.has_sample_losses and not self.task_report
            return "With --batch_size 1, the samples are ranked by their loss" if can_help else ""
        names = {index: _sample_name(task, dataset, index) for index in scores.rows}
        table = SampleTable.from_scores(scores, names, weights_sha256)
        table.write(folder)

        label, worst = table.ranked_by, table.worst_first()
        captions = {
            table.indices[row]: f"{short_path(table.names[row])} ({table.values[label][row]:.4g})"
            for row in worst[:WORST_COUNT]
            if table.weights[label][row]
        }
        if self.scorer and any(self.scorer.previews.values()):
            _draw_worst(self.scorer, captions, label, folder / "worst.png")
        return f"The worst by {label}: {', '.join([*captions.values()][:_NAMED_ON_SCREEN])}"


def _sample_name(task: Task, dataset: Any, index: int) -> str:
    """Name a sample by its file, which `describe_sample` puts in brackets after the index."""
    text = str(index) if is_stream(dataset) else task.describe_sample(dataset, index)
    if text.startswith(f"{index} (") and text.endswith(")"):
        return text[len(f"{index} (") : -1]
    return f"sample {index}" if text == str(index) else text


def short_path(name: str) -> str:
    """Keep a file's name and its folder, which is enough to find it in a dataset."""
    return "/".join(name.replace("\\", "/").split("/")[-2:])


def _draw_worst(scorer: SampleScorer, captions: Mapping[int, str], label: str, path: Path) -> None:
    """Draw a row of the task's previews for each of the worst samples."""
    kinds = list(dict.fromkeys(kind for images in scorer.previews.values() for kind in images))
    cells = [
        (f"{captions.get(index, index)}\n{kind}" if kind == kinds[0] else kind, images.get(kind))
        for index, images in scorer.previews.items()
        for kind in kinds
    ]
    columns = len(kinds) if len(kinds) > 1 else len(cells)
    write_image(path, image_grid(cells, columns, f"The worst samples by {label}"))
