"""torchvision's RAFT weights: where they are, and what their tensors are called here."""

import re
from collections.abc import Mapping

from torch import Tensor

from runner import Pretrained

_SYNTHETIC = ("FlyingChairs/train", "FlyingThings3D/train")
_ALL = (*_SYNTHETIC, "Sintel", "KITTI 2015", "HD1K")


def _published(file: str, checksum: str, trained_on: tuple[str, ...]) -> Pretrained:
    return Pretrained(
        url=f"https://download.pytorch.org/models/{file}-{checksum}.pth",
        sha256=checksum,
        licence="torchvision's, BSD-3-Clause; the terms of their training data may apply too",
        trained_on=trained_on,
    )


LARGE = {
    "things": _published("raft_large_C_T_V2", "1bb1363a", _SYNTHETIC),
    "sintel": _published("raft_large_C_T_SKHT_V2", "ff5fadd5", _ALL),
    "kitti": _published("raft_large_C_T_SKHT_K_V2", "b5c70766", _ALL),
}
SMALL = {"things": _published("raft_small_C_T_V2", "01064c6d", _SYNTHETIC)}

_RENAMINGS = (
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


def under_our_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Ours are the authors'. Their checkpoints pass unchanged."""
    has_one_pass = not any("convgru2" in name for name in weights)
    renamed = {}
    for name, tensor in weights.items():
        ours = name
        for pattern, replacement in _RENAMINGS:
            ours = re.sub(pattern, replacement, ours)
        if has_one_pass and "convgru1" in name:
            ours = re.sub(r"(gru\.conv.)1", r"\1", ours)
        renamed[ours] = tensor
    twice = {
        n.replace("downsample.1", "norm3"): t for n, t in renamed.items() if "downsample.1" in n
    }
    return renamed | twice
