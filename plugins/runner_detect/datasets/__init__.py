from runner import Choice, UserError
from runner_detect.datasets.coco import CocoDetection, annotation_files
from runner_detect.datasets.shapes import ScatteredShapes
from runner_detect.datasets.yolo import YoloDataset, has_validation_split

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
    """The data that goes with a training set for validation.

    A plugin's dataset may have one of these names, so the flags have to fit too.
    """
    name, given = training.name.removeprefix("runner_detect."), training.parameters
    if name == "ScatteredShapes" and "kinds" in given:
        return Choice(training.name, {key: given[key] for key in ("kinds", "size")})
    try:
        if name == "YoloDataset" and "validation_share" in given and given["root"]:
            has_part = has_validation_split(given["root"], given["validation_share"])
            return training if has_part else None
        if name == "CocoDetection" and given.get("root") and given.get("annotations", 0) is None:
            return (
                training
                if {"training", "validation"} <= {*annotation_files(given["root"])}
                else None
            )
    except UserError:
        return None  # the training set will say what is wrong
    return None


companion_dataset = default_validation_set  # its name in earlier releases
