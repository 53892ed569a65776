"""Detection datasets, and the validation set that goes with each by default."""

from runner import Choice, UserError
from runner_detect.datasets.coco import CocoDetection, annotation_files
from runner_detect.datasets.shapes import ScatteredShapes
from runner_detect.datasets.yolo import YoloDataset, has_validation_labels, has_validation_split

DATASETS = (YoloDataset, CocoDetection, ScatteredShapes)

__all__ = [
    "DATASETS",
    "CocoDetection",
    "ScatteredShapes",
    "YoloDataset",
    "companion_dataset",
    "default_validation_set",
]


def default_validation_set(training: Choice) -> Choice | None:
    """Return the validation set that goes with a training set, or None if it has none.

    A user's dataset may have the same name as one of ours, so its parameters are checked too.
    """
    name, parameters = training.name.removeprefix("runner_detect."), training.parameters
    if name == "ScatteredShapes" and "kinds" in parameters:
        return Choice(training.name, {key: parameters[key] for key in ("kinds", "size")})
    root = parameters.get("root")
    fraction = parameters.get("validation_fraction", parameters.get("validation_share"))
    finds_annotations = "annotations" in parameters and parameters["annotations"] is None
    try:
        if name == "YoloDataset" and root and fraction is not None:
            if parameters.get("unlabelled") and not fraction and has_validation_labels(root):
                return Choice(training.name, {**parameters, "unlabelled": False})
            return training if has_validation_split(root, fraction) else None
        if name == "CocoDetection" and root and finds_annotations:
            splits = annotation_files(root)
            return training if "training" in splits and "validation" in splits else None
    except UserError:
        return None  # building the training set reports the error
    return None


companion_dataset = default_validation_set  # an alias: the name in earlier releases
