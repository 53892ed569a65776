"""Classification datasets, and the validation set that goes with each by default."""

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
    """Return the validation set that goes with a training set, or None if it has none.

    A user's dataset may have the same name as one of ours, so its parameters are checked too.
    """
    name, parameters = training.name.removeprefix("runner_classify."), training.parameters
    fraction = parameters.get("validation_fraction", parameters.get("validation_share"))
    if name == "ImageFolder" and fraction:
        return training
    if name == "ImageFolder" and fraction is not None and parameters["root"]:
        folder = validation_folder(parameters["root"])
        return Choice(training.name, {"root": folder}) if folder else None
    if name in ("CIFAR10", "CIFAR100") and parameters.get("split", "test") != "test":
        return Choice(training.name, {**parameters, "split": "test"})
    if name == "Shapes" and "kinds" in parameters:
        return Choice(training.name, {"kinds": parameters["kinds"]})
    return None


companion_dataset = default_validation_set  # an alias: the name in earlier releases
