import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detection_support import make_coco, make_yolo
from runner import UserError
from runner_detect import coco_classes
from runner_detect.classes import resolve_classes
from runner_detect.datasets import CocoDetection, ScatteredShapes, YoloDataset
from runner_detect.datasets.yolo.labels import read_labels

VALIDATION = "validation_dataset"
BOX = [[20, 15, 60, 25, 1, 0]]
NAMES = "names: [cat, dog]\n"


def files(dataset):
    return [os.path.relpath(dataset.path(index)) for index in range(len(dataset))]


@pytest.mark.parametrize(
    ("parts", "description", "root"),
    [
        (("images/train2017", "images/val2017"), "", "set"),
        (("train/images", "valid/images"), "", "set"),
        (("images/a", "images/b"), "path: .\ntrain: images/a\nval: images/b\n" + NAMES, "set"),
        (
            ("images/a", "images/b"),
            "path: /elsewhere/x\ntrain: [images\\a]\nval: images/b\nnames:\n  1: dog\n  0: cat",
            "set/data.yaml",
        ),
        (
            ("a/images", "b/images"),
            "train: ../a/images\nval: ../b/images\nnc: 2\ndownload: exit\n" + NAMES,
            "set/data.yaml",
        ),
    ],
)
def test_yolo_layouts(parts, description, root):
    make_yolo(parts=parts)
    if description:
        Path("set/data.yaml").write_text(description)
    for part, slot in zip(parts, ("training_dataset", VALIDATION), strict=True):
        dataset = YoloDataset(Path(root), slot=slot)
        assert files(dataset) == [f"set/{part}/0.png", f"set/{part}/1.png"]
        assert dataset[1][1].tolist() == BOX
        assert dataset.classes == (["cat", "dog"] if description else ["0", "1"])


def test_a_darknet_data_file_with_labels_beside_the_images():
    make_yolo("darknet/data", ["obj"], each=3)
    Path("darknet/data/obj.data").write_text(
        "classes = 2\r\ntrain  = data/train.txt\r\n"
        "valid=data/test.txt # held out\r\nnames = data/obj.names\r\nbackup = backup/"
    )
    Path("darknet/data/obj.names").write_text("cat\r\ndog\r\n\r\n", encoding="utf-16")
    Path("darknet/data/train.txt").write_text("data/obj/0.png\n\nC:\\darknet\\data\\obj\\1.png\n")
    Path("darknet/data/test.txt").write_text("./obj/2.png\n")
    training = YoloDataset(Path("darknet/data/obj.data"))
    assert (len(training), training.classes, training[1][1].tolist()) == (2, ["cat", "dog"], BOX)
    assert files(YoloDataset(Path("darknet/data"), slot=VALIDATION)) == ["darknet/data/obj/2.png"]
    Path("darknet/data/test.txt").write_text("./obj/2.png\nobj/9.png")
    with pytest.raises(UserError, match=r"test.txt, line 2: 'obj/9.png' does not exist"):
        YoloDataset(Path("darknet/data"), slot=VALIDATION)


def test_a_flat_dataset_with_a_held_out_fraction_and_an_unlabelled_image():
    make_yolo(parts=["images"], each=5)
    Path("set/labels/3.txt").unlink()
    Path("set/labels/classes.txt").write_text("cat\ndog\nfox\n")
    whole = YoloDataset(Path("set"))
    assert whole.classes == ["cat", "dog", "fox"] and whole[3][1].shape == (0, 6)
    kept, held = (
        files(YoloDataset(Path("set"), 0.4, slot)) for slot in ("training_dataset", VALIDATION)
    )
    assert len(held) == 2 and sorted(kept + held) == files(whole)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 0.5 0.5 0.5 0.25\r\n\r\n",
        "1.0\t.5  5e-1 0.5 0.25 # a dog",
        "1 0,5 0,5 0,5 0,25",
        "1,0.5,0.5,0.5,0.25",
        "1, 0.5, 0.5, 0.5, 0.25",
        "1 0.25 0.375 0.75 0.5 0.5 0.625",
        "1 0.5 0.5 0.5 0.25\n1 0.5 0.5 0.5 0.25\n0 0.5 0.5 0 0.1",
    ],
)
def test_label_line_variants_are_read(text):
    assert YoloDataset(make_yolo(line=text))[0][1].tolist() == BOX


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("dog 0.5 0.5 0.5 0.5", "expected the numbers"),
        ("0 0.5 0.5 0.5", "expected the numbers"),
        ("0 0.5 0.5 0.5 0.5 0.9", "expected the numbers"),
        ("0 nan 0.5 0.5 0.5", "expected the numbers"),
        ("0 120 80 30 30", "not pixels"),
        ("0 0.5 0.5 -0.05 0.5", "negative"),
        ("2 0.5 0.5 0.5 0.5", "from 0 to 1, and this is 2"),
        ("-1 0.5 0.5 0.5 0.5", "this is -1"),
    ],
)
def test_a_bad_line_names_its_file_and_number(cli, line, cause):
    make_yolo()
    Path("set/classes.txt").write_text("cat\ndog")
    Path("set/labels/train/1.txt").write_text(f"0 0.5 0.5 0.5 0.5\n\n{line}\n")
    said = cli.refusal("--task detect --training_dataset_root set")
    assert "set/labels/train/1.txt, line 3: " in said and cause in said


