"""Infers the model from a state dict's keys, because published checkpoints do not name it."""

from collections.abc import Mapping

from torch import Tensor

from runner import Choice
from runner_flow.models.raft_weights import convert_state_dict

#: Each FlowNet2 model, with a key that no model further down the list has.
_FLOWNET_KEYS = (
    ("FlowNet2", "flownetfusion.conv0.0.weight"),
    ("FlowNet2CSS", "flownets_2.conv1.0.weight"),
    ("FlowNet2CS", "flownets_1.conv1.0.weight"),
    ("FlowNet2C", "conv_redir.0.weight"),
    ("FlowNet2SD", "inter_conv5.0.weight"),
    ("FlowNet2S", "conv6_1.0.weight"),
)


def recognise_model(weights: Mapping[str, Tensor]) -> Choice | None:
    """Infer which built-in model, with which settings, a state dict is for. None if unknown."""
    for name, distinctive_key in _FLOWNET_KEYS:
        if distinctive_key in weights:
            return Choice(name, {"batchNorm": any("running_mean" in key for key in weights)})
    if "match_sharpness" in weights:
        return Choice("TinyFlow")
    if "full.fine_selector.choose.weight" in weights:
        return Choice("TinyFlow", {"design": "video"})
    if "full.searcher.far_sharpness" in weights:
        return Choice("TinyFlow", {"design": "full"})
    if "cross_attn_s16.norm.weight" in weights and "refine_s8.conv3.weight" in weights:
        return Choice("NeuFlow2")
    if any(prefix + "fnet.resnet.conv1.weight" in weights for prefix in ("", "model.")):
        return Choice("MEMFOF")
    if "fnet.final_conv.weight" in weights and "update_block.refine.0.gamma" in weights:
        return Choice("SEARAFT", {"size": "M" if "fnet.layer1.2.conv1.weight" in weights else "S"})
    keys = convert_state_dict(weights)
    if "fnet.conv1.weight" in keys and "update_block.flow_head.conv1.weight" in keys:
        return Choice("RAFT" if "update_block.mask.0.weight" in keys else "RAFTSmall")
    return None
