from runner import Choice
from runner_classify.datasets.cifar import CIFAR10, CIFAR100
from runner_classify.datasets.folder import ImageFolder, validation_folder
from runner_classify.datasets.shapes import Shapes

DATASETS = (ImageFolder, CIFAR10, CIFAR100, Shapes)

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "DATASETS",
    "ImageFolder",
    "Shapes",
    "companion_dataset",
    "default_validation_set",
]


def default_validation_set(training: Choice) -> Choice | None:
    """The data that goes with a training set for validation.

    A plugin's dataset may have one of these names, so the flags have to fit too.
    """
    name, given = training.name.removeprefix("runner_classify."), training.parameters
    if name == "ImageFolder" and given.get("validation_share"):
        return training
    if name == "ImageFolder" and "validation_share" in given and given["root"]:
        folder = validation_folder(given["root"])
        return Choice(training.name, {"root": folder}) if folder else None
    if name in ("CIFAR10", "CIFAR100") and given.get("split", "test") != "test":
        return Choice(training.name, {**given, "split": "test"})
    if name == "Shapes" and "kinds" in given:
        return Choice(training.name, {"kinds": given["kinds"]})
    return None


companion_dataset = default_validation_set  # its name in earlier releases
