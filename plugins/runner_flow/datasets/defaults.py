"""Choose validation and inference data that matches the datasets that the user named."""

from collections.abc import Mapping
from typing import Any

from runner import Choice
from runner_flow.datasets.pairs import TRAINING

_SINTEL = ("MpiSintel", "MpiSintelClean", "MpiSintelFinal")
_FILE_PARAMETERS = ("root", "frames1", "frames2", "flows", "masks")
_FRACTION = "validation_fraction"
_FOOTAGE_PARAMETERS = ("root", _FRACTION, "max_pairs", "stride")


def default_dataset(slot: str, named: Mapping[str, Choice]) -> Choice | None:
    """Choose a dataset for a `slot`, such as "validation_dataset", that the user left empty.

    `named` maps the other slots to the datasets that the user chose. Returns None if nothing fits.
    """
    if not named:
        return Choice("SyntheticFlow")
    if slot == TRAINING:  # data that was named for scoring is never trained on
        return None
    for other in ("validation_dataset", TRAINING, "inference_dataset"):
        if other in named and (dataset := _evaluation_set_for(named[other], other == TRAINING)):
            return dataset
    return None


def held_out_dataset(training: Choice) -> Choice | None:
    """Return the validation set that a training set's `validation_fraction` holds out, if any."""
    given = training.parameters
    if _is_flow_pairs(training) and given[_FRACTION]:
        return Choice(training.name, {key: given[key] for key in (*_FILE_PARAMETERS, _FRACTION)})
    if _is_footage(training) and given[_FRACTION]:
        return Choice(training.name, {key: given[key] for key in _FOOTAGE_PARAMETERS})
    return None


def matching_split(validation: Choice, training: Choice) -> dict[str, Any]:
    """Return the settings that make a validation set use the training set's split."""
    names = {choice.name.removeprefix("runner_flow.") for choice in (validation, training)}
    if _is_flow_pairs(validation) and _is_flow_pairs(training):
        is_same = all(validation.parameters[k] == training.parameters[k] for k in _FILE_PARAMETERS)
        return {_FRACTION: training.parameters[_FRACTION]} if is_same else {}
    if _is_footage(validation) and _is_footage(training):
        is_same = validation.parameters["root"] == training.parameters["root"]
        return {_FRACTION: training.parameters[_FRACTION]} if is_same else {}
    return _split_of(training.parameters) if names <= {*_SINTEL} or names == {"Spring"} else {}


def _evaluation_set_for(choice: Choice, is_trained_on: bool) -> Choice | None:
    """Return the evaluation set that goes with a dataset, such as its test split, or None."""
    given, name = choice.parameters, choice.name.removeprefix("runner_flow.")
    if name in _SINTEL:
        return Choice("MpiSintelClean", {"root": given["root"]} | _split_of(given))
    if is_trained_on and name in ("FlyingThingsClean", "FlyingThingsFinal"):
        if given["split"] == "test":
            return None
        return Choice(choice.name, {"root": given["root"], "split": "test"})
    if is_trained_on and name == "ChairsSDHomTrain":
        return Choice("ChairsSDHomTest", {key: given[key] for key in ("root", "upside_down")})
    if name == "Spring" and _split_of(given):
        return Choice(choice.name, {"root": given["root"]} | _split_of(given))
    if name == "FlyingChairs":
        if is_trained_on and given["split"] not in (None, "train"):
            return None
        return Choice(choice.name, {"root": given["root"], "split": "validation"})
    if name == "SyntheticFlow":
        shared = ("max_motion", "layers", "seed", "scenes", "textures")
        return Choice(choice.name, {key: given[key] for key in shared if key in given})
    return None


def _is_flow_pairs(choice: Choice) -> bool:
    """Return whether `choice` is the built-in FlowPairs, and not a plugin's class of that name."""
    has_flags = all(key in choice.parameters for key in (*_FILE_PARAMETERS, _FRACTION))
    return has_flags and choice.name.removeprefix("runner_flow.") == "FlowPairs"


def _is_footage(choice: Choice) -> bool:
    has_flags = all(key in choice.parameters for key in _FOOTAGE_PARAMETERS)
    return has_flags and choice.name.removeprefix("runner_flow.") == "Footage"


def _split_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `{"split": ...}` from a dataset's parameters, or `{}` if the split is "all"."""
    return {} if given.get("split", "all") == "all" else {"split": given["split"]}
