"""Running a predictor over many frames, while threads read the next ones and write the last."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import Any

from PIL import Image

from runner.components.signature import aliases_of
from runner.console import warn
from runner.engine.load import Predictor
from runner.errors import Interrupted, UserError
from runner.predict.inputs import Inputs
from runner.predict.outputs import OutputFiles, write_results
from runner.progress import ProgressBar
from runner.runtime.signals import deferred_signals
from runner.runtime.threads import read_ahead, threaded_map
from runner.samples import Sample
from runner.vision.frames import Frame
from runner.vision.reader import to_bytes

#: A batch ends early at this many pixels, since three batches are in memory at a time.
_MAX_PIXELS_PER_BATCH = 16_000_000

_Batch = list[tuple[Frame, Sample]]


def predict_files(
    predictor: Predictor, inputs: Inputs, folder: Path, batch_size: int, draws: bool
) -> int:
    """Write the results for all inputs into `folder`, and return their number."""
    task, files, count = predictor.task, OutputFiles(folder, inputs), 0

    def write(finished: tuple[_Batch, list[Any]]) -> list[dict[str, Any]]:
        rows = []
        for (frame, _), result in zip(*finished, strict=True):
            if not isinstance(result, Mapping):
                raise UserError(f"the task's `to_result` must return a dict, not {result!r:.80}")
            drawing = task.draw_result(_as_image(frame), result) if draws else None
            rows.append(files.add(frame, result, drawing))
        return rows

    def table_rows() -> Generator[dict[str, Any], None, None]:
        nonlocal count
        batches = read_ahead(_read_batches(predictor, inputs, batch_size))
        batches = takewhile(lambda _: not stop.signal_number or not count, batches)
        finished = ((batch, predictor.results([s for _, s in batch])) for batch in batches)
        unit = "frame" if inputs.is_video else "image"
        with (
            files.opened(),
            closing(threaded_map(write, finished, 1)) as written,
            ProgressBar("Predicting", len(inputs.numbers), unit=unit) as progress,
        ):
            for rows in written:
                count += len(rows)
                progress.advance(len(rows))
                yield from rows

    old_names = aliases_of(type(task))
    settings = {flag: value for flag, value in predictor.settings.items() if flag not in old_names}
    about = {"settings": settings, "weights_sha256": predictor.weights_sha256}
    table = folder / f"predictions.{task.result_format}"
    with deferred_signals() as stop, closing(table_rows()) as rows:
        write_results(table, about, rows)
    if stop.signal_number and count < len(inputs.numbers):
        partial = table.replace(table.with_stem("predictions-partial"))
        message = f"stopped after {count:,} of {len(inputs.numbers):,}; those are in {partial}"
        raise Interrupted(message, 128 + stop.signal_number)
    if inputs.is_video and count < len(inputs.numbers):
        warn(f"only {count:,} of {len(inputs.numbers):,} frames could be decoded")
    return count


def _read_batches(predictor: Predictor, inputs: Inputs, batch_size: int) -> Iterator[_Batch]:
    batch: _Batch = []
    for frame in inputs.frames():
        batch.append((frame, predictor.task.read_input(_as_image(frame))))
        pixels = sum(each.pixels[0].size for each, _ in batch)
        if len(batch) == batch_size or pixels >= _MAX_PIXELS_PER_BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


def _as_image(frame: Frame) -> Image.Image:
    return Image.fromarray(to_bytes(frame.pixels).transpose(1, 2, 0))
