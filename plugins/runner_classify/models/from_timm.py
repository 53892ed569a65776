"""`--model timm`: an adapter for the models of timm (Wightman), an optional library."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor, nn

from runner import Pretrained, UserError
from runner_classify import imagenet


def timm(name: str, num_classes: int = 1000, image_size: int = 224) -> nn.Module:
    """Any model of the timm library, which must be installed.

    Args:
        name: timm's model name, such as convnext_tiny. A tag picks the weights: resnet50.tv_in1k.
    """
    cfg = _pretrained_cfg(name)
    size_kwargs = {"img_size": image_size} if cfg and cfg.fixed_input_size else {}
    model: nn.Module = _import_timm().create_model(name, num_classes=num_classes, **size_kwargs)
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    vars(model)["translate_weights"] = partial(_adapt_weights, name, size_kwargs, shapes)
    return model


def _adapt_weights(
    name: str,
    size_kwargs: Mapping[str, int],
    shapes: Mapping[str, Size],
    weights: Mapping[str, Tensor],
) -> Mapping[str, Tensor]:
    """Convert a state dict whose names or shapes do not fit the timm model `name`.

    The model's `pretrained_filter_fn` renames tensors and resizes a ViT's position embedding.
    timm applies that function only while it builds a model, so a second model is built here.
    """
    cfg = _pretrained_cfg(name)
    head = getattr(cfg, "classifier", None) or ()
    head = (head,) if isinstance(head, str) else tuple(head)
    backbone = [key for key in weights if key.rpartition(".")[0] not in head]
    if not head or all(shapes.get(key) == weights[key].shape for key in backbone):
        return weights
    head_weight = weights.get(f"{head[0]}.weight")
    classes = cfg.num_classes if head_weight is None else len(head_weight)
    overlay = {"state_dict": dict(weights), "num_classes": classes}
    try:
        with torch.random.fork_rng(devices=[]):
            loaded = _import_timm().create_model(
                name,
                pretrained=True,
                pretrained_cfg_overlay=overlay,
                num_classes=classes,
                **size_kwargs,
            )
    except (RuntimeError, KeyError, ValueError, AssertionError):
        return weights  # the caller reports the mismatch
    return dict(loaded.state_dict())


def _pretrained(flags: Mapping[str, Any]) -> dict[str, Pretrained]:
    """Return the URL, licence and preprocessing of timm's pretrained weights for `--model_name`."""
    if "name" not in flags:
        raise UserError("it is required by timm", parameter="name")
    cfg = _pretrained_cfg(flags["name"])
    if not (cfg and cfg.hf_hub_id):
        raise UserError(f"timm has no weights for {flags['name']} on Hugging Face", "name")
    num_classes = cfg.num_classes
    is_imagenet = num_classes == len(imagenet.IDS) and not cfg.label_names
    weights = Pretrained(
        url=f"hf://{cfg.hf_hub_id}/{cfg.hf_hub_filename or 'model.safetensors'}",
        sha256="",
        licence=f"{cfg.license or 'not stated'}; the terms of their data may apply too",
        settings={
            "image_size": cfg.input_size[-1],
            "crop_pct": min(cfg.crop_pct, 1),
            **{flag: getattr(cfg, flag) for flag in ("interpolation", "mean", "std")},
        },
        facts={"num_classes": num_classes, "classes": list(imagenet.IDS) if is_imagenet else None},
    )
    return {cfg.tag or "usual": weights}


vars(timm)["pretrained"] = _pretrained


def _pretrained_cfg(name: str) -> Any:
    """Return timm's pretrained config for a model name, or None if the model has none.

    Only timm's local registry is read, so that a name in a checkpoint cannot start a download.
    """
    library, architecture = _import_timm(), name.partition(".")[0]
    if not library.is_model(architecture):
        close = get_close_matches(architecture[:100], library.list_models(), 1)
        advice = f"; did you mean {close[0]}?" if close else ""
        raise UserError(f"timm has no model {architecture}{advice}", parameter="name")
    try:
        return library.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = ", ".join(library.list_pretrained(f"{architecture}.*")[:8])
        raise UserError(f"timm has no weights {name}; it has {tags or 'none'}", "name") from None


def _import_timm() -> Any:
    try:
        import timm as library
    except ImportError as error:
        raise UserError(f"this needs the library timm ({error}); run `pip install timm`") from None
    return library
