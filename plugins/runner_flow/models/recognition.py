"""Telling a model from its weights' names, since published checkpoints do not say."""

from collections.abc import Mapping

from torch import Tensor

from runner import Choice
from runner_flow.models.raft_weights import under_our_names

# Each model with a layer that none further down has.
_TELLTALES = (
    ("FlowNet2", "flownetfusion.conv0.0.weight"),
    ("FlowNet2CSS", "flownets_2.conv1.0.weight"),
    ("FlowNet2CS", "flownets_1.conv1.0.weight"),
    ("FlowNet2C", "conv_redir.0.weight"),
    ("FlowNet2SD", "inter_conv5.0.weight"),
    ("FlowNet2S", "conv6_1.0.weight"),
)


def recognise_model(weights: Mapping[str, Tensor]) -> Choice | None:
    for name, telltale in _TELLTALES:
        if telltale in weights:
            return Choice(name, {"batchNorm": any("running_mean" in key for key in weights)})
    if "match_sharpness" in weights:
        return Choice("TinyFlow")
    if "full.searcher.far_sharpness" in weights:
        return Choice("TinyFlow", {"design": "full"})
    names = under_our_names(weights)
    if "fnet.conv1.weight" in names and "update_block.flow_head.conv1.weight" in names:
        return Choice("RAFT" if "update_block.mask.0.weight" in names else "RAFTSmall")
    return None