@given(
    st.lists(st.sampled_from(["0", "1", ".5", "1e9", "-", ",", ";", " ", " ", "\n", "é", "inf"]))
)
def test_any_text_is_read_or_refused(words):
    Path("a.txt").write_text("".join(words), encoding="utf-8")
    try:
        objects = read_labels(Path("a.txt"), 2)
    except UserError as error:
        assert "a.txt, line" in str(error)
    else:
        assert ((objects >= 0) & (objects <= 1)).all() and (objects[:, 2:4] > objects[:, :2]).all()


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ("train: images/none", "train: 'images/none' does not exist"),
        ("train: images/train\nnc: 3\n" + NAMES, "counts 3 classes and names 2"),
        ("train: images/train\nnames: {1: cat, 2: dog}", "numbered from 0"),
        ("train: images/train\nnames:\n- cat\n-", "`names` is empty"),
        ("train: /other/images\nval: images/val", "train: '/other/images' does not exist"),
        ("train: [", "line 1"),
        ("- a", "names no images"),
        ("val: images/val", "no training split"),
    ],
)
def test_an_invalid_data_yaml_is_refused(description, cause):
    (make_yolo() / "data.yaml").write_text(description)
    with pytest.raises(UserError, match=cause):
        YoloDataset(Path("set"))


def test_a_set_without_any_labels_is_only_for_inference():
    make_yolo()
    Path("set/labels").rename("set/elsewhere")
    with pytest.raises(UserError, match="use --inference"):
        YoloDataset(Path("set"))
    assert YoloDataset(Path("set/images/val/0.png"), slot="inference_dataset")[0][1] is None


@pytest.mark.parametrize(
    ("file", "images", "given"),
    [
        ("coco/annotations/instances_val2017.json", "coco/val2017", ["coco"]),
        (
            "coco/annotations/instances_val2017.json",
            "coco/images/val2017",
            ["coco/annotations/instances_val2017.json"],
        ),
        ("coco/valid/_annotations.coco.json", "coco/valid", ["coco"]),
        ("coco/result.json", "coco/images", ["coco"]),
        ("a.json", "far/away", ["far/away", "a.json"]),
    ],
)
def test_coco_layouts(file, images, given):
    make_coco(file, images)
    dataset = CocoDetection(*map(Path, given), slot=VALIDATION)
    assert (dataset.classes, dataset.image_ids) == (["cat", "dog"], [7, 3])
    assert [dataset[n][1].tolist() for n in (0, 1)] == [
        [[32, 16, 96, 80, 1, 0]],
        [[0, 0, 20, 10, 0, 1]],
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"annotations": [{"image_id": 7, "category_id": 1, "bbox": [0, 0, 1, 1]}]},
            "annotation 1 needs",
        ),
        (
            {"annotations": [{"image_id": 7, "category_id": 5, "bbox": [0, 0, -1, 1]}]},
            "annotation 1 needs",
        ),
        ({"annotations": [3]}, "annotation 1 needs"),
        ({"categories": []}, "lists no `categories`"),
        ({"images": [{"id": 1}]}, "needs an `id` and a `file_name`"),
        ({"images": [{"id": 1, "file_name": "gone.png"}], "annotations": []}, "were not found"),
        (
            {
                "images": [{"id": 7, "file_name": "7.png", "width": 9, "height": 9}],
                "annotations": [],
            },
            "boxes are for 9×9",
        ),
    ],
)
def test_invalid_coco_json_is_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        CocoDetection(make_coco(**changes), slot=VALIDATION)[0]


def test_coco_ids_may_be_text_or_floats():
    box = {"image_id": 7.0, "category_id": 18, "bbox": ["1", 2, 3, 4]}
    file = make_coco(categories=[{"id": "18", "name": "dog"}], annotations=[box])
    assert CocoDetection(file, slot=VALIDATION)[0][1].tolist() == [[1, 2, 4, 6, 0, 0]]


def test_roboflow_exports(cli):
    make_yolo(parts=("train", "valid"))
    Path("set/train/_darknet.labels").write_text("cat\ndog")
    assert YoloDataset(Path("set"), slot=VALIDATION).classes == ["cat", "dog"]
    kinds = [(0, "pets", "none"), (5, "cat", "pets"), (18, "dog", "pets")]
    categories = [dict(zip(("id", "name", "supercategory"), kind, strict=True)) for kind in kinds]
    make_coco("coco/train/_annotations.coco.json", "coco/train", categories=categories)
    assert CocoDetection(Path("coco")).classes == ["cat", "dog"]
    line = cli.refusal("--task detect --training_dataset_root coco")
    assert "add --training_dataset CocoDetection" in line


