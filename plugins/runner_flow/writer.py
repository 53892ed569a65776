"""Inference output: a .flo file and a picture for each pair, and an index of their frames."""

import csv
import io
from pathlib import Path
from typing import Any

from torch import Tensor

from runner import Batch, write_whole
from runner_flow.colours import colour_flow
from runner_flow.formats import write_flow, write_picture


class FlowWriter:
    """Files are numbered by pair. The index names frames if `dataset` has `frame_paths(index)`."""

    def __init__(self, stem: Path, dataset: Any, fields: bool, pictures: bool) -> None:
        self._fields = Path(f"{stem}-flow-field") if fields else None
        self._pictures = Path(f"{stem}-flow-vis") if pictures else None
        self.folders = [folder for folder in (self._fields, self._pictures) if folder]
        self._dataset = dataset

    def write(self, prediction: Tensor, batch: Batch) -> None:
        for index, flow in zip(batch.indices, prediction.cpu().numpy(), strict=True):
            if self._fields:
                write_flow(self._fields / f"{index:06d}.flo", flow)
            if self._pictures:
                write_picture(self._pictures / f"{index:06d}-vis.png", colour_flow(flow))

    def finish(self, indices: list[int]) -> None:
        for folder, ending in ((self._fields, ".flo"), (self._pictures, "-vis.png")):
            if folder:
                table = io.StringIO()
                rows = [(i, f"{i:06d}{ending}", *self._frames(i)) for i in indices]
                csv.writer(table).writerows([("index", "file", "frame1", "frame2"), *rows])
                with write_whole(folder / "index.csv") as file:
                    file.write(table.getvalue().encode("utf-8", "surrogateescape"))

    def _frames(self, index: int) -> list[str]:
        if not hasattr(self._dataset, "frame_paths"):
            return ["", ""]
        # Absolute, so that a spreadsheet never takes a name like "=1+1.png" for a formula.
        return [str(Path(path).absolute()) for path in self._dataset.frame_paths(index)]
