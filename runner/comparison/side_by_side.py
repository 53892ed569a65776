"""Drawing two models' predictions for the same samples, by running both again on just those."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from runner.callbacks.chosen import ChosenCallbacks
from runner.comparison.paired import Evaluation
from runner.config.config import Layer
from runner.config.files import read_config
from runner.config.options import DEVICE_CHOICE
from runner.console import console
from runner.data.loader import IndexedLoader
from runner.engine.build import build_context
from runner.engine.context import Context
from runner.engine.plan import make_plan
from runner.engine.resume import find_resume_point
from runner.errors import UserError
from runner.model.loading import weights_sha256
from runner.runtime.devices import choose_devices
from runner.runtime.distributed import World
from runner.vision.figures import image_grid

Previews = Mapping[str, np.ndarray]
#: An evaluation's flags that its predictions do not depend on.
_NOT_REPEATED = (
    "callback",
    "plugin",
    "compile",
    "compile_mode",
    "render_validation",
    *DEVICE_CHOICE,
)
_MAX_KINDS = 2


def draw_side_by_side(
    evaluations: Sequence[Evaluation], captions: Mapping[int, str], title: str
) -> np.ndarray | None:
    """Draw a row for each captioned sample index. Return None if the task draws no previews."""
    (first, legend), (second, _) = (_previews(each, [*captions]) for each in evaluations)
    kinds = [kind for kind in next(iter(first.values())) if kind in next(iter(second.values()))]
    if not kinds:
        return None
    # What is the same for both, such as the input and the truth, is shown once.
    shared = [k for k in kinds if all(np.array_equal(first[i][k], second[i][k]) for i in captions)]
    differing = [kind for kind in kinds if kind not in shared][:_MAX_KINDS]
    shared = shared[:_MAX_KINDS]
    # Wide images get a row for each kind, such as the prediction and the error, and so stay large.
    height, width = next(iter(first.values()))[kinds[0]].shape[:2]
    is_stacked = width > 1.8 * height and len(shared) == len(differing)
    cells: list[tuple[str, np.ndarray | None]] = []
    for index, caption in captions.items():
        once = [(kind, first[index][kind]) for kind in shared]
        twice = [
            (f"{kind}: {evaluation.run.name}", previews[index][kind])
            for kind in differing
            for evaluation, previews in zip(evaluations, (first, second), strict=True)
        ]
        row = once + twice
        if is_stacked:
            row = [
                cell for three in zip(once, twice[::2], twice[1::2], strict=True) for cell in three
            ]
        cells += [(f"{caption}\n{row[0][0]}", row[0][1]), *row[1:]]
    columns = 3 if is_stacked else len(row)
    if columns == 2:  # Two samples then share a row.
        columns = 4
    return image_grid(cells, columns, title, legend)


def _previews(
    evaluation: Evaluation, indices: Sequence[int]
) -> tuple[dict[int, Previews], np.ndarray | None]:
    with console.muted():
        context = _rebuild(Path(evaluation.run.folder))
    try:
        loader, name = context.loaders[evaluation.set_name], evaluation.set_name
        if not isinstance(loader, IndexedLoader):
            raise UserError("a stream's samples cannot be read by their numbers")
        if weights_sha256(context.model.model) != evaluation.table.weights_sha256:
            raise UserError(f"the weights of {evaluation.run.name} have changed since then")
        if max(indices) >= len(loader.dataset):
            raise UserError(f"the data of {evaluation.run.name} has changed since then")
        previews, read_saved = {}, context.saved_predictions.get(name)
        with context.model.evaluating({}):
            for index in indices:
                batch = loader.read(index).to(context.devices.main)
                prediction = (
                    read_saved(batch) if read_saved else context.model.run(batch).prediction
                )
                previews[index] = context.task.comparison_images(prediction, batch, 0)
        return {**previews}, context.task.comparison_legend()
    finally:
        context.close()


def _rebuild(folder: Path) -> Context:
    """Build an evaluation's objects from its config.yaml, which may not import anything."""
    path = folder / "config.yaml"
    stored = Layer(str(path), read_config(path, str(path)), trusted=False)
    if any("://" in str(stored.values.get(flag)) for flag in ("weights", "resume")):
        raise UserError(f"the weights of {folder} are at a URL, and are not downloaded for this")
    here = Layer("runner compare", {"save": folder, "number_workers": 0})
    stored = stored.without(lambda flag: flag.startswith(_NOT_REPEATED))
    start = find_resume_point([stored, here], World())
    devices, state = choose_devices(start.config.options, World()), start.state
    plan = make_plan(start.stages, state.stage, devices, start.checkpoint, "")
    callbacks = ChosenCallbacks()
    return build_context(plan, state, devices, callbacks, start.checkpoint, start.part_weights)
