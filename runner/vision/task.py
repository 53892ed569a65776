"""A base class for tasks whose samples come from image files."""

import os
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageOps

from runner.errors import UserError
from runner.hooks import VisionDatasetHooks, hooks_of
from runner.samples import Sample
from runner.task import Choice, Task
from runner.vision.images import as_rgb, read_image

#: A user's dataset may still have the parameter under its older name.
_FRACTION_NAMES = ("validation_fraction", "validation_share")


class VisionTask(Task):
    """Base class for image tasks. It defaults to synthetic data, and names files in messages."""

    #: The dataset to use when the user names none and the default folder does not exist.
    synthetic_dataset: ClassVar[str | None] = None
    #: The dataset parameters that select its files. A validation set with the same values as a
    #: training set gets its `validation_fraction`, so that the two do not overlap.
    source_parameters: ClassVar[tuple[str, ...]] = ()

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
            return self.prepare(read_image(Path(given)), "inference")
        if isinstance(given, Image.Image):
            if given.mode == "F" or (given.mode == "I" and np.asarray(given).max(initial=0) < 256):
                raise UserError(
                    f"an image of mode {given.mode} has no fixed range; convert it to L"
                )
            given = ImageOps.exif_transpose(given)  # as its file would be
        if isinstance(given, np.ndarray) and (given.ndim not in (2, 3) or not given.size):
            raise UserError(
                f"an array of shape {given.shape} is not one image; give several as a list"
            )
        return self.prepare(as_rgb(given), "inference")

    def sample_file(self, dataset: Any, index: int) -> Any:
        """Return the name of a sample's file, or None if the dataset has no `file_name(index)`."""
        file_name = hooks_of(dataset, VisionDatasetHooks).file_name
        return file_name(index) if file_name else None

    def describe_sample(self, dataset: Any, index: int) -> str:
        file = self.sample_file(dataset, index)
        return str(index) if file is None else f"{index} ({file})"
