"""A model as a file for other programs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from runner.checkpoint import io as checkpoints
from runner.checkpoint.io import write_safetensors
from runner.checkpoint.model_files import defining_files
from runner.config.config import Config, Layer
from runner.config.instantiate import build_task
from runner.config.resolve import load_plugins
from runner.console import notice
from runner.data.datasets import build_dataset
from runner.engine.load import MODEL_FLAGS, refuse_other_flags
from runner.engine.resume import ResumePoint, find_resume_point
from runner.errors import UserError
from runner.export.onnx_graph import write_onnx
from runner.model.loading import build_model, facts_in
from runner.runtime.devices import Devices
from runner.runtime.distributed import World
from runner.runtime.seeding import seed_everything
from runner.samples import Sample
from runner.task import Task

_OWN_EXTENSIONS = (".onnx", ".safetensors")


def export_model(path: Path, layers: Sequence[Layer], size: tuple[int, ...] | None) -> None:
    """As ONNX, safetensors or a plugin's format, by the path's extension."""
    start = find_resume_point(layers, World())
    config = start.config
    data_flags = [
        f for slot in config.slots_of_kind("dataset") for f in config.slot_settings(slot.name)
    ]
    refuse_other_flags(config, layers, (*MODEL_FLAGS, *data_flags))
    if start.checkpoint and start.checkpoint.path.resolve() == path.resolve():
        raise UserError(f"{path} is the checkpoint itself; name another file")
    task = build_task(config)
    seed_everything(int(config.options.seed))
    model = build_model(config, Devices(), start.checkpoint, start.part_weights, False).eval()
    if path.suffix.lower() == ".onnx":
        samples = task.example_samples(size) or _from_data(config, task)
        write_onnx(path, model, task, samples, facts_in(start.checkpoint, config))
    elif path.suffix.lower() == ".safetensors":
        _write_weights(path, model, start)
    else:
        settings = {flag: config[flag] for flag in task.weight_options}
        _format_of(path).write(path, model, settings | facts_in(start.checkpoint, config))
    notice(f"Wrote {path}, {path.stat().st_size / 1e6:,.2f} MB")


def check_extension(path: Path, layers: Sequence[Layer]) -> None:
    if path.suffix.lower() not in _OWN_EXTENSIONS:
        load_plugins(layers)
        _format_of(path)


def _format_of(path: Path) -> Any:
    writers = {
        f.extension: f for f in reversed(checkpoints.weight_formats()) if hasattr(f, "write")
    }
    if path.suffix.lower() not in writers:
        raise UserError(
            f"{path}: name a file to write, ending in {' or '.join([*_OWN_EXTENSIONS, *writers])}, "
            "and the checkpoint with --weights"
        )
    return writers[path.suffix.lower()]


def _write_weights(path: Path, model: nn.Module, start: ResumePoint) -> None:
    """With what it takes to build the model again, and nothing of this machine's paths."""
    config = start.config
    stored, wanted = (
        config.stored(()),
        ("task", *config.slot_settings("model"), *config.task_class.weight_options),
    )
    files = defining_files(config)
    stored |= {flag: Path(stored[flag]).name for flag in files}
    others = {
        "runner_format": checkpoints.FORMAT,
        "config": {flag: stored[flag] for flag in wanted if flag in stored},
        "sources": config.sources(),
        "facts": facts_in(start.checkpoint, config),
        "files": files,
        "history": [_without_paths(entry) for entry in start.state.history],
    }
    write_safetensors(path, model.state_dict(), others)


def _without_paths(entry: dict[str, Any]) -> dict[str, Any]:
    bare: dict[str, Any] = entry | ({"parameters": {}} if "parameters" in entry else {})
    others = [_without_paths(other) for other in entry.get("mixed_with", ())]
    return bare | ({"mixed_with": others} if others else {})


def _from_data(config: Config, task: Task) -> list[Sample]:
    """The first sample, and those of the next two that have its shape."""
    advice = "give one input's shape with --size, or name data with --inference_dataset"
    for slot in reversed(config.slots_of_kind("dataset")):
        if config[slot.name]:
            try:
                dataset = build_dataset(config, task, slot, Devices())
            except UserError as error:
                raise UserError(f"ONNX needs an example input ({error}); {advice}") from None
            samples = [task.prepare(dataset[n], slot.phase) for n in range(min(len(dataset), 3))]
            return [sample for sample in samples if sample.shapes() == samples[0].shapes()]
    raise UserError(f"ONNX needs an example input; {advice}")
