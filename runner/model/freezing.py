"""`--freeze` and `--freeze_batch_norm`: keeping parts of a model from learning."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from runner.config.options import Options
from runner.console import notice
from runner.errors import UserError, nearest
from runner.model.feature_hooks import name_matches


def freeze(model: nn.Module, options: Options) -> list[nn.Module]:
    """Freeze the chosen parameters, and return the BatchNorm layers to keep in eval mode."""
    patterns = options.freeze or ()
    for pattern in patterns:
        matched = [p for name, p in model.named_parameters() if name_matches(name, [pattern])]
        if not matched:
            advice = suggest_part(pattern, model)
            raise UserError(f"--freeze {pattern}: it matches no parameter; {advice}")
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


def suggest_part(mistake: str, model: nn.Module) -> str:
    match = nearest(mistake, dict(model.named_modules()))
    parts = ", ".join(dict.fromkeys(name.split(".")[0] for name, _ in model.named_parameters()))
    return f"did you mean {match}?" if match else f"the model's parts are {parts[:300]}"
