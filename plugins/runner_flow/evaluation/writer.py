"""Inference output: flow files, pictures and a benchmark's submission, and an index of frames."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from runner import Batch, UserError, warn
from runner import write_table as write_table
from runner_flow.formats import write_flow, write_image
from runner_flow.viz.colours import colour_flow


class FlowWriter:
    """Files are numbered by pair. The index names frames if `dataset` has `frame_paths(index)`."""

    def __init__(
        self, stem: Path, dataset: Any, fields: bool, pictures: bool, submission: bool = False
    ) -> None:
        self._fields = Path(f"{stem}-flow-field") if fields else None
        self._pictures = Path(f"{stem}-flow-vis") if pictures else None
        self._submission = Path(f"{stem}-submission") if submission else None
        self.folders = [f for f in (self._fields, self._pictures, self._submission) if f]
        self._dataset = dataset

    def write(self, prediction: Tensor, batch: Batch) -> None:
        for index, flow in zip(batch.indices, prediction.cpu().numpy(), strict=True):
            if not (self._submission or np.isfinite(flow).all()):
                warn("the model gave flow that is NaN or infinite; it is saved as it is")
            if self._fields:
                write_flow(self._fields / f"{index:06d}.flo", flow)
            if self._pictures:
                write_image(self._pictures / f"{index:06d}-vis.png", colour_flow(flow))
            if self._submission:
                name = self._dataset.submission_name(index)
                if not np.isfinite(flow).all():
                    raise UserError(f"--submission: the flow for {name} is not finite")
                write_flow(self._submission / name, flow)

    def finish(self, indices: list[int]) -> None:
        for folder, ending in ((self._fields, ".flo"), (self._pictures, "-vis.png")):
            if folder:
                rows = [(i, f"{i:06d}{ending}", *frame_names(self._dataset, i)) for i in indices]
                write_table(folder / "index.csv", [("index", "file", "frame1", "frame2"), *rows])
        needed = getattr(self._dataset, "submission_length", None)
        if self._submission and needed and len(indices) != needed:
            warn(f"this benchmark takes {needed:,} files, and the submission has {len(indices):,}")


def frame_names(dataset: Any, index: int) -> list[str]:
    if not hasattr(dataset, "frame_paths"):
        return ["", ""]
    return [str(Path(path).absolute()) for path in dataset.frame_paths(index)]
