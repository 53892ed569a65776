"""`runner predict`, and predictors that take paths, arrays and images."""

import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import runner
from detection_support import Middle
from footage import PLACES, scene_image, write_frames, write_video
from runner_flow.formats import read_flow
from support import contents, write_frame

#: What `Middle` finds in an image of 128×96.
DOG = {"class": "dog", "class_index": 1, "score": 0.99975, "box": [32, 16, 96, 80]}


class MeanColour(nn.Module):
    task = "classify"

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, images):
        return self.gain * images.mean((2, 3))


def save_weights(path, model, classes, **config):
    stored = {"runner_format": 1, "config": {"model": type(model).__name__, **config}}
    facts = {"num_classes": len(classes), "classes": classes}
    torch.save(stored | {"facts": facts, "state_dict": model.state_dict()}, path)
    return f"--weights {path} --output out"


@pytest.fixture
def detector(register):
    register("model", Middle)
    return save_weights("middle.pth", Middle(2), ["cat", "dog"], task="detect", image_size=64)


@pytest.fixture
def classifier(register):
    register("model", MeanColour)
    return save_weights("colour.pth", MeanColour(), ["=red", "grün", "blue"], task="classify")


def results():
    return json.loads(Path("out/predictions.json").read_text())["results"]


def test_a_video_gets_boxes_and_its_own_timestamps(cli, detector):
    write_video(
        "clip.mkv", [np.zeros((96, 128, 3), np.uint8)] * 7, ticks=[0, 9, 20, 35, 40, 52, 60]
    )
    out = cli("predict clip.mkv --start 1 --stop 6 --stride 2 --batch_size 2", detector).out
    assert out.endswith("Results for 3 frames: out/predictions.json and out/annotated.mp4\n")
    assert [(row["frame"], row["time"]) for row in results()] == [(1, 0.09), (3, 0.35), (5, 0.52)]
    assert all(row["detections"] == [DOG] for row in results())
    frames = list(runner.VideoFrames(Path("out/annotated.mp4")).frames(range(9)))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.26, 0.43])
    zoom = frames[0].pixels.shape[1] // 96  # A small frame is enlarged.
    edge, inside = (frames[2].pixels[:, 60 * zoom, x * zoom + 1] for x in (32, 64))
    assert edge.max() > 150 and inside.max() < 10


def test_a_folder_may_have_subfolders_other_sizes_and_a_broken_file(cli, detector):
    for name, size in (("a.png", (96, 128)), ("in/a.png", (50, 20)), ("z.jpg", (96, 128))):
        write_frame(Path("photos", name), size)
    Path("photos/bad.png").write_text("no")
    screen = cli("predict photos", detector)
    assert "left out 1 unreadable image, such as photos/bad.png" in screen.err
    assert [(row["file"], row["width"]) for row in results()] == [
        ("a.png", 128),
        ("in/a.png", 20),
        ("z.jpg", 128),
    ]
    assert sorted(contents("out/annotated")) == ["a.png.jpg", "in/a.png.jpg", "z.jpg"]


def test_images_of_the_same_name_stay_apart_and_inside_the_folder(cli, detector):
    paths = [Path("a/x.png").absolute(), Path("b/../b/x.png")]
    for path in paths:
        write_frame(path.resolve())
    cli("predict", *paths, detector)
    assert sorted(contents("out/annotated")) == ["000000-x.png.jpg", "000001-x.png.jpg"]


def test_earlier_predictions_are_kept_and_never_read_as_input(cli, detector):
    write_frame("photos/a.png")
    for _ in range(3):
        cli("predict photos", detector, "--output photos")
    assert len(json.loads(Path("photos/predictions.json").read_text())["results"]) == 1
    assert Path("photos/previous/2/annotated/a.png.jpg").exists()
    line = cli.refusal("predict photos/annotated", detector, "--output photos")
    assert "its results would replace photos/annotated" in line


