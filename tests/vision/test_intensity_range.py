"""`--intensity_range` and `--channel`: deep data is stretched alike in training and afterwards."""

import csv
from itertools import product
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
from PIL import Image
from torch import nn

import runner
from runner import ImageReader, VideoFrames

RAMP = np.arange(32 * 32).reshape(32, 32)
TRAIN = "--task classify --model Seen --image_size 32 --crop_pct 1 --crop centre -nw 0 -b 2"


class Seen(nn.Module):
    """Records the span of the normalised images that it is given."""

    spans: list

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(1, num_classes)

    def forward(self, images):
        Seen.spans += (images[:, 0].amax((1, 2)) - images[:, 0].amin((1, 2))).tolist()
        return self.head(images.mean((1, 2, 3))[:, None])


@pytest.fixture
def spans(register):
    """Return a function that gives the last image's span in grey levels."""
    register("model", Seen)
    Seen.spans = []
    return lambda: round(Seen.spans[-1] * 255 * 0.229)


def thermal_set(root="data", low=7000):
    """Write two classes that together run from `low` to `low + 400`. Each image spans a half."""
    for split in ("train", "val"):
        for name, offset in (("cold", 0), ("warm", 200)):
            Path(root, split, name).mkdir(parents=True)
            values = low + offset + 200 * (RAMP >= 512)
            Image.fromarray(values.astype(np.uint16)).save(Path(root, split, name, "0.png"))
    return f"--training_dataset_root {root}"


def test_auto_is_one_robust_range_for_all_files():
    for number in range(3):
        values = (1000 * number + RAMP).astype(np.uint16)
        values[0, 0] = 65535 if number == 1 else values[0, 0]  # a hot pixel
        tifffile.imwrite(f"{number}.tif", values)
    reader = ImageReader("auto").fit([Path(f"{number}.tif") for number in range(3)])
    assert reader.intensity_range == pytest.approx((0, 3023), abs=4)
    assert np.median(reader.read("1.tif")) == pytest.approx(127.5, abs=0.5)
    photo = (RAMP % 256).astype(np.uint8)
    assert np.array_equal(reader.read(photo)[..., 0], photo)


def test_a_few_spots_on_an_even_ground_and_a_blank_image_are_stretched_safely():
    spots = np.zeros((100, 100), np.float32)
    assert not ImageReader().read(spots).any()
    spots[3, 3], spots[4, 4] = 1e-9, np.nan
    assert ImageReader().read(spots)[[3, 4, 5], [3, 4, 5], 0].tolist() == [255, 0, 0]


def test_an_image_outside_the_range_is_not_blanked_silently(capsys):
    assert not ImageReader((5000, 6000)).read(RAMP.astype(np.uint16)).any()
    assert "outside the range 5000 to 6000" in capsys.readouterr().err


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_video_is_decoded_at_its_depth(bits, capsys):
    values = (500 + RAMP % 40).astype(np.uint16)
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=32, height=32, pix_fmt=f"gray{bits}le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(values, f"gray{bits}le")))
        container.mux(stream.encode(None))
    assert ImageReader().fit([Path("a.mkv")]) == ImageReader()
    assert "--intensity_range auto" in capsys.readouterr().err
    reader = ImageReader("auto").fit([Path("a.mkv")])
    (frame,) = VideoFrames(Path("a.mkv"), reader).frames(range(1))
    np.testing.assert_allclose(frame.pixels[0], (values - 500.0) * 255 / 39, atol=1e-3)


def test_a_narrow_set_gets_a_warning_from_a_run_and_from_check(cli, spans):
    data = thermal_set()
    for command in (
        f"{TRAIN} --total_epochs 1",
        "check --task classify --training_dataset ImageFolder",
    ):
        assert "0.6% of their range" in cli(command, data).err
    assert spans() == 1


def test_the_range_is_stored_and_used_wherever_the_weights_go(cli, spans):
    assert not cli(TRAIN, thermal_set(), "--total_epochs 1 --intensity_range auto").err
    assert spans() in (127, 128)
    warm = "data/val/warm/0.png"
    cli("export model.safetensors --weights work")
    uses = (
        lambda weights: cli("predict", warm, "--weights", weights),
        lambda weights: runner.load_predictor(weights=weights)(warm),
        lambda weights: runner.load_predictor(weights=weights)(np.array(Image.open(warm))),
        lambda weights: cli(
            "--inference -nw 0 --inference_dataset_root", warm, "--weights", weights
        ),
    )
    for use, weights in product(uses, ("work", "model.safetensors")):
        Seen.spans.clear()
        use(weights)
        assert spans() in (127, 128)
    cli("predict", warm, "--weights work --intensity_range 7200 7400")
    assert spans() == 255


def test_fine_tuning_measures_its_own_data_and_keeps_the_head(cli, spans):
    cli(TRAIN, thermal_set(), "--total_epochs 1 --intensity_range auto")
    screen = cli(TRAIN, thermal_set("other", 900), "--total_epochs 1 --weights work --save tuned")
    assert "Intensity range: 900 to 1300" in screen.out and "start anew" not in screen.out


def test_a_dataset_that_reads_its_own_files_says_that_the_flags_do_nothing(cli, spans):
    screen = cli(TRAIN, "--training_dataset Shapes --total_steps 1 --skip_validation --channel 1")
    assert "no effect on --training_dataset" in screen.err


def test_a_datasets_own_source_file_is_no_hook(cli, spans, register):
    class Listed(list):
        classes, source_file = ("a", "b"), "labels.csv"

        def __init__(self):
            super().__init__([(np.zeros((32, 32, 3), np.uint8), 1)] * 2)

    register("dataset", Listed)
    cli(TRAIN, "--training_dataset Listed --total_steps 1 --skip_validation")
    assert spans() == 0


@pytest.mark.parametrize("value", ["9 1", "1 inf", "7", "wide"])
def test_a_bad_range_is_refused(cli, value):
    assert "--intensity_range" in cli.refusal("--task classify --intensity_range", value)


def test_detection_reads_a_channel_of_deep_files(cli):
    for folder in ("images", "labels"):
        Path("data", folder).mkdir(parents=True)
    bands = np.stack([RAMP * 0, RAMP + 9000], 2).astype(np.uint16)
    tifffile.imwrite("data/images/a.tif", bands, photometric="minisblack", planarconfig="contig")
    Path("data/labels/a.txt").write_text("0 0.5 0.5 0.5 0.5")
    check = "check --task detect --training_dataset YoloDataset --training_dataset_root data"
    assert "pick one with --channel" in cli.attempt(check).out
    assert "9001 to 10022" in cli(check, "--channel 1 --intensity_range auto").out


@pytest.mark.parametrize("name", ["narrow", "stretched"])
def test_the_shared_thermal_classes_are_learned(cli, shared, name):
    data = f"--training_dataset_root {shared}/cases/narrow-classes/{name} --intensity_range auto"
    cli("--task classify --model CifarResNet --image_size 32 --total_epochs 4 -b 8 -nw 0", data)
    cli("predict", shared / f"cases/narrow-classes/{name}/val", "--weights work --output out")
    rows = list(csv.DictReader(Path("out/predictions.csv").read_text().splitlines()))
    assert len(rows) == 20 and all(row["file"].startswith(row["class1"]) for row in rows)
