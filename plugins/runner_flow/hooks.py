"""Optional methods and attributes that flow models, losses and datasets may define.

They add to those in `runner.hooks`, and are read with `runner.hooks_of`. The values and method
bodies here are the defaults.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol


class FlowModelHooks(Protocol):
    """The optional attributes and methods of a flow model.

    Its `forward` takes one tensor of B×3×2×H×W frames, or two of B×3×H×W.

    Some optional parameters of `forward` are hooks too. `start` receives an initial flow under
    `--warm_start`, at full size and in pixels. `on_demand` is True when the correlation volume of
    `all_pairs_bytes` would exceed `--memory_budget`. `with_expected_error` is always True, so a
    model can return more to runner than to other callers. A model that computes its own loss gets
    the true flow and its mask in training, if it has parameters `target` and `valid` with defaults.

    If it returns a dict, these outputs beside `flow` have a meaning: `expected_error` in pixels,
    `backward_flow` from frame 2 to frame 1, and `past_flow` from frame 1 to the frame before.
    """

    #: How many frames before the pair it wants. It then gets them all in one tensor, in the order
    #: of time, as B×3×(earlier_frames + 2)×H×W. The flow is that between the last two.
    earlier_frames: int = 0
    #: Frames are padded until their height and width are multiples of this.
    size_multiple: int = 64
    #: Frames are padded to at least this size: one number, or a height and a width.
    smallest_size: int | tuple[int, int] = 1
    #: The values of black and white that it wants, such as (-1, 1). By default 0 and 255.
    expected_input_range: tuple[float, float] | None = None
    #: With False, an `--inference_scale` from 0.5 to 2 resizes without a low-pass filter.
    resize_with_antialias: bool = True
    #: With True, `runner flow` calls it on several pairs at once: in threads, or as a batch.
    is_thread_safe: bool = False

    def all_pairs_bytes(self, height: int, width: int) -> int:
        """Return the bytes of one pair's correlation volume, which `on_demand` avoids storing."""
        return 0

    def remembering_frames(self) -> AbstractContextManager[None]:
        """Return a context in which the model may reuse a frame's features for the next pair.

        `runner flow` enters it around the pairs of a video.
        """
        return nullcontext()


class FlowLossHooks(Protocol):
    """The optional attributes of a flow loss."""

    #: Whether the loss receives all `Predictions` in place of the final flow. It still receives
    #: one tensor whenever the model returns one, as in validation.
    reads_all_predictions: bool = False


class FlowDatasetHooks(Protocol):
    """The optional attributes and methods of a flow dataset.

    `--predictions` matches files to pairs by `frame_paths`, `truth_path` or `submission_name`.
    """

    #: `frame_paths(index)` returns the files of a pair's two frames, for messages and index.csv.
    frame_paths: Callable[[int], tuple[Path, Path]] | None = None
    #: `truth_path(index)` returns the file of a pair's ground truth.
    truth_path: Callable[[int], Path | None] | None = None
    #: `submission_name(index)` returns the relative path of a pair's flow under `--submission`.
    submission_name: Callable[[int], Path] | None = None
    #: The number of files that the benchmark's server expects. Any other count gets a warning.
    submission_length: int | None = None
    #: `use_earlier_frames(count)` is called with the model's `earlier_frames`. From then on, an
    #: item's frames may begin with up to that many frames from before the pair.
    use_earlier_frames: Callable[[int], None] | None = None
