"""Attributes and methods (hooks) that your model or dataset can define for the detection task.

They add to the general hooks in `runner.hooks`. You need not inherit from these classes: the task
reads a hook with `runner.hooks_of`, which returns the default given here if the hook is missing.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol


class DetectionModelHooks(Protocol):
    """Attributes that tell the task how to decode a detection model's output into boxes.

    The model must return a list with one B×(anchors × (5 + classes))×h×w map for each scale.
    """

    #: Required. For each output map, a list of its anchors as (width, height) in input pixels.
    anchors: Any = None
    #: Darknet's `scale_x_y` for each output map, which lets a box's centre reach the edge of its
    #: cell. None means 1 for every map.
    scale_xy: Sequence[float] | None = None


class DetectionDatasetHooks(Protocol):
    """Optional members of a detection dataset, in addition to `runner.VisionDatasetHooks`."""

    #: `labels(index)` returns the class of each object in an image. `--weighted_sampling` needs it.
    labels: Callable[[int], Any] | None = None
    #: Each image's id in detections.json. By default it is a numeric file name, or counts from 1.
    image_ids: Sequence[Any] | None = None
    #: Each class's id in detections.json, by name. By default it is COCO's id, or the class index.
    category_ids: Mapping[str, int] = MappingProxyType({})
