"""`runner predict`: its flags, and the hand-over to a task that has a command of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.checkpoint.run_dir import RunDir
from runner.cli.function_command import CommandSignature
from runner.components import lookup
from runner.components.text import Words, to_words
from runner.config.options import PLUGIN_FLAGS, Count
from runner.console import show_result
from runner.engine.load import ModelLoader, Predictor
from runner.errors import UserError, pluralize
from runner.keywords import layers_from
from runner.predict import outputs
from runner.predict.inputs import Inputs
from runner.predict.job import predict_files
from runner.storage.locks import locked_output
from runner.task import Task
from runner.vision.frames import Start, Stride, input_kind
from runner.vision.reader import ImageReader
from runner.vision.task import VisionTask

_DEFAULT_BATCH_SIZE = 8
_TASK_DEPENDS_ON = ("task", "config", "model", "weights", "resume", *PLUGIN_FLAGS)


def predict(
    input: Path,
    *more: Path,
    output: Path | None = None,
    start: Start = 0,
    stop: Count | None = None,
    stride: Stride = 1,
    batch_size: Count | None = None,
    no_images: bool = False,
    **flags: Any,
) -> None:
    """Run a model on an image, a folder or a video. Name it with --weights, or with --model.

    Args:
        input: An image, a folder of images with its subfolders, or a video.
        more: Further images.
        output: The output folder. By default work/<the input's name>-predictions. The flags for
            the model and the hardware work too, and the task's for predictions, such as a
            detector's --display_threshold. A flow model takes the flags of `runner flow`.
        start: The first frame or image, counted from 0.
        stop: The one to stop before.
        stride: Use every n-th.
        batch_size: How many go through the model at once. By default 8.
        no_images: Write only the table, and no annotated images or video.
    """
    paths = [input, *more]
    input_kind(paths)  # A wrong path shows before the model is loaded.
    naming = {flag: value for flag, value in flags.items() if flag in _TASK_DEPENDS_ON}
    if not naming.keys() - {*PLUGIN_FLAGS}:
        raise UserError("name a checkpoint or a run's folder with --weights, or a --model")
    config = ModelLoader(layers_from(naming)).config
    if command := config.task_class.predict_command:
        own = {"output": output, "start": start, "stop": stop, "stride": stride}
        own |= {"batch_size": batch_size, "no_images": no_images}
        return _hand_over(command, paths, flags | {f: v for f, v in own.items() if v})
    if config.task_class.read_input is Task.read_input:
        raise UserError(
            f"--task {config['task']} does not say how to read an image; give it a method "
            "`read_input`, or use --inference with a dataset"
        )

    name = input.resolve().name if input.is_dir() else input.stem
    folder = output or Path("work", f"{name}-predictions")
    earlier = [folder / each for each in outputs.NAMES]
    _check_output(folder, paths, earlier)
    predictor = Predictor(layers_from(flags))
    predictor.prepare_task()
    reader = ImageReader()
    if isinstance(predictor.task, VisionTask):  # The task gets frames that are scaled already.
        reader, vars(predictor.task)["image_reader"] = predictor.task.image_reader, reader
    inputs = Inputs(paths, [*earlier, folder / "previous"], start, stop, stride, reader)
    with locked_output(folder):
        RunDir(folder, "", "training").archive(earlier, "Earlier predictions")
        size = batch_size or _DEFAULT_BATCH_SIZE
        count = predict_files(predictor, inputs, folder, size, draws=not no_images)
    written = " and ".join(str(path) for path in earlier if path.exists())
    show_result(
        f"Results for {pluralize(count, 'frame' if inputs.is_video else 'image')}: {written}"
    )


def _hand_over(command: str, paths: Sequence[Path], flags: Mapping[str, Any]) -> None:
    function = lookup.find("command", command, "the task's predict_command").factory
    words = {f: v if isinstance(v, Words) else Words(to_words(v)) for f, v in flags.items()}
    CommandSignature(command, function).call([str(path) for path in paths], words)


def _check_output(folder: Path, paths: Sequence[Path], earlier: Sequence[Path]) -> None:
    if folder.suffix.lower() in (".mp4", ".csv", ".json", ".jpg", ".png") and not folder.is_dir():
        raise UserError(f"--output {folder}: name a folder, which gets all the files")
    for path in paths:
        if any(path.resolve().is_relative_to(each.resolve()) for each in earlier):
            raise UserError(f"--output {folder}: its results would replace {path}; name another")
