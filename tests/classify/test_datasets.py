from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import UserError
from runner_classify import imagenet
from runner_classify.classes import resolve_classes
from runner_classify.datasets import CIFAR10, CIFAR100, ImageFolder, Shapes
from runner_classify.datasets.folder import validation_folder
from support import make_classes, write_frame

TRAINING, VALIDATION, INFERENCE = (f"{p}_dataset" for p in ("training", "validation", "inference"))
IMAGES = Path("images")


def listed(data):
    return {data.file_name(n): data.classes[data[n][1]] for n in range(len(data))}


def test_hidden_files_links_and_stray_images_in_a_folder(capsys):
    for name in (
        "b/1.JPEG",
        "b/deep/2.png",
        "a/1.bmp",
        "loose.png",
        "__MACOSX/a/1.png",
        ".git/1.png",
    ):
        write_frame(f"images/{name}")
    for name in ("a/._1.bmp", "a/2.HEIC", "a/Thumbs.db", "empty/notes.txt"):
        Path("images", name).parent.mkdir(exist_ok=True)
        Path("images", name).touch()
    Path("images/b/deep/again").symlink_to("..")
    assert listed(ImageFolder(IMAGES)) == {"a/1.bmp": "a", "b/1.JPEG": "b", "b/deep/2.png": "b"}
    warnings = capsys.readouterr().err
    assert "empty holds no images" in warnings and "loose.png" in warnings and ".heic" in warnings
    unlabelled = ImageFolder(IMAGES, slot=INFERENCE)
    assert len(unlabelled) == 4 and unlabelled[0][1] is None


def test_train_and_val_are_found_unless_train_is_a_class():
    make_classes("data/train", "ab")
    make_classes("data/valid", "b")
    assert ImageFolder(Path("data")).classes == ["a", "b"]
    assert ImageFolder(Path("data"), slot=VALIDATION).classes == ["b"]
    assert (
        validation_folder(Path("data"))
        == validation_folder(Path("data/train"))
        == Path("data/valid")
    )
    make_classes("seg/seg_train", "ab")
    make_classes("seg/seg_test", "a")
    write_frame("seg/x/1.png")
    assert ImageFolder(Path("seg")).classes == ["a", "b"]
    assert validation_folder(Path("seg")) == Path("seg/seg_test")
    make_classes("vehicles", ["car", "test", "train"])
    assert ImageFolder(Path("vehicles")).classes == ["car", "test", "train"]
    assert validation_folder(Path("vehicles")) is None
    write_frame("vehicles/train/steam/1.png")
    with pytest.raises(UserError, match="train may be a class beside car"):
        ImageFolder(Path("vehicles"))


def test_a_fraction_of_each_class_is_held_out():
    make_classes("images", "ab", 10)
    kept, held = (
        listed(ImageFolder(IMAGES, validation_fraction=0.2, slot=s)) for s in (TRAINING, VALIDATION)
    )
    assert sorted(held.values()) == list("aabb") and kept | held == listed(ImageFolder(IMAGES))
    assert len(kept) == 16


def test_validation_labels_are_numbered_like_the_training_labels():
    data = {
        TRAINING: ImageFolder(make_classes("one", "ac")),
        f"{TRAINING}2": ImageFolder(make_classes("two", "bc")),
        VALIDATION: ImageFolder(make_classes("three", "b")),
    }
    assert resolve_classes(data, {}, False) == ["a", "c", "b"]
    assert data[VALIDATION][0][1] == 2 and data[f"{TRAINING}2"].labels.tolist() == [2, 2, 1, 1]


def test_imagenet_ids_keep_their_indices():
    data = ImageFolder(make_classes("images", ["n01443537", "n15075141"], 1))
    assert len(resolve_classes({TRAINING: data}, {}, False)) == 1000
    assert data.labels.tolist() == [1, 999] and imagenet.display_name("n01443537") == "goldfish"


def test_the_class_list_matches_imagenet(shared):
    table = (shared / "data/classification/imagenet_samples/classes_1000.tsv").read_text()
    assert tuple(line.split("\t")[1] for line in table.splitlines()) == imagenet.IDS


@pytest.mark.parametrize(
    ("slots", "known", "cause"),
    [
        (
            {TRAINING: "ab", VALIDATION: "bc"},
            None,
            "include c, but those of the training data are a, b",
        ),
        ({TRAINING: "a"}, None, "only one class"),
        ({TRAINING: "ab"}, {"classes": ["a", "c"]}, "--weights starts a training on new classes"),
        (
            {VALIDATION: "ab"},
            {"num_classes": 1000},
            "1,000 classes without names, and the data has 2",
        ),
    ],
)
def test_mismatched_classes_are_refused(slots, known, cause):
    data = {slot: ImageFolder(make_classes(slot, names, 1)) for slot, names in slots.items()}
    with pytest.raises(UserError, match=cause):
        resolve_classes(data, known or {}, bool(known))


def write_records(path, labels):
    """Write CIFAR records in which red is 10, green is 20 and blue is the column."""
    planes = bytes([10] * 1024 + [20] * 1024 + [*range(32)] * 32)
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(b"".join(bytes(label) + planes for label in labels))


def test_cifar10():
    for number in range(1, 6):
        write_records(f"cifar-10-batches-bin/data_batch_{number}.bin", [[number], [9]])
    write_records("cifar-10-batches-bin/test_batch.bin", [[3]])
    assert CIFAR10(Path()).labels.tolist() == [1, 9, 2, 9, 3, 9, 4, 9, 5, 9]
    test = CIFAR10(slot=VALIDATION)
    assert test.classes[test[0][1]] == "cat" and test[0][0][2, 7].tolist() == [10, 20, 7]
    write_records("cifar-10-batches-bin/test_batch.bin", [[10]])
    with pytest.raises(UserError, match="has the label 10"):
        CIFAR10(split="test")
    Path("cifar-10-batches-py").mkdir()
    with pytest.raises(UserError, match="unpack the binary version"):
        CIFAR10(Path("cifar-10-batches-py"))


def test_cifar100():
    write_records("cifar-100-binary/train.bin", [[19, 99]])
    for kind, count in (("coarse", 20), ("fine", 100)):
        names = "\ufeff" + "".join(f"{kind}{number}\r\n" for number in range(count)) + "\r\n"
        Path(f"cifar-100-binary/{kind}_label_names.txt").write_text(names, encoding="utf-8")
    for data, name in ((CIFAR100(), "fine99"), (CIFAR100(coarse=True), "coarse19")):
        assert data.classes[data[0][1]] == name and data[0][0][0, 31].tolist() == [10, 20, 31]


@given(st.integers(0, 3 * 3073))
def test_only_whole_records_are_read(length):
    Path("test_batch.bin").write_bytes(bytes(length))
    try:
        assert len(CIFAR10(Path(), "test")) * 3073 == length > 0
    except UserError as error:
        assert "test_batch.bin is truncated" in str(error) and (length % 3073 or not length)


def test_synthetic_validation_images_differ_from_training():
    assert Shapes()[0][0] == Shapes()[0][0] != Shapes(slot=VALIDATION)[0][0]
