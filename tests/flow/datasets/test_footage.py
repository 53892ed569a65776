"""The "footage" scenes, and their imitation of a codec."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from footage import texture
from runner_flow.datasets.synthetic.compression import _predict, _quantise, compress
from runner_flow.datasets.synthetic.footage import (
    _CalmSceneRenderer,
    render_camera_scenes,
    render_footage,
)
from runner_flow.datasets.synthetic.materials import Materials
from runner_flow.datasets.synthetic.rng import BatchedRNG
from runner_flow.datasets.synthetic.varied import SceneRenderer
from runner_flow.ops import warp

MATERIALS = functools.cache(lambda: Materials.build([]))


def scenes(seeds, size=(64, 96), max_motion=24, objects=4, render=render_camera_scenes):
    return render([*map(np.random.default_rng, seeds)], MATERIALS(), size, max_motion, objects)


def test_the_flow_is_exact_to_a_fraction_of_a_pixel():
    frames, flow = scenes(range(48))

    def error(offset):
        difference = warp(frames[:, :, 1], flow + offset) - frames[:, :, 0]
        return (difference - F.avg_pool2d(difference, 5, 1, 2)).abs().clamp_max(8).mean()

    # Offsets of whole pixels all interpolate alike, and so smooth the noise alike.
    offsets = torch.tensor([(0.0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]).view(5, 2, 1, 1)
    assert torch.stack([*map(error, offsets)]).argmin() == 0


def test_many_scenes_are_still_or_flat_and_some_have_black_bars():
    frames, flow = scenes(range(200), objects=0)
    is_still = ~flow.flatten(1).any(1)
    assert 0.35 < is_still.float().mean() < 0.55
    assert (frames[is_still, :, 0] != frames[is_still, :, 1]).flatten(1).any(1).float().mean() > 0.8
    detail = frames[:, :, 0].diff(dim=3).abs().flatten(1).median(1).values
    assert 0.2 < (detail <= 1).float().mean() < 0.8
    has_bar = ~flow[:, :, 0].flatten(1).any(1) & ~is_still
    assert has_bar.any() and frames[has_bar, :, :, 0].median() <= 2


def test_a_scene_does_not_depend_on_its_batch():
    frames, flow = scenes(range(6), render=render_footage)
    for seed in range(6):
        alone = scenes([seed], render=render_footage)
        torch.testing.assert_close(flow[seed], alone[1][0], atol=1e-3, rtol=0)
        assert (frames[seed] - alone[0][0]).abs().mean() < 0.1  # from rounding


@pytest.mark.parametrize(("size", "objects"), [((1, 1), 1), ((9, 130), 100), ((67, 33), 0)])
def test_sizes_and_ranges(size, objects):
    frames, flow = scenes(range(3), size, 0, objects)
    assert frames.shape == (3, 3, 2, *size) and 0 <= frames.min() <= frames.max() <= 255
    assert flow.shape == (3, 2, *size) and not flow.any()


def test_quantising_drops_faint_detail_and_keeps_each_blocks_mean():
    means = F.interpolate(torch.tensor([[[[40.0, 120], [200, 80]]]]), scale_factor=8)
    planes = means + torch.tensor([1.0, -1]).repeat(8)
    torch.testing.assert_close(_quantise(planes, torch.tensor(16.0)), means, atol=1e-3, rtol=0)
    torch.testing.assert_close(_quantise(planes, torch.tensor(0.01)), planes, atol=0.02, rtol=0)


def test_compression_changes_the_frames_a_little_and_leaves_them_in_place():
    frames = torch.stack([texture((50, 70), seed) for seed in (0, 1)], 2).expand(8, -1, -1, -1, -1)
    rng = BatchedRNG([*map(np.random.default_rng, range(8))], 200, torch.device("cpu"))
    decoded = compress(rng, frames, torch.zeros(8, 2, 50, 70))
    error = (decoded - frames).abs().flatten(1).mean(1)
    shifted = (decoded - frames.roll(1, -1)).abs().flatten(1).mean(1)
    assert (error > 1).all() and (error < shifted).all()
    # At the coarsest step of 36, a block's mean is stored in steps of 36 / 8.
    torch.testing.assert_close(decoded.mean((3, 4)), frames.mean((3, 4)), atol=4.5, rtol=0)


def test_when_the_exposure_changes_blocks_are_copied_from_where_the_brightness_was_right():
    ramp = 100 + 0.1 * torch.arange(256.0).expand(8, 1, 128, 256)
    rng = BatchedRNG([*map(np.random.default_rng, range(8))], 2000, torch.device("cpu"))
    predicted = _predict(rng, ramp, ramp + 3, torch.zeros(8, 2, 128, 256))
    # Only pixels from 30 px to the right are 3 levels brighter.
    assert (predicted - ramp - 3)[..., :192].abs().max() < 0.2


def test_shadows_darken_the_ground_but_do_not_move_it(monkeypatch):
    frames, flow = scenes(range(24))
    monkeypatch.setattr(_CalmSceneRenderer, "composite", SceneRenderer.composite)
    unshaded, same_flow = scenes(range(24))
    assert torch.equal(flow, same_flow)
    darkening = (unshaded - frames).flatten(1).mean(1)
    assert 4 <= (darkening > 0.5).sum() <= 16 and darkening.min() > -0.1
