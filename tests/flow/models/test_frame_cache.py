"""Reuse of frame features across the pairs of a video."""

import torch

from runner_flow.models import RAFTSmall, TinyFlow


@torch.no_grad()
def test_raft_encodes_each_frame_of_a_clip_once():
    torch.manual_seed(0)
    model, clip = RAFTSmall(iterations=1).eval(), 255 * torch.rand(1, 3, 4, 64, 64)
    pairs = [clip[:, :, order] for order in ([0, 1], [1, 0], [1, 2], [2, 1], [2, 3])]
    encoded = []
    model.fnet.register_forward_hook(lambda *_: encoded.append(1))
    with model.remembering_frames():
        flows = [model(pair) for pair in pairs]
    assert len(encoded) == 4
    assert all(torch.equal(flow, model(pair)) for flow, pair in zip(flows, pairs, strict=True))
    assert len(encoded) == 14


@torch.no_grad()
def test_tinyflow_encodes_each_frame_of_a_clip_once():
    torch.manual_seed(0)
    model, clip = TinyFlow(design="video").eval(), 255 * torch.rand(1, 3, 4, 64, 64)
    pairs = [clip[:, :, order] for order in ([0, 1], [1, 0], [1, 2], [2, 1], [2, 3])]
    encoded = []
    model.full.to_4.register_forward_hook(lambda *_: encoded.append(1))
    with model.remembering_frames():
        flows = [model(pair) for pair in pairs]
    assert len(encoded) == 4
    assert all(torch.equal(flow, model(pair)) for flow, pair in zip(flows, pairs, strict=True))
