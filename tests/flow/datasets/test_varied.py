import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner import UserError
from runner_flow.datasets import SyntheticFlow
from runner_flow.datasets.synthetic import materials
from runner_flow.datasets.synthetic.materials import Materials
from runner_flow.datasets.synthetic.sprites import blur
from runner_flow.datasets.synthetic.varied import render_scenes
from runner_flow.ops import warp
from support import SMALL, result

MATERIALS = functools.cache(lambda: Materials.build([]))


def scenes(seeds, size=(96, 128), max_motion=12, objects=3):
    return render_scenes(
        [*map(np.random.default_rng, seeds)], MATERIALS(), size, max_motion, objects
    )


def warping_error(frames, flow):
    """Return the high-pass warping error, since the lighting may change."""
    difference = warp(frames[:, :, 1], flow) - frames[:, :, 0]
    return (difference - torch.nn.functional.avg_pool2d(difference, 5, 1, 2)).abs().mean(1)


@pytest.mark.parametrize("objects", [0, 4])
def test_the_flow_is_exact_to_a_fraction_of_a_pixel(objects):
    frames, flow = scenes(range(24), max_motion=40, objects=objects)
    offsets = torch.tensor([(0, 0), (0.4, 0), (-0.4, 0), (0, 0.4), (0, -0.4)]).view(5, 2, 1, 1)
    errors = torch.stack(
        [warping_error(frames, flow + offset).clamp_max(8).mean() for offset in offsets]
    )
    assert errors.argmin() == 0


def test_objects_have_their_own_flow():
    frames, flow = scenes(range(24), max_motion=40)
    usual = flow.flatten(2).median(2).values[..., None, None].expand_as(flow)
    edges = (flow.diff(dim=3).norm(dim=1) > 3).flatten(1).any(1)
    apart = (flow - usual).norm(dim=1) > 3
    assert edges.sum() >= 8
    assert (
        warping_error(frames, flow)[apart].median()
        < 0.7 * warping_error(frames, usual)[apart].median()
    )


def test_a_scene_does_not_depend_on_its_batch():
    (frames, flow), alone = scenes([4, 5, 6]), scenes([5])
    torch.testing.assert_close(flow[1], alone[1][0], atol=1e-3, rtol=0)
    assert (frames[1] - alone[0][0]).abs().max() <= 1  # from rounding to integers


@pytest.mark.slow
def test_every_octave_of_motion_is_common():
    lengths = scenes(range(200), size=(32, 48), max_motion=64)[1].norm(dim=1)
    for low in (0.5, 1, 2, 4, 8, 16):
        assert ((low <= lengths) & (lengths < 2 * low)).float().mean() > 0.05


@pytest.mark.parametrize(("size", "objects"), [((1, 1), 1), ((9, 130), 100), ((67, 33), 0)])
def test_sizes_and_ranges(size, objects):
    frames, flow = scenes([0, 1], size, 0, objects)
    assert frames.shape == (2, 3, 2, *size) and 0 <= frames.min() <= frames.max() <= 255
    assert flow.shape == (2, 2, *size) and not flow.any()


def test_motion_blur_spreads_a_point_along_the_motion():
    point = torch.zeros(1, 1, 1, 32, 32)
    point[..., 16, 16] = 9
    streak = blur(point, torch.tensor(9j).view(1, 1, 1, 1), torch.zeros(1, 1, 1, 1))[0, 0, 0]
    torch.testing.assert_close(streak[13:20, 16], torch.ones(7), atol=0.1, rtol=0)
    assert streak[:, 16].sum() == pytest.approx(9) and streak[:, :16].abs().max() < 1e-5


def test_photos_of_any_shape_make_up_most_of_the_textures():
    Path("photos/more").mkdir(parents=True)
    Image.new("RGB", (900, 40), (9, 8, 7)).save("photos/wide.png")
    Image.new("L", (3, 5), 9).save("photos/more/grey.PNG")
    bank = Materials.build(materials.list_photos(Path("photos"))).textures
    assert (bank[:, 0] == 9).flatten(1).all(1).float().mean() == 0.75


@pytest.mark.parametrize(
    ("scenes", "folder", "cause"),
    [
        ("plain", "photos", "no effect unless the scenes are varied"),
        ("varied", "absent", "absent is not a folder"),
        ("varied", "empty", "holds 0 images"),
        ("varied", "photos", "holds 2 images; it takes 1 to 1"),
    ],
)
def test_refused_textures(monkeypatch, scenes, folder, cause):
    monkeypatch.setattr(materials, "MAX_PHOTOS", 1)
    for path in ("empty", "photos"):
        Path(path).mkdir()
    for name in "ab":
        Path(f"photos/{name}.png").touch()
    with pytest.raises(UserError, match=cause):
        SyntheticFlow(scenes=scenes, textures=Path(folder))


@pytest.fixture
def cached_materials(monkeypatch):
    bank = MATERIALS()
    monkeypatch.setattr(Materials, "build", lambda photos: bank)


@pytest.mark.parametrize("other", [{"noise": 3}, {"size": (40, 40)}, {"scenes": "plain"}])
def test_gpu_batches_are_only_for_varied_scenes_without_augmentation_or_crops(
    cached_materials, other
):
    data = SyntheticFlow(**{"scenes": "varied", "crop_size": (32, 32), **other})
    assert data.batch_maker(torch.device("cuda")) is None


@pytest.mark.parametrize("kind", ["varied", "footage"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_on_the_device_has_the_scenes_that_workers_make(
    cached_materials, monkeypatch, device, kind
):
    if device == "cpu":  # stands in for a GPU
        monkeypatch.setattr(Materials, "to", lambda self, device: self)
    data = SyntheticFlow(scenes=kind, crop_size=(48, 64))
    made = data.batch_maker(torch.device("cuda"))([3, 7], [11, 2**62])
    torch.manual_seed(2**62)
    frames, flow = data[7]
    assert made.inputs.device.type == device and made.extras["valid"].all()
    assert (made.target[1].cpu() - flow).abs().mean() < 1e-2
    assert (made.inputs[1].cpu() - frames).mean((2, 3)).abs().max() < 1  # a GPU's noise differs


def test_a_run_validates_on_the_kind_of_scenes_that_it_trains_on(cli, cached_materials):
    data = "--training_dataset SyntheticFlow --training_dataset_scenes varied"
    cli(SMALL, data, "--total_steps 1 --validation_n_batches 1")
    assert "validation_dataset_scenes: varied" in Path("work/config.yaml").read_text()
    assert result()["samples"] == 2