def test_a_classifier_writes_a_table(cli, classifier):
    for name, colour in (("1", "red"), ("2", "lime"), ("10", "blue")):
        Path("photos").mkdir(exist_ok=True)
        Image.new("RGB", (9, 9), colour).save(f"photos/{name}.png")
    assert cli("predict photos --top_classes 2 --quiet", classifier).out.count("\n") == 1
    with Path("out/predictions.csv").open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["file", "class1", "probability1", "class2", "probability2"]
    assert [row[:2] for row in rows] == [["1.png", "'=red"], ["2.png", "grün"], ["10.png", "blue"]]
    assert [*contents("out")] == ["predictions.csv"] and all(float(row[2]) > 0.9 for row in rows)


def test_a_flow_model_does_what_runner_flow_does(cli, ruler):
    flags = f"{write_frames(PLACES)} --model Ruler --start 1 --backward --no_images --output"
    cli("predict", flags, "out")
    cli("flow", flags, "same")
    assert contents("out") == contents("same")
    assert read_flow("out/backward/1.flo")[:, 0, 0].tolist() == [-2, -1]


def test_a_task_of_your_own_gets_arrays_saved(cli, register):
    class Masks(runner.VisionTask):
        def prepare(self, item, phase):
            return runner.Sample(torch.from_numpy(np.array(item)).float())

    class Bright(nn.Module):
        def forward(self, images):
            return {"mask": images[..., 0] > 110, "mean": images.mean((1, 2, 3))}

    register("task", Masks)
    register("model", Bright)
    cli("predict", write_frames([(0, 0)]), "--task Masks --model Bright --output out")
    (row,) = results()
    assert np.array_equal(np.load(Path("out", row["mask"])), scene_image()[..., 0] > 110)
    assert row["mean"] == pytest.approx(scene_image().mean())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere.mp4", "nowhere.mp4 does not exist"),
        ("empty", "empty holds no images"),
        ("text.mp4", "not a video"),
        ("text.png", "not an image"),
        ("a.png --start 1", "at least one frame, and has 0 of 1 with start 1"),
        ("a.png --output a.png", "name a folder"),
        ("a.png --total_epochs 3", "has no effect here"),
        ("a.png --strid 2", "did you mean --stride?"),
    ],
)
def test_bad_input_is_refused_and_loses_nothing(cli, detector, words, message):
    write_frame("a.png")
    Path("empty").mkdir()
    for name in ("text.mp4", "text.png"):
        Path(name).write_text("no")
    cli("predict a.png", detector)
    before = contents("out")
    first, *flags = words.split()
    assert message in cli.refusal("predict", first, detector, *flags)
    assert contents("out") == before


def test_a_task_that_cannot_read_images_says_so(cli, register):
    register("model", MeanColour)
    write_frame("a.png")
    assert "give it a method `read_input`" in cli.refusal("predict a.png --task generic")


def test_only_a_few_frames_are_read_ahead(cli, detector, monkeypatch):
    from runner.predict.outputs import OutputFiles

    read, add, leads = runner.ImageFrames.read, OutputFiles.add, []
    counts = {"read": 0, "written": 0}

    def counted_read(self, path):
        counts["read"] += 1
        leads.append(counts["read"] - counts["written"])
        return read(self, path)

    def counted_add(self, *arguments):
        counts["written"] += 1
        return add(self, *arguments)

    monkeypatch.setattr(runner.ImageFrames, "read", counted_read)
    monkeypatch.setattr(OutputFiles, "add", counted_add)
    cli("predict", write_frames([(0, 0)] * 30), detector, "--batch_size 2 --no_images")
    assert counts["written"] == 30 and max(leads) <= 5 * 2


