"""A model's first weights, and which of them are trained."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from runner.checkpoint.io import Checkpoint
from runner.checkpoint.run_dir import latest_beside
from runner.config.config import Config, asked
from runner.config.instantiate import build
from runner.config.options import Options
from runner.console import notice, warn
from runner.errors import UserError, nearest
from runner.model.feature_hooks import name_matches
from runner.runtime.devices import Devices
from runner.runtime.seeding import get_rng_state, preserve_rng_state, set_rng_state
from runner.samples import tensors_in


def build_model(
    config: Config,
    devices: Devices,
    checkpoint: Checkpoint | None,
    part_weights: Sequence[tuple[str, Checkpoint]],
    trains: bool,
) -> nn.Module:
    stored_facts = facts_in(checkpoint, config)
    config = replace(config, facts=config.facts or stored_facts)
    fits, new = not differ(config.facts, stored_facts), partial(new_model, config, devices)
    # Training draws them all the same, since its later draws depend on that.
    model = uninitialised(new) if checkpoint and fits and not trains else new()
    count = sum(parameter.numel() for parameter in model.parameters())
    notice(f"{config['model']}: {count:,} parameters")
    if checkpoint:
        anew = [] if fits else _new_head(model, config, devices)
        _load_whole(model, config, checkpoint, trains, anew)
    elif config.options.init:
        initialise(model, config.options.init)
    for part, source in part_weights:
        load_part(model, part, source)
    if count and not (trains or checkpoint or part_weights):
        warn(
            f"{config['model']} has RANDOM WEIGHTS, so its output means nothing. "
            "Load trained ones with --resume or --weights."
        )
    return model


def new_model(config: Config, devices: Devices, **injected: Any) -> nn.Module:
    model = build(config, "model", devices, **injected)
    if not isinstance(model, nn.Module):
        raise UserError(f"--model {config['model']}: it is a {type(model).__name__}, not a module")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError(
            f"--model {config['model']}: it has lazy layers, whose shapes are still unknown; give "
            "them their sizes, or run one batch through them in __init__"
        )
    return model


def _new_head(model: nn.Module, config: Config, devices: Devices) -> list[str]:
    names = sized_by_facts(model, config, partial(new_model, devices=devices))
    if names:
        notice(f"The weights were made for other data, so these start anew: {', '.join(names)}")
    return names


def _load_whole(
    model: nn.Module, config: Config, checkpoint: Checkpoint, trains: bool, anew: Sequence[str]
) -> None:
    weights = checkpoint.weights
    if trains and checkpoint.is_resumed:  # training goes on from its own, not from an average
        weights = weights | checkpoint.training.get("unpublished", {})
    try:
        load_weights(model, weights, anew=anew)
    except UserError as error:
        recognised = config.task_class.recognise(weights)
        held = checkpoint.config.get("model") or (recognised and recognised.name)
        if held and held != config["model"]:
            raise UserError(
                f"{checkpoint}: it holds {held} weights, which do not fit --model "
                f"{config['model']}; leave out --model, or load a part with --part_weights"
            ) from None
        raise UserError(
            f"{checkpoint}: these weights do not fit {config['model']}; {error}"
        ) from None
    epoch = f" (epoch {checkpoint.latest_epoch})" if checkpoint.latest_epoch else ""
    notice(f"Weights from {checkpoint.path}{epoch}")
    _warn_if_untrained(checkpoint)


def _warn_if_untrained(checkpoint: Checkpoint) -> None:
    """A fine-tuning's best checkpoint holds its starting weights until a validation beats them."""
    latest = latest_beside(checkpoint.path)
    if latest and checkpoint.progress.get("step") == 0:
        trained = latest if latest.exists() else f"that run's {latest.name}"
        warn(
            f"{checkpoint.path} holds the weights that its run started from, since no validation "
            f"beat them; for the trained ones, name {trained}"
        )


