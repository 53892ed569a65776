"""The report that `--evaluate` writes for detection."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from runner import (
    SampleScores,
    UserError,
    VisionDatasetHooks,
    draw_confusion_matrix,
    hooks_of,
    image_grid,
    is_stream,
    new_figure,
    notice,
    pluralize,
    save_figure,
    write_image,
    write_table,
)
from runner_detect.coco_eval import ClassScores
from runner_detect.metrics import MeanAP50
from runner_detect.mistakes import BACKGROUND, Mistakes, find_mistakes
from runner_detect.resampling import save_matches
from runner_detect.targets import parse_item
from runner_detect.viz import class_name, draw_mistakes, mistakes_legend, short_name

_COLUMNS = ("objects", "precision", "recall", "F1", "AP50", "AP")
_WORST_IMAGES, _NAMED_CURVES = 6, 8


class DetectionReport(MeanAP50):
    """Writes each class's scores and PR curve, the confusion matrix and the worst images."""

    def scores(self) -> dict[str, float]:
        return {}

    @cached_property
    def _mistakes(self) -> dict[int, Mistakes]:
        results = sorted(self._results.items())
        return {index: find_mistakes(each, self._display_threshold) for index, each in results}

    def sample_scores(self) -> SampleScores:
        rows = {
            index: {
                "mistakes": len(each),
                "hits": len(each.hits),
                "misses": len(each.misses),
                "false_alarms": len(each.false_alarms),
            }
            for index, each in self._mistakes.items()
        }
        return SampleScores(rows, "mistakes", higher_is_better=False)

    def finish(self, folder: Path, dataset: Any) -> None:
        by_class = self.by_class()
        rows: list[tuple[Any, ...]] = [("index", "class", *_COLUMNS)]
        for label, scores in by_class.items():
            values = [round(getattr(scores, column), 4) for column in _COLUMNS]
            rows.append((label, class_name(label, self.classes), *values))
        write_table(folder / "classes.csv", rows)
        for image in self.draw_images().values():
            write_image(folder / "classes.png", image)
        matches = [scores.matches for scores in by_class.values()]
        save_matches(folder, matches, self._display_threshold, self._weights)

        if by_class and find_spec("matplotlib"):
            save_figure(_plot_pr_curves(by_class, self.classes), folder / "pr-curves.png")
        elif by_class:
            notice("Install matplotlib to get pr-curves.png as well")
        if pairs := Counter(p for each in self._mistakes.values() for p in each.class_pairs()):
            write_image(folder / "confusion.png", draw_confusion_matrix(pairs, self._name_of))
        if is_stream(dataset):
            notice("The worst images are not drawn, since a stream's cannot be read a second time")
        elif (page := self._draw_worst(dataset)) is not None:
            write_image(folder / "worst.png", page)

    def _name_of(self, label: int) -> str:
        return "background" if label == BACKGROUND else short_name(label, self.classes)

    def _draw_worst(self, dataset: Any) -> np.ndarray | None:
        file_name, cells = hooks_of(dataset, VisionDatasetHooks).file_name, []
        ranked = sorted(self._mistakes.items(), key=lambda item: -len(item[1]))
        for index, found in (item for item in ranked[:_WORST_IMAGES] if len(item[1])):
            name = PurePath(str(file_name(index))).name if file_name else f"sample {index}"
            alarms = pluralize(len(found.false_alarms), "false alarm")
            caption = f"{name}\n{len(found.misses)} missed, {alarms}"
            try:
                image = parse_item(dataset[index], None).image
            except (UserError, TypeError, ValueError, LookupError):  # a task with items of its own
                notice("The worst images are not drawn, since an item is not (image, objects)")
                return None
            cells.append((caption, draw_mistakes(image, found, self.classes)))
        title = f"The images with the most mistakes, at a score of {self._display_threshold:g}"
        return image_grid(cells, 3, title, mistakes_legend()) if cells else None


def _plot_pr_curves(by_class: Mapping[int, ClassScores], classes: Sequence[str] | None) -> Any:
    """Plot each class's precision against its recall, and name those with the most objects."""
    figure, recall = new_figure(1, legend_height=1.4), np.linspace(0, 1, 101)
    (axes,) = figure.axes
    curves = [scores.precisions for scores in by_class.values()]
    mean = f"mean of all {len(curves)}: {np.mean(curves):.3f}"
    lines = {mean: axes.plot(recall, np.mean(curves, 0), color="black", linewidth=2.5, zorder=3)[0]}
    ranked = sorted(by_class.items(), key=lambda item: -item[1].objects)
    for number, (label, scores) in enumerate(ranked[:_NAMED_CURVES]):
        name = f"{short_name(label, classes)} ({scores.objects}): {scores.AP50:.3f}"
        colour = f"C{number + (number > 6)}"  # C7 is grey
        (lines[name],) = axes.plot(recall, scores.precisions, color=colour, linewidth=1.3)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.set_title("Precision and recall at an IoU of 0.5")
    legend = figure.legend(
        lines.values(), lines, loc="outside right upper", title="class (objects): AP", frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
