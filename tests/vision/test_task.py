from types import SimpleNamespace

import pytest

from runner import Choice, VisionTask


class Segment(VisionTask):
    synthetic_dataset = "Blobs"
    source_parameters = ("root",)


def test_synthetic_data_is_used_only_if_no_dataset_is_named():
    named = {"training_dataset": Choice("Files")}
    assert Segment().fallback_dataset("validation_dataset", {}) == Choice("Blobs")
    assert Segment().fallback_dataset("validation_dataset", named) is None
    assert VisionTask().fallback_dataset("validation_dataset", {}) is None


@pytest.mark.parametrize("training_name", ["validation_fraction", "validation_share"])
@pytest.mark.parametrize("name", ["validation_fraction", "validation_share"])
def test_validation_on_the_same_files_gets_the_held_out_fraction(training_name, name):
    training = Choice("Files", {"root": "a", training_name: 0.2})
    same, other = (Choice("Files", {"root": root, name: 0.0}) for root in "ab")
    assert Segment().matching_settings(same, training) == {name: 0.2}
    assert Segment().matching_settings(other, training) == {}
    assert Segment().matching_settings(Choice("Files", {"root": "a"}), training) == {}
    assert VisionTask().matching_settings(same, training) == {}


def test_a_sample_is_described_by_its_file_if_it_has_one():
    files = SimpleNamespace(file_name=lambda index: f"{index}.png")
    assert Segment().describe_sample(files, 3) == "3 (3.png)"
    assert Segment().describe_sample([], 3) == "3"