def initialise(model: nn.Module, scheme: str) -> None:
    fill = {"xavier_uniform": nn.init.xavier_uniform_, "xavier_normal": nn.init.xavier_normal_}
    for module in model.modules():
        if isinstance(module, _ConvNd | nn.Linear):
            fill[scheme](module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def load_weights(
    model: nn.Module, weights: Mapping[str, Any], whole: bool = True, anew: Sequence[str] = ()
) -> None:
    """Load `weights` but for those in `anew`. They must also cover the model if `whole`."""
    wanted, translate = model.state_dict(), getattr(model, "translate_weights", dict)
    weights = translate(weights)  # from the names that another program gives them
    weights = {**weights, **{name: wanted[name] for name in anew}}
    # BatchNorm got this counter after the published checkpoints were made.
    missing = [key for key in wanted if key not in weights and "num_batches_tracked" not in key]
    faults = {
        "missing": missing if whole else [],
        "unknown": [key for key in weights if key not in wanted],
        "of another shape": [
            f"{key}: {_shape(weights[key])} for {_shape(wanted[key])}"
            for key in wanted
            if key in weights and _shape(weights[key]) != _shape(wanted[key])
        ],
    }
    differences = [f"{len(keys)} {fault} ({keys[0]})" for fault, keys in faults.items() if keys]
    if differences:
        is_part = len(differences) == 1 and faults["missing"]
        advice = "; --part_weights takes a file that holds only some" * bool(is_part)
        raise UserError(f"tensors: {', '.join(differences)}{advice}")
    model.load_state_dict(weights, strict=False)


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def load_part(model: nn.Module, part: str, checkpoint: Checkpoint) -> None:
    """Fill the submodule `part`, or with an empty name whichever tensors the checkpoint has."""
    modules = dict(model.named_modules())
    if part not in modules:
        raise UserError(f"--part_weights: the model has no part {part}; {_advice(part, model)}")
    weights, prefix = checkpoint.weights, f"{part}."
    if part and any(key.startswith(prefix) for key in weights):  # a whole model: take that part
        weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    try:
        load_weights(modules[part], weights, whole=bool(part))
    except UserError as error:
        hint = "" if part else f"; to load it into a part, write PART={checkpoint.path}"
        raise UserError(
            f"{checkpoint}: it does not fit {part or 'the model'}; {error}{hint}"
        ) from None
    notice(f"Weights of {part or f'{len(weights)} tensors'} from {checkpoint.path}")
    _warn_if_untrained(checkpoint)


def freeze(model: nn.Module, options: Options) -> list[nn.Module]:
    """Stop the chosen parameters from learning. Returns the BatchNorms to keep in eval mode."""
    patterns = options.freeze or ()
    for pattern in patterns:
        matched = [p for name, p in model.named_parameters() if name_matches(name, [pattern])]
        if not matched:
            raise UserError(
                f"--freeze {pattern}: it matches no parameter; {_advice(pattern, model)}"
            )
        for parameter in matched:
            parameter.requires_grad_(False)
    if patterns:
        frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
        notice(f"{frozen:,} parameters are frozen")
    # Statistics that went on moving would change a frozen net all the same.
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm)
        and (options.freeze_batch_norm or name_matches(f"{name}.running_mean", patterns))
    ]


def _advice(mistake: str, model: nn.Module) -> str:
    match = nearest(mistake, dict(model.named_modules()))
    parts = ", ".join(dict.fromkeys(name.split(".")[0] for name, _ in model.named_parameters()))
    return f"did you mean {match}?" if match else f"the model's parts are {parts[:300]}"


def weights_sha256(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in tensors_in(model.state_dict()):
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def facts_in(checkpoint: Checkpoint | None, config: Config) -> dict[str, Any]:
    """Those that it stores, or else those that its weights' shapes or the model's flags tell."""
    if checkpoint is None:
        return {}
    facts = checkpoint.facts or config.task_class.facts_of(checkpoint.weights)
    facts = facts or dict(asked(config.factories["model"], "bare_facts", "model", config.settings))
    return {name: value for name, value in facts.items() if name in config.task_class.facts}


def differ(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """One that either side does not know is no difference."""
    both = [name for name in ours if ours[name] is not None and theirs.get(name) is not None]
    return any(ours[name] != theirs[name] for name in both)


def sized_by_facts(
    model: nn.Module, config: Config, build: Callable[[Config], nn.Module]
) -> list[str]:
    """The tensors whose shapes follow a count. A second model shows which: no name tells."""
    larger = {name: _one_more(value) for name, value in config.facts.items()}
    with preserve_rng_state():
        other = build(replace(config, facts=larger)).state_dict()
    shapes = {name: getattr(value, "shape", None) for name, value in model.state_dict().items()}
    return [name for name in shapes if getattr(other.get(name), "shape", None) != shapes[name]]


def _one_more(value: Any) -> Any:
    if isinstance(value, list):
        return value + value[-1:]
    return value + 1 if type(value) is int else value


_DRAWS = {
    Tensor.uniform_,
    Tensor.normal_,
    nn.init.uniform_,
    nn.init.normal_,
    nn.init.kaiming_uniform_,
}
#: Drawing fewer numbers takes no time to speak of.
_WORTH_SKIPPING = 1_000_000


def uninitialised(build: Callable[[], nn.Module]) -> nn.Module:
    """Its parameters may be zero. If anything else could come out differently, it is built anew."""
    before = get_rng_state(Devices())
    with _NoDraws() as mode:
        model = build()
    if not mode.skipped:
        return model
    # Such as a random projection that no checkpoint holds, and only --seed brings back.
    drew_more = not torch.equal(mode.generator_state, torch.get_rng_state())
    stored = {*map(id, model.state_dict(keep_vars=True).values())}
    if not drew_more and mode.skipped.keys() <= stored:
        return model
    set_rng_state(before, Devices())
    return build()


class _NoDraws(TorchFunctionMode):
    """From the first large parameter on."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[int, Tensor] = {}
        self.generator_state = torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if func not in _DRAWS or not isinstance(tensor, nn.Parameter):
            return func(*args, **kwargs)
        if not self.skipped:
            if tensor.numel() < _WORTH_SKIPPING:
                return func(*args, **kwargs)
            self.generator_state = torch.get_rng_state()
        if id(tensor) not in self.skipped:  # the constructor may go on to compute with it
            self.skipped[id(tensor)] = tensor
            tensor.detach().zero_()
        return tensor
