"""A base class for tasks whose samples come from image files."""

import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from runner.console import notice, warn
from runner.errors import UserError
from runner.hooks import VisionDatasetHooks, hooks_of
from runner.samples import Sample
from runner.task import Choice, Task
from runner.vision.images import as_rgb, channels_last
from runner.vision.reader import ImageReader, evenly_spaced

#: A user's dataset may still have the parameter under its older name.
_FRACTION_NAMES = ("validation_fraction", "validation_share")


class VisionTask(Task):
    """Base class for image tasks. It defaults to synthetic data, and names files in messages."""

    #: The dataset to use when the user names none and the default folder does not exist.
    synthetic_dataset: ClassVar[str | None] = None
    #: The dataset parameters that select its files. A validation set with the same values as a
    #: training set gets its `validation_fraction`, so that the two do not overlap.
    source_parameters: ClassVar[tuple[str, ...]] = ()
    #: A reader with the values of `--intensity_range` and `--channel`. The constructor sets it.
    requested_reader = ImageReader()
    #: That reader, with the range of the data that the weights are trained on.
    image_reader = ImageReader()
    input_facts: ClassVar[tuple[str, ...]] = ("measured_range",)

    def learn_input_facts(
        self, datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
    ) -> dict[str, Any]:
        """Choose one intensity range for all datasets, and give them a reader that applies it."""
        reader = self.requested_reader.fit(_source_files(datasets))
        if are_fixed and (stored := known.get("measured_range")):
            trained = ImageReader(tuple(stored["range"]), stored["channel"], stored["type"])
            requested = self.requested_reader.intensity_range
            is_other_range = requested not in (None, "auto", trained.intensity_range)
            is_same_kind = reader.value_type in (None, trained.value_type)
            if is_same_kind and reader.channel == trained.channel and not is_other_range:
                reader = trained
        vars(self)["image_reader"] = reader  # The task may be a frozen dataclass.
        for slot, dataset in datasets.items():
            if use_reader := hooks_of(dataset, VisionDatasetHooks).use_reader:
                use_reader(reader)
            elif self.requested_reader != ImageReader():
                warn(
                    f"--intensity_range and --channel have no effect on --{slot}, since "
                    f"{type(dataset).__name__} has no `use_reader` method"
                )
        if not (isinstance(reader.intensity_range, tuple) and reader.value_type):
            return {}
        low, high = reader.intensity_range
        if datasets:
            notice(f"Intensity range: {low:g} to {high:g}")
        measured = {"range": [low, high], "channel": reader.channel, "type": reader.value_type}
        return {"measured_range": measured}

    def fallback_dataset(self, slot: str, named: Mapping[str, Choice]) -> Choice | None:
        return Choice(self.synthetic_dataset) if self.synthetic_dataset and not named else None

    def matching_settings(self, validation: Choice, training: Choice) -> Mapping[str, Any]:
        ours, theirs, keys = validation.parameters, training.parameters, self.source_parameters
        if not keys or any(ours.get(key) != theirs.get(key) for key in keys):
            return {}
        spellings = product(_FRACTION_NAMES, repeat=2)
        return {a: theirs[b] for a, b in spellings if a in ours and b in theirs}

    def read_input(self, *inputs: Any) -> Sample:
        if len(inputs) != 1:
            raise UserError("this model takes one image; give a predictor several as a list")
        (given,) = inputs
        if isinstance(given, str | os.PathLike):
            return self.prepare(self.image_reader.read_image(given), "inference")
        is_stretched = self.image_reader != ImageReader()
        if isinstance(given, Image.Image):
            is_small_int = given.mode == "I" and np.asarray(given).max(initial=0) < 256
            if (given.mode == "F" or is_small_int) and not is_stretched:
                raise UserError(
                    f"an image of mode {given.mode} has no fixed range; convert it to L"
                )
            given = self.image_reader.read_image(given)  # as its file would be
        if isinstance(given, np.ndarray) and (given.ndim not in (2, 3) or not given.size):
            raise UserError(
                f"an array of shape {given.shape} is not one image; give several as a list"
            )
        if isinstance(given, np.ndarray) and is_stretched:
            given = self.image_reader.read_image(channels_last(given))
        return self.prepare(as_rgb(given), "inference")

    def sample_file(self, dataset: Any, index: int) -> Any:
        """Return the name of a sample's file, or None if the dataset has no `file_name(index)`."""
        file_name = hooks_of(dataset, VisionDatasetHooks).file_name
        return file_name(index) if file_name else None

    def describe_sample(self, dataset: Any, index: int) -> str:
        file = self.sample_file(dataset, index)
        return str(index) if file is None else f"{index} ({file})"


def _source_files(datasets: Mapping[str, Any]) -> list[Path]:
    """List some files of the training sets, or of all datasets if the run does not train."""
    training = [dataset for slot, dataset in datasets.items() if slot.startswith("training")]
    files: list[Any] = []
    for dataset in training or datasets.values():
        hooks = hooks_of(dataset, VisionDatasetHooks)
        # Without `use_reader`, a `source_file` is the dataset's own and may mean anything.
        if hooks.use_reader and callable(hooks.source_file):
            with suppress(IndexError):  # A subclass may count more samples than it has files.
                files += map(hooks.source_file, evenly_spaced(len(dataset)))
    return [Path(file) for file in dict.fromkeys(files) if isinstance(file, str | os.PathLike)]
