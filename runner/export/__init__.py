"""`runner export`: writing a model as ONNX, safetensors or a plugin's format."""

from pathlib import Path
from typing import Annotated, Any

from torch import nn

from runner.checkpoint.io import FORMAT, Checkpoint, weight_formats, write_safetensors
from runner.checkpoint.model_files import read_model_files
from runner.checkpoint.onnx_file import SETTINGS_KEY
from runner.components.text import Url
from runner.components.values import at_least
from runner.config.config import COMMAND_LINE, Layer
from runner.config.instantiate import build_task
from runner.console import show_result
from runner.data.examples import example_samples
from runner.engine.load import ModelLoader
from runner.errors import UserError
from runner.export.onnx_graph import write_onnx
from runner.hooks import ModelHooks, hooks_of
from runner.model.onnx_model import OnnxModel
from runner.runtime.seeding import seed_everything

_OWN_EXTENSIONS = (".onnx", ".safetensors")


def export(
    file: Path,
    *,
    weights: Path | Url | None = None,
    size: tuple[Annotated[int, at_least(1)], ...] | None = None,
    overwrite: bool = False,
    dynamic: bool = False,
    **flags: Any,
) -> None:
    """Write a model as ONNX, checked with onnxruntime, or as safetensors.

    Args:
        file: What to write: NAME.onnx, NAME.safetensors, or Darknet's NAME.weights.
        weights: A checkpoint, or a run's folder. A run's other flags for the model and its weights
            work too: --model, --model_iterations, --pretrained and so on.
        size: The input size of the ONNX file. For flow a height and a width, by default
            384 512. For a classifier or a detector by default its --image_size. For other tasks one
            input's shape, by default that of the run's data.
        overwrite: Replace the file if it is there.
        dynamic: Let the ONNX file take any height and width that are multiples of 64, from 128.
    """
    if file.suffix.lower() not in _OWN_EXTENSIONS:
        _format_of(file)  # raises for an unknown extension
    if file.exists() and not overwrite:
        raise UserError(f"{file} is there already; add --overwrite to replace it")
    if (size or dynamic) and file.suffix.lower() != ".onnx":
        flag = "--size" if size else "--dynamic"
        raise UserError(f"{flag} is for ONNX; the other formats hold weights, which fit any size")
    if not (weights or {"model", "resume", "config"} & {*flags}):
        raise UserError("say which model to export, with --weights or --model")
    if weights:
        flags["weights"] = str(weights)
    _export_model(file, ModelLoader([Layer(COMMAND_LINE, flags)]), size, dynamic)


def _export_model(
    path: Path, loader: ModelLoader, size: tuple[int, ...] | None, dynamic: bool
) -> None:
    """Load the model and write it to `path`, in the format that the extension names."""
    config, datasets = loader.config, loader.config.slots_of_kind("dataset")
    loader.refuse_other_flags([f for slot in datasets for f in config.slot_settings(slot.name)])
    if loader.checkpoint and loader.checkpoint.path.resolve() == path.resolve():
        raise UserError(f"{path} is the checkpoint itself; name another file")
    task = build_task(config)
    seed_everything(int(config.options.seed))
    model = loader.load()
    if isinstance(model, OnnxModel):
        raise UserError("an ONNX file cannot be exported again; name the checkpoint it came from")
    task.adapt_to_model(model, [])
    if path.suffix.lower() == ".onnx":
        samples = example_samples(config, task, size)
        if dynamic and not hooks_of(model, ModelHooks).supports_dynamic_size:
            raise UserError(f"--dynamic: {config['model']} can only be exported for one --size")
        metadata = {**loader.facts(), SETTINGS_KEY: _onnx_settings(loader)}
        write_onnx(path, model, task, samples, metadata, dynamic)
    elif path.suffix.lower() == ".safetensors":
        _write_weights(path, model, loader)
    else:
        settings = {flag: config[flag] for flag in config.task_flags(task.weight_options)}
        _format_of(path).write(path, model, settings | loader.facts())
    show_result(f"Wrote {path}, {path.stat().st_size / 1e6:,.2f} MB")


def _format_of(path: Path) -> Any:
    writers = {f.extension: f for f in reversed(weight_formats()) if hasattr(f, "write")}
    if path.suffix.lower() not in writers:
        endings = " or ".join([*_OWN_EXTENSIONS, *writers])
        advice = f"name a file to write, ending in {endings}, and the checkpoint with --weights"
        raise UserError(f"{path}: {advice}")
    return writers[path.suffix.lower()]


def _write_weights(path: Path, model: nn.Module, loader: ModelLoader) -> None:
    """Write safetensors with the settings that rebuild the model, but without local paths."""
    config, files = loader.config, read_model_files(loader.config)
    stored = config.stored(())
    stored |= {flag: Path(stored[flag]).name for flag in files}
    task_flags = config.task_flags(config.task_class.weight_options)
    wanted = ("task", *config.slot_settings("model"), *task_flags)
    checkpoint = Checkpoint(
        flag="",
        path=path,
        weights=model.state_dict(),
        config={flag: stored[flag] for flag in wanted if flag in stored},
        sources=config.sources(),
        facts=loader.facts(),
        files=files,
        history=[_without_paths(entry) for entry in loader.start.state.history],
    )
    write_safetensors(checkpoint)


def _onnx_settings(loader: ModelLoader) -> dict[str, Any]:
    """Return what `--weights` needs to prepare an ONNX file's inputs, and its training history."""
    config, task = loader.config, loader.config.task_class
    stored = config.stored(())
    outside = [flag for flag in task.weight_options if flag not in task.options_in_graph]
    return {
        "runner_format": FORMAT,
        "config": {f: stored[f] for f in ("task", *config.task_flags(outside)) if f in stored},
        "sources": {k: v for k, v in config.sources().items() if k.startswith("task/")},
        "history": [_without_paths(entry) for entry in loader.start.state.history],
    }


def _without_paths(entry: dict[str, Any]) -> dict[str, Any]:
    entry = dict(entry)
    if "parameters" in entry:
        entry["parameters"] = {}
    if "mixed_with" in entry:
        entry["mixed_with"] = [_without_paths(other) for other in entry["mixed_with"]]
    return entry
