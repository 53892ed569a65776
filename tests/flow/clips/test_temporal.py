import numpy as np

from footage import texture
from runner import VideoFile
from runner_flow.clips.warm_start import forward_project
from runner_flow.scene_cuts import is_scene_cut


def test_vectors_move_to_where_they_point_and_gaps_are_filled():
    flow = np.zeros((2, 64, 256), "f4")
    flow[0, :, :128] = 48
    flow[0, :, 128:] = 64
    start = forward_project(flow)
    assert np.allclose(start[0, :, :160], 48) and np.allclose(start[0, :, 210:], 64)
    assert not start[1].any()
    assert not forward_project(flow + 1000).any()


def test_a_pan_or_a_fade_is_no_cut():
    scene = texture((20, 30))[0].numpy().repeat(12, 1).repeat(12, 2)
    assert not is_scene_cut(scene[..., :-12], scene[..., 12:])
    assert not is_scene_cut(scene, scene / 2)
    assert is_scene_cut(scene, scene[:, ::-1, ::-1])


def test_real_footage_has_a_cut_only_between_two_clips(shared):
    bottles, cars = (
        [shown.pixels.transpose(2, 0, 1) for shown in VideoFile(path).frames(range(60, 120))]
        for path in sorted((shared / "data/videos").glob("*.mp4"))
    )
    for frames in (cars, bottles):
        assert not any(map(is_scene_cut, frames, frames[1:]))
    assert is_scene_cut(cars[0][:, :360, :640], bottles[0])
