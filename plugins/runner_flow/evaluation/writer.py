"""Write the output of `--inference`: flow files, images, or a benchmark submission."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from runner import Batch, UserError, format_names, hooks_of, warn, write_table
from runner_flow.confidence import expected_error_in
from runner_flow.formats import write_flow, write_image
from runner_flow.formats.npy import write_array
from runner_flow.hooks import FlowDatasetHooks
from runner_flow.model_call import is_map
from runner_flow.viz.colours import colour_flow
from runner_flow.viz.drawing import image_scale
from runner_flow.viz.errors import colour_epe, confidence_legend
from runner_flow.viz.previews import colour_output


class FlowWriter:
    """Writes each pair's flow file and image, named by sample index, and an index.csv of them.

    index.csv also lists the input frames if the dataset has `frame_paths(index)`.
    """

    def __init__(
        self,
        stem: Path,
        dataset: Any,
        flow_files: bool,
        images: bool,
        submission: bool = False,
        outputs: Sequence[str] = (),
        confidence: bool = False,
    ) -> None:
        self._flow_dir = Path(f"{stem}-flow-field") if flow_files else None
        self._image_dir = Path(f"{stem}-flow-vis") if images else None
        self._submission_dir = Path(f"{stem}-submission") if submission else None
        self.folders = [f for f in (self._flow_dir, self._image_dir, self._submission_dir) if f]
        self._output_dirs = {name: Path(f"{stem}-output-{name}") for name in outputs}
        self._confidence_dir = Path(f"{stem}-confidence") if confidence else None
        self.folders += filter(None, [*self._output_dirs.values(), self._confidence_dir])
        self._dataset = dataset

    def write(self, prediction: Tensor, batch: Batch) -> None:
        for output in self._output_dirs:
            self._write_output(output, batch)
        if self._confidence_dir:
            _write_confidence(self._confidence_dir, prediction, batch)
        errors = expected_error_in(batch.outputs, prediction, strict=False)
        for row, flow in enumerate(prediction.cpu().numpy()):
            index = batch.indices[row]
            if not (self._submission_dir or np.isfinite(flow).all()):
                warn("the model gave flow that is NaN or infinite; it is saved as it is")
            if self._flow_dir:
                write_flow(self._flow_dir / f"{index:06d}.flo", flow)
            if self._image_dir:
                error = None if errors is None else errors[row, 0].float().cpu().numpy()
                image = colour_flow(flow, image_scale(flow, error))
                write_image(self._image_dir / f"{index:06d}-vis.png", image)
            if self._submission_dir:
                name = self._dataset.submission_name(index)
                if not np.isfinite(flow).all():
                    raise UserError(f"--submission: the flow for {name} is not finite")
                write_flow(self._submission_dir / name, flow)

    def _write_output(self, name: str, batch: Batch) -> None:
        if name not in batch.outputs:
            others = format_names(list(batch.outputs)) or "none"
            raise UserError(f"--save_outputs {name}: the model's other outputs are: {others}")
        folder, values = self._output_dirs[name], batch.outputs[name].cpu()
        for index, value in zip(batch.indices, values.numpy(), strict=True):
            write_array(folder / f"{index:06d}.npy", value)
            if is_map(values, batch.inputs):
                write_image(folder / f"{index:06d}-vis.png", colour_output(name, value))

    def finish(self, indices: list[int]) -> None:
        if self._confidence_dir:
            write_image(self._confidence_dir / "legend.png", confidence_legend())
        folders = (self._flow_dir, self._image_dir, self._confidence_dir)
        for folder, suffix in zip(folders, (".flo", "-vis.png", ".npy"), strict=True):
            if folder:
                rows = [(i, f"{i:06d}{suffix}", *frame_names(self._dataset, i)) for i in indices]
                write_table(folder / "index.csv", [("index", "file", "frame1", "frame2"), *rows])
        needed = hooks_of(self._dataset, FlowDatasetHooks).submission_length
        if self._submission_dir and needed and len(indices) != needed:
            warn(f"this benchmark takes {needed:,} files, and the submission has {len(indices):,}")


def _write_confidence(folder: Path, prediction: Tensor, batch: Batch) -> None:
    errors = expected_error_in(batch.outputs, prediction)
    if errors is None:
        raise UserError("--confidence: this task's forward gives no expected_error")
    for index, error in zip(batch.indices, errors[:, 0].cpu().numpy(), strict=True):
        write_array(folder / f"{index:06d}.npy", error)
        write_image(folder / f"{index:06d}-vis.png", colour_epe(error))


def frame_names(dataset: Any, index: int) -> list[str]:
    """Return the absolute paths of a pair's frames, or empty strings if the dataset has none."""
    frame_paths = hooks_of(dataset, FlowDatasetHooks).frame_paths
    if frame_paths is None:
        return ["", ""]
    return [str(Path(path).absolute()) for path in frame_paths(index)]
