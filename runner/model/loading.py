"""Building a model, and loading a checkpoint's weights into it or into its parts."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from runner.checkpoint.io import Checkpoint
from runner.checkpoint.run_dir import latest_for_best
from runner.config.config import COMMAND_LINE, Config, hook_dict
from runner.config.instantiate import build
from runner.console import notice, warn
from runner.errors import UserError
from runner.hooks import ModelHooks, hooks_of
from runner.model.freezing import suggest_part
from runner.model.onnx_model import OnnxModel
from runner.model.skip_init import build_without_init
from runner.runtime.devices import Devices
from runner.runtime.seeding import preserve_rng_state
from runner.samples import tensors_in


def build_model(
    config: Config,
    devices: Devices,
    checkpoint: Checkpoint | None,
    part_weights: Sequence[tuple[str, Checkpoint]],
    trains: bool,
) -> nn.Module:
    """Construct the model and load its starting weights. A head for other classes starts anew."""
    stored_facts = facts_in(checkpoint, config)
    config = replace(config, facts=config.facts or stored_facts)
    same_facts = not differing_facts(config, stored_facts)
    if config.factories["model"] is OnnxModel and not same_facts:
        raise UserError(f"{checkpoint}: it was made for other classes than this dataset has")
    new = partial(new_model, config, devices)
    # Training always initialises, since its later random numbers depend on that.
    model = build_without_init(new) if checkpoint and same_facts and not trains else new()
    count = sum(parameter.numel() for parameter in model.parameters())
    if isinstance(model, OnnxModel):
        _check_onnx_flags(config, trains)
    else:
        notice(f"{config['model']}: {count:,} parameters")
    if checkpoint:
        keep = [] if same_facts else _head_tensors(model, config, devices)
        _load_whole(model, config, checkpoint, trains, keep)
    elif config.options.init:
        initialise(model, config.options.init)
    for part, source in part_weights:
        load_part(model, part, source)
    # An object, or a class method such as `from_pretrained`, may bring its own weights.
    may_be_trained = config.is_object("model") or inspect.ismethod(config.factories["model"])
    if count and not (trains or checkpoint or part_weights or may_be_trained):
        warn(
            f"{config['model']} has RANDOM WEIGHTS, so its output means nothing. "
            "Load trained ones with --resume or --weights."
        )
    return model


def _check_onnx_flags(config: Config, trains: bool) -> None:
    if trains:
        raise UserError("an ONNX file cannot be trained; use it with --evaluate or --inference")
    for flag in ("fp16", "amp", "compile"):
        if config[flag]:
            raise UserError(f"--{flag}: it has no effect on an ONNX file, which torch does not run")
    for flag in config.task_flags(config.task_class.options_in_graph):
        if config.settings[flag].source == COMMAND_LINE:
            warn(f"--{flag} has no effect on an ONNX file, which must have it built in")


def new_model(config: Config, devices: Devices, **injected: Any) -> nn.Module:
    """Construct the model with freshly initialised weights."""
    model = build(config, "model", devices, **injected)
    chosen = f"{config.flag('model')} {config['model']}"
    if not isinstance(model, nn.Module):
        raise UserError(f"{chosen}: it is a {type(model).__name__}, not a module")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError(
            f"{chosen}: it has lazy layers, whose shapes are still unknown; give "
            "them their sizes, or run one batch through them in __init__"
        )
    return model


def _head_tensors(model: nn.Module, config: Config, devices: Devices) -> list[str]:
    """Find the tensors whose shapes depend on the dataset, by building with one more class."""
    larger = {name: _one_more(value) for name, value in config.facts.items()}
    with preserve_rng_state():
        other = new_model(replace(config, facts=larger), devices).state_dict()
    own = model.state_dict()
    names = [name for name in own if _shape(other.get(name)) != _shape(own[name])]
    if names:
        notice(f"The weights were made for other data, so these start anew: {', '.join(names)}")
    return names


def _load_whole(
    model: nn.Module, config: Config, checkpoint: Checkpoint, trains: bool, keep: Sequence[str]
) -> None:
    weights = checkpoint.weights
    if trains and checkpoint.is_resumed:  # training goes on from its own, not from an average
        weights = weights | checkpoint.training.get("unpublished", {})
    try:
        load_weights(model, weights, keep=keep)
    except UserError as error:
        recognised = config.task_class.recognise(weights)
        held = checkpoint.config.get("model") or (recognised and recognised.name)
        name, flag = config["model"], config.flag("model")
        if held and held != name:
            raise UserError(
                f"{checkpoint}: it holds {held} weights, which do not fit {flag} {name}; leave out "
                f"{flag}, or load a part with --part_weights"
            ) from None
        raise UserError(f"{checkpoint}: these weights do not fit {name}; {error}") from None
    if checkpoint.hyper_parameters:
        hooks_of(model, ModelHooks).load_hyper_parameters(checkpoint.hyper_parameters)
    epoch = f" (epoch {checkpoint.latest_epoch})" if checkpoint.latest_epoch else ""
    notice(f"Weights from {checkpoint.path}{epoch}")
    _warn_if_untrained(checkpoint)


def _warn_if_untrained(checkpoint: Checkpoint) -> None:
    """Warn if a best checkpoint still holds the weights that its fine-tuning started from."""
    latest = latest_for_best(checkpoint.path)
    if latest and checkpoint.progress.get("step") == 0:
        trained = latest if latest.exists() else f"that run's {latest.name}"
        warn(
            f"{checkpoint.path} holds the weights that its run started from, since no validation "
            f"beat them; for the trained ones, name {trained}"
        )


def initialise(model: nn.Module, scheme: str) -> None:
    """Apply `--init` to the convolutions and linear layers."""
    fill = {"xavier_uniform": nn.init.xavier_uniform_, "xavier_normal": nn.init.xavier_normal_}
    for module in model.modules():
        if isinstance(module, _ConvNd | nn.Linear):
            fill[scheme](module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def load_weights(
    model: nn.Module, weights: Mapping[str, Any], whole: bool = True, keep: Sequence[str] = ()
) -> None:
    """Load a state dict, except the tensors in `keep`. If `whole`, it must cover the model."""
    wanted = model.state_dict()
    weights = hooks_of(model, ModelHooks).translate_weights(weights)
    weights = {**weights, **{name: wanted[name] for name in keep}}
    # BatchNorm got this counter after the published checkpoints were made.
    missing = [key for key in wanted if key not in weights and "num_batches_tracked" not in key]
    problems = {
        "missing": missing if whole else [],
        "unknown": [key for key in weights if key not in wanted],
        "of another shape": [
            f"{key}: {_shape(weights[key])} for {_shape(wanted[key])}"
            for key in wanted
            if key in weights and _shape(weights[key]) != _shape(wanted[key])
        ],
    }
    differences = [f"{len(keys)} {kind} ({keys[0]})" for kind, keys in problems.items() if keys]
    if differences:
        is_part = len(differences) == 1 and problems["missing"]
        advice = "; --part_weights takes a file that holds only some" if is_part else ""
        raise UserError(f"tensors: {', '.join(differences)}{advice}")
    model.load_state_dict(weights, strict=False)


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def load_part(model: nn.Module, part: str, checkpoint: Checkpoint) -> None:
    """Load a checkpoint into the submodule `part`, or if that is empty, into matching tensors."""
    modules = dict(model.named_modules())
    if part not in modules:
        advice = suggest_part(part, model)
        raise UserError(f"--part_weights: the model has no part {part}; {advice}")
    weights, prefix = checkpoint.weights, f"{part}."
    if part and any(key.startswith(prefix) for key in weights):  # a whole model: take that part
        weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    try:
        load_weights(modules[part], weights, whole=bool(part))
    except UserError as error:
        hint = "" if part else f"; to load it into a part, write PART={checkpoint.path}"
        target = part or "the model"
        raise UserError(f"{checkpoint}: it does not fit {target}; {error}{hint}") from None
    notice(f"Weights of {part or f'{len(weights)} tensors'} from {checkpoint.path}")
    _warn_if_untrained(checkpoint)


def weights_sha256(model: nn.Module) -> str:
    """Hash the values in a model's state dict."""
    digest = hashlib.sha256()
    for tensor in tensors_in(model.state_dict()):
        if tensor.layout != torch.strided:  # such as a graph's adjacency matrix
            tensor = tensor.to_sparse_coo().coalesce().values()
        elif tensor.is_quantized:
            tensor = tensor.int_repr()
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def facts_in(checkpoint: Checkpoint | None, config: Config) -> dict[str, Any]:
    """Return a checkpoint's dataset metadata: stored, or inferred from its shapes or the flags."""
    if checkpoint is None:
        return {}
    facts = checkpoint.facts or config.task_class.facts_of(checkpoint.weights)
    hook = hooks_of(config.factories["model"], ModelHooks).bare_facts
    facts = facts or dict(hook_dict(hook, "model", config.settings))
    known = (*config.task_class.facts, *config.task_class.input_facts)
    return {name: value for name, value in facts.items() if name in known}


def differing_facts(config: Config, theirs: Mapping[str, Any]) -> list[str]:
    """Name the dataset metadata that differs between a run and a checkpoint, if both know it."""
    ours = {n: v for n, v in config.facts.items() if n not in config.task_class.input_facts}
    both = [name for name in ours if ours[name] is not None and theirs.get(name) is not None]
    return [name for name in both if ours[name] != theirs[name]]


def _one_more(value: Any) -> Any:
    if isinstance(value, list):
        return value + value[-1:]
    return value + 1 if type(value) is int else value
