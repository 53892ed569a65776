"""The models of timm (Wightman), which is not a dependency."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor, nn

from runner import Pretrained, UserError
from runner_classify import imagenet


def timm(name: str, num_classes: int = 1000, image_size: int = 224) -> nn.Module:
    """Any model of the library timm, if that is installed.

    Args:
        name: Such as convnext_tiny or, for other weights than its usual, resnet50.tv_in1k.
    """
    published = _description(name)
    sized = {"img_size": image_size} if published and published.fixed_input_size else {}
    model: nn.Module = _library().create_model(name, num_classes=num_classes, **sized)
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    vars(model)["translate_weights"] = partial(_adapted_by_timm, name, sized, shapes)
    return model


def _adapted_by_timm(
    name: str, sized: Mapping[str, int], shapes: Mapping[str, Size], weights: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """Pass weights that do not fit through the model's `pretrained_filter_fn`.

    That renames tensors and resizes a ViT's position embedding. timm applies it only while it
    builds a model, so a second one is built.
    """
    published = _description(name)
    head = getattr(published, "classifier", None) or ()
    head = (head,) if isinstance(head, str) else tuple(head)
    body = [key for key in weights if key.rpartition(".")[0] not in head]
    if not head or all(shapes.get(key) == weights[key].shape for key in body):
        return weights
    last = weights.get(f"{head[0]}.weight")
    classes = published.num_classes if last is None else len(last)
    source = {"state_dict": dict(weights), "num_classes": classes}
    try:
        with torch.random.fork_rng(devices=[]):
            loaded = _library().create_model(
                name, pretrained=True, pretrained_cfg_overlay=source, num_classes=classes, **sized
            )
    except (RuntimeError, KeyError, ValueError, AssertionError):
        return weights  # the caller says how they differ
    return dict(loaded.state_dict())


def _pretrained(flags: Mapping[str, Any]) -> dict[str, Pretrained]:
    if "name" not in flags:
        raise UserError("it is required by --model timm", parameter="name")
    published = _description(flags["name"])
    if not (published and published.hf_hub_id):
        raise UserError(f"timm has no weights for {flags['name']} on Hugging Face", "name")
    count = published.num_classes
    is_imagenet = count == len(imagenet.IDS) and not published.label_names
    weights = Pretrained(
        url=f"hf://{published.hf_hub_id}/{published.hf_hub_filename or 'model.safetensors'}",
        sha256="",
        licence=f"{published.license or 'not stated'}; the terms of their data may apply too",
        settings={
            "image_size": published.input_size[-1],
            "centre_share": min(published.crop_pct, 1),
            **{flag: getattr(published, flag) for flag in ("interpolation", "mean", "std")},
        },
        facts={"num_classes": count, "classes": list(imagenet.IDS) if is_imagenet else None},
    )
    return {published.tag or "usual": weights}


vars(timm)["pretrained"] = _pretrained


def _description(name: str) -> Any:
    """Only of timm's own list: a name from a checkpoint must not make it fetch anything."""
    library, architecture = _library(), name.partition(".")[0]
    if not library.is_model(architecture):
        close = get_close_matches(architecture[:100], library.list_models(), 1)
        advice = f"; did you mean {close[0]}?" if close else ""
        raise UserError(f"timm has no model {architecture}{advice}", parameter="name")
    try:
        return library.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = ", ".join(library.list_pretrained(f"{architecture}.*")[:8])
        raise UserError(f"timm has no weights {name}, but {tags or 'none'}", "name") from None


def _library() -> Any:
    try:
        import timm as library
    except ImportError as error:
        raise UserError(f"this needs the library timm ({error}); run `pip install timm`") from None
    return library