def test_a_predictor_takes_paths_arrays_and_images(detector, capsys):
    write_frame("a.png", (96, 128))
    predictor, image = runner.load_predictor(weights="middle.pth"), Image.open("a.png")
    inputs = ["a.png", Path("a.png"), image, np.asarray(image), image.convert("L")]
    expected = {"width": 128, "height": 96, "detections": [DOG]}
    assert predictor(inputs) == [expected] * 5 and predictor(image) == expected
    assert predictor(torch.zeros(2, 3, 64, 64)).shape == (2, 300, 6)
    assert capsys.readouterr().out == ""
    with pytest.raises(runner.UserError, match="uint8"):
        predictor(np.zeros((9, 9, 3)))


def test_a_flow_predictor_takes_two_frames(ruler):
    predictor = runner.load_predictor(model="Ruler")
    flow = predictor(write_frames([(0, 0)]) / "0.png", scene_image(3, 1))["flow"]
    assert flow.shape == (2, 20, 30) and flow[:, 0, 0].tolist() == [3, 1]
    with pytest.raises(runner.UserError, match="two frames"):
        predictor(scene_image())


def test_yolo_fastest_finds_the_bottles_as_inference_does(cli, shared):
    weights = f"--weights {shared}/data/darknet/yolo-fastest-1.1-xl.weights"
    clip = shared / "data/videos/bottle-detection.mp4"
    assert "--resize letterbox" in cli("predict", clip, weights, "--stop 1 --output out").err
    found = results()[0]["detections"]
    centres = {round((d["box"][0] + d["box"][2]) / 200) for d in found if d["class"] == "bottle"}
    assert centres == {1, 3, 5}  # in hundreds of pixels
    Path("frame").mkdir()
    runner.write_image("frame/1.png", runner.VideoFile(clip).read_frames(range(1))[0])
    cli("--inference --inference_dataset_root frame -nw 0", weights)
    (path,) = Path("work").glob("inference/*/detections.json")
    scores = [each["score"] for each in json.loads(path.read_text()) if each["score"] >= 0.25]
    assert [each["score"] for each in found] == pytest.approx(scores, abs=1e-4)


def test_a_signal_keeps_what_is_done(cli, detector, monkeypatch):
    forward = Middle.forward

    def interrupted(self, images):
        signal.raise_signal(signal.SIGTERM)
        monkeypatch.setattr(Middle, "forward", forward)
        return forward(self, images)

    monkeypatch.setattr(Middle, "forward", interrupted)
    write_video("clip.mkv", [scene_image()] * 9)
    screen = cli.attempt("predict clip.mkv --batch_size 1", detector)
    count = len(json.loads(Path("out/predictions-partial.json").read_text())["results"])
    assert screen.status == 143 and f"stopped after {count} of 9" in screen.err
    assert runner.VideoFile(Path("out/annotated.mp4")).length == count


def test_a_pillow_image_is_turned_as_its_file_is(detector):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 30)).save("turned.jpg", exif=exif)
    predictor = runner.load_predictor(weights="middle.pth")
    assert predictor(Image.open("turned.jpg")) == predictor(Path().glob("*.jpg"))[0]
    assert predictor("turned.jpg")["width"] == 30
    for odd in (
        Image.new("F", (9, 9)),
        np.zeros((0, 9, 3), np.uint8),
        np.zeros((1, 9, 9, 3), np.uint8),
    ):
        with pytest.raises(runner.UserError, match=r"no fixed range|not one image"):
            predictor(odd)


def test_an_animation_in_a_folder_is_pointed_out(cli, detector):
    Path("in").mkdir()
    first, second = (Image.new("RGB", (9, 9), colour) for colour in ("red", "blue"))
    first.save("in/a.gif", save_all=True, append_images=[second])
    assert "only the first is used" in cli("predict in", detector).err
    assert "Results for 2 frames" in cli("predict in/a.gif", detector).out


def test_a_plugin_s_command_still_gets_quiet(cli, register):
    seen = []

    def mine(**flags):
        seen.extend(flags)

    register("command", mine)
    cli("mine --quiet")
    assert seen == ["quiet"]
