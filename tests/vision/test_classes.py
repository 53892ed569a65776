from types import SimpleNamespace

import pytest

from runner import ClassNames, UserError

DATASETS = {
    "training_dataset": SimpleNamespace(classes=["a", 1]),
    "validation_dataset": SimpleNamespace(classes=("b", "a")),
    "inference_dataset": SimpleNamespace(),
}


def test_names_are_collected_from_labelled_datasets_and_weights():
    names = ClassNames(DATASETS, {"classes": ("x", "y")}, are_fixed=False)
    assert names.by_slot == {"training_dataset": ["a", "1"], "validation_dataset": ["b", "a"]}
    assert (names.training, names.stored) == ([["a", "1"]], ["x", "y"])
    assert ClassNames(DATASETS, {}, are_fixed=True).training == []


def test_missing_or_damaged_names_are_refused():
    with pytest.raises(UserError, match="give list a list of names, as `classes`"):
        ClassNames({"validation_dataset": []}, {}, are_fixed=False)
    with pytest.raises(UserError, match="stored classes are damaged"):
        ClassNames({}, {"classes": [1]}, are_fixed=False)


@pytest.mark.parametrize(
    ("indices", "cause"),
    [([None, 0], "include b, but those of these weights are a, c"), ([1, 0], "method renumber")],
)
def test_labels_that_cannot_be_mapped_are_refused(indices, cause):
    names = ClassNames(DATASETS, {}, are_fixed=True)
    names.check_mapping("validation_dataset", [0, 1], ["b", "a"], "renumber(classes)")
    with pytest.raises(UserError, match=cause):
        names.check_mapping("validation_dataset", indices, ["a", "c"], "renumber(classes)")