def test_the_stated_coco_size_decides_on_exif_rotation():
    file, exif = make_coco(), Image.Exif()
    exif[274] = 6
    Image.new("RGB", (128, 96)).save("coco/val2017/7.png", exif=exif)
    Image.new("RGB", (96, 128)).save("coco/val2017/3.png", exif=exif)
    assert [image.size for image, _ in CocoDetection(file, slot=VALIDATION)] == [(128, 96)] * 2


def test_classes_are_matched_by_name_in_any_spelling():
    dataset = CocoDetection(make_coco(), slot=VALIDATION)
    resolve_classes({VALIDATION: dataset}, {"classes": ["Dog", "fox", "cat"]}, True)
    assert (dataset[0][1][0, 4], dataset[1][1][0, 4]) == (0, 2)
    with pytest.raises(UserError, match="include cat, but those of these weights are dog, fox"):
        resolve_classes({VALIDATION: dataset}, {"classes": ["dog", "fox"]}, True)


def test_the_coco_names_and_ids_match_its_files(shared):
    theirs = CocoDetection(shared / "data/detection/tiny_coco", slot=VALIDATION).category_ids
    assert dict(zip(coco_classes.NAMES, coco_classes.IDS, strict=True)) == theirs
    assert coco_classes.is_coco((shared / "data/darknet/coco.names").read_text().splitlines())
    training = YoloDataset(shared / "data/detection/coco128")
    assert len(training) == 128 and training.classes == coco_classes.NAMES


def test_generated_boxes_are_tight_and_validation_is_unseen():
    training, validation = ScatteredShapes(20), ScatteredShapes(20, slot=VALIDATION)
    assert not {p.tobytes() for p, _ in training} & {p.tobytes() for p, _ in validation}
    for image, objects in training:
        bright = np.asarray(image).min(2) >= 130
        for left, top, right, bottom, _ in objects:
            rows, columns = bright[top:bottom, left:right].nonzero()
            assert np.ptp(rows) >= bottom - top - 2 and np.ptp(columns) >= right - left - 2
            bright[top:bottom, left:right] = False
        assert not bright.any()


@pytest.mark.parametrize(
    "lines",
    [
        "train: images/train\nval: /mnt/benchmark/images/val",
        "path: /mnt/benchmark\ntrain: images/train\nval: images/val",
        "train: images/train\nval: D:\\mnt\\benchmark\\images\\val",
    ],
)
def test_a_replaced_absolute_path_gets_a_warning_with_both_paths(capsys, lines):
    (make_yolo() / "data.yaml").write_text(lines)
    assert files(YoloDataset(Path("set"), slot=VALIDATION))[0] == "set/images/val/0.png"
    (warning,) = capsys.readouterr().err.splitlines()
    assert "/mnt/benchmark" in warning and str(Path("set").absolute()) in warning


def test_a_list_from_another_machine_gets_one_warning(capsys):
    (make_yolo() / "list.txt").write_text("/old/images/val/0.png\n/old/images/val/1.png\n")
    (Path("set/data.yaml")).write_text("train: list.txt")
    assert len(YoloDataset(Path("set"))) == 2
    (warning,) = capsys.readouterr().err.splitlines()
    assert "line 1: /old/images/val/0.png does not exist" in warning


@pytest.mark.parametrize(
    "lines",
    [
        "train: images/val\nval: /mnt/benchmark/images/val",
        "train: /mnt/benchmark/images/val\nval: images/val",
        "train: images/train\nval: [images/val, /mnt/benchmark/images/val]",
        "train: images/train\nval: [/mnt/a/images/val, /mnt/benchmark/images/val]",
    ],
)
def test_two_entries_may_not_resolve_to_one_folder(lines):
    (make_yolo() / "data.yaml").write_text(lines)
    with pytest.raises(UserError, match="/mnt/benchmark/images/val does not exist, and set/images"):
        YoloDataset(Path("set"))


@pytest.mark.parametrize("place", ["datasets", "project/datasets"])
def test_a_dataset_in_the_ultralytics_datasets_folder(capsys, place):
    make_yolo(f"{place}/coco8")
    Path("project").mkdir(exist_ok=True)
    Path("project/coco8.yaml").write_text("path: coco8\ntrain: images/train\nval: images/val")
    assert files(YoloDataset(Path("project/coco8.yaml")))[0] == f"{place}/coco8/images/train/0.png"
    assert not capsys.readouterr().err


def test_scoring_needs_no_training_images():
    (make_yolo() / "data.yaml").write_text("train: images/absent\nval: images/val")
    assert len(YoloDataset(Path("set"), slot=VALIDATION)) == 2
