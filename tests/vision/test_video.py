from pathlib import Path

import av
import numpy as np
import pytest

from footage import scene_image, write_video
from runner import UserError, VideoFile
from runner.vision import mp4
from runner_flow.viz.drawing import Captioner


def numbered(count):
    return [np.full((32, 48, 3), 6 * number, np.uint8) for number in range(count)]


@pytest.mark.skipif(
    not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV cannot write the file"
)
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_follow_the_video_s_display_rotation(degrees, mirrored):
    video = VideoFile(write_video("a.mov", [scene_image()] * 2, turn=(degrees, mirrored)))
    turned = np.rot90(scene_image(), degrees // 90)  # anticlockwise, and then mirrored
    expected = turned[:, ::-1] if mirrored else turned
    assert video.size == expected.shape[:2]
    assert (next(video.frames(range(1))).pixels == expected).all()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "http:a.mov"])
def test_any_frame_is_found_between_key_frames(name):
    options = {"g": "8", "bf": "2", "crf": "10"}
    video = VideoFile(write_video(name, numbered(30), lossless=False, options=options))
    assert video.length == 30
    for first in (0, 7, 8, 17, 26):
        found = [round(frame.mean() / 6) for frame in video.read_frames(range(first, first + 4, 3))]
        assert found == [first, first + 3]
    assert next(video.frames(range(5, 6))).time == pytest.approx(0.5)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_truncated_video_warns(name, capsys):
    noise = np.random.default_rng(0).integers(256, size=(20, 32, 48, 3), dtype=np.uint8)
    whole = write_video(name, list(noise), lossless=False).read_bytes()
    assert VideoFile(Path(name)).length == 20 and not capsys.readouterr().err
    Path(name).write_bytes(whole[: len(whole) // 2])
    assert 2 < VideoFile(Path(name)).length < 12 and "breaks off" in capsys.readouterr().err


def test_a_playlist_is_not_followed():
    write_video("a.mp4", numbered(3))
    Path("list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with av.open("list.mp4") as followed:
        assert len(list(followed.decode(video=0))) == 3
    with pytest.raises(UserError, match="not a video"):
        VideoFile(Path("list.mp4"))


def test_damaged_files_give_frames_or_a_user_error():
    generator = np.random.default_rng(0)
    outcomes = set()
    for name in ("a.mp4", "a.mkv", "a.ts"):
        whole = write_video(name, numbered(12), lossless=False).read_bytes()
        for _ in range(25):
            damaged = np.frombuffer(whole, np.uint8).copy()
            damaged[generator.integers(len(whole), size=8)] = generator.integers(256, size=8)
            Path(name).write_bytes(damaged[: generator.choice([len(whole), len(whole) * 3 // 4])])
            try:
                video = VideoFile(Path(name))
                assert {each.pixels.shape[:2] for each in video.frames(range(12))} == {video.size}
                outcomes.add("read")
            except UserError as error:
                assert name in str(error)
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("size", [(1, 1), (21, 33), (4320, 7680), (7680, 300)])
def test_a_video_s_frames_are_of_a_size_that_players_decode(size):
    height, width, _ = Captioner(size, 5)(np.zeros((*size, 3), np.uint8)).shape
    assert max(height, width) <= 4096 and height * width <= 4096 * 2304


def test_odd_sides_are_made_even():
    mp4.write_mp4(Path("a.mp4"), [(0, scene_image(size=(21, 33)))] * 3, 25)
    video = VideoFile(Path("a.mp4"))
    assert (video.size, video.length) == ((22, 34), 3)


def test_a_tag_that_is_not_utf_8_is_ignored():
    path = write_video("clip.mp4", [scene_image(), scene_image(1)])
    contents = path.read_bytes()
    assert b"VideoHandler" in contents
    path.write_bytes(contents.replace(b"VideoHandler", "Vidéo caméra".encode("latin-1")))
    assert len([*VideoFile(path).frames(range(2))]) == 2
