"""The methods and attributes that the detection task looks for, besides `runner.hooks`.

Read them with `runner.hooks_of`. The values here are the defaults.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol


class DetectionModelHooks(Protocol):
    """Hooks of a detection model, which returns a list of B×(anchors × (5 + classes))×h×w maps."""

    #: A list of (width, height) in input pixels for each output map. Every model needs it.
    anchors: Any = None
    #: Darknet's `scale_x_y` for each output map, which lets a box's centre reach the edge of its
    #: cell. None means 1 for every map.
    scale_xy: Sequence[float] | None = None


class DetectionDatasetHooks(Protocol):
    """Hooks of a detection dataset, besides `runner.VisionDatasetHooks`."""

    #: `labels(index)` returns the class of each object in an image. `--weighted_sampling` needs it.
    labels: Callable[[int], Any] | None = None
    #: Each image's id in detections.json. By default it is a numeric file name, or counts from 1.
    image_ids: Sequence[Any] | None = None
    #: Each class's id in detections.json, by name. By default it is COCO's id, or the class index.
    category_ids: Mapping[str, int] = MappingProxyType({})
