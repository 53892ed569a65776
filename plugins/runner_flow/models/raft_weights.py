"""torchvision's pretrained RAFT weights, and the renaming of their keys to this RAFT's."""

import re
from collections.abc import Mapping

from torch import Tensor

from runner import Pretrained

_SYNTHETIC_DATASETS = ("FlyingChairs/train", "FlyingThings3D/train")
_ALL_DATASETS = (*_SYNTHETIC_DATASETS, "Sintel", "KITTI 2015", "HD1K")


def _torchvision_weights(file: str, checksum: str, trained_on: tuple[str, ...]) -> Pretrained:
    return Pretrained(
        url=f"https://download.pytorch.org/models/{file}-{checksum}.pth",
        sha256=checksum,
        licence="torchvision's, BSD-3-Clause; the terms of their training data may apply too",
        trained_on=trained_on,
    )


RAFT_WEIGHTS = {
    "things": _torchvision_weights("raft_large_C_T_V2", "1bb1363a", _SYNTHETIC_DATASETS),
    "sintel": _torchvision_weights("raft_large_C_T_SKHT_V2", "ff5fadd5", _ALL_DATASETS),
    "kitti": _torchvision_weights("raft_large_C_T_SKHT_K_V2", "b5c70766", _ALL_DATASETS),
}
RAFT_SMALL_WEIGHTS = {
    "things": _torchvision_weights("raft_small_C_T_V2", "01064c6d", _SYNTHETIC_DATASETS),
}

#: Regular expressions for torchvision's keys, with their replacements. They are applied in order.
_KEY_REPLACEMENTS = (
    (r"^(feature|context)_encoder\.conv\.", r"\1_encoder.conv2."),
    (r"^feature_encoder", "fnet"),
    (r"^context_encoder", "cnet"),
    (r"convnormrelu\.", "convnormrelu1."),
    (r"convnormrelu(\d)\.0", r"conv\1"),
    (r"convnormrelu(\d)\.1", r"norm\1"),
    (r"motion_encoder\.conv(?:(c)orr|(f)low)?(\d?)\.0", r"encoder.conv\1\2\3"),
    (r"recurrent_block\.convgru(\d)\.(conv.)", r"gru.\2\1"),
    (r"^mask_predictor\.convrelu\.0", "update_block.mask.0"),
    (r"^mask_predictor\.conv", "update_block.mask.2"),
)


def convert_state_dict(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename torchvision's RAFT keys to ours. The authors' checkpoints already have our keys."""
    has_one_gru = not any("convgru2" in key for key in weights)
    converted = {}
    for key, tensor in weights.items():
        new_key = key
        for pattern, replacement in _KEY_REPLACEMENTS:
            new_key = re.sub(pattern, replacement, new_key)
        if has_one_gru and "convgru1" in key:
            new_key = re.sub(r"(gru\.conv.)1", r"\1", new_key)
        converted[new_key] = tensor
    # A residual block has its shortcut's norm under two names, and torchvision stores only one.
    for key, tensor in list(converted.items()):
        if "downsample.1" in key:
            converted[key.replace("downsample.1", "norm3")] = tensor
    return converted
