"""Which data stands in for a slot that the user left alone."""

from collections.abc import Mapping
from typing import Any

from runner import Choice
from runner_flow.datasets.pairs import TRAINING

_SINTEL = ("MpiSintel", "MpiSintelClean", "MpiSintelFinal")
_OWN_FILES = ("root", "frames1", "frames2", "flows", "masks")


def companion_dataset(slot: str, named: Mapping[str, Choice]) -> Choice | None:
    if not named:
        return Choice("SyntheticFlow")
    if slot == TRAINING:  # data that was named for scoring is never trained on
        return None
    for other in ("validation_dataset", TRAINING, "inference_dataset"):
        if other in named and (companion := _goes_with(named[other], other == TRAINING)):
            return companion
    return None


def held_out_share(training: Choice) -> Choice | None:
    given = training.parameters
    if _is_own_pairs(training) and given["validation_share"]:
        return Choice(training.name, {key: given[key] for key in (*_OWN_FILES, "validation_share")})
    return None


def matching_split(validation: Choice, training: Choice) -> dict[str, Any]:
    names = {choice.name.removeprefix("runner_flow.") for choice in (validation, training)}
    if _is_own_pairs(validation) and _is_own_pairs(training):
        is_same = all(validation.parameters[k] == training.parameters[k] for k in _OWN_FILES)
        return {"validation_share": training.parameters["validation_share"]} if is_same else {}
    return _split_of(training.parameters) if names <= {*_SINTEL} or names == {"Spring"} else {}


def _goes_with(choice: Choice, is_trained_on: bool) -> Choice | None:
    given, name = choice.parameters, choice.name.removeprefix("runner_flow.")
    if name in _SINTEL:
        return Choice("MpiSintelClean", {"root": given["root"]} | _split_of(given))
    if is_trained_on and name in ("FlyingThingsClean", "FlyingThingsFinal"):
        is_free = given["split"] != "test"
        return Choice(choice.name, {"root": given["root"], "split": "test"}) if is_free else None
    if is_trained_on and name == "ChairsSDHomTrain":
        return Choice("ChairsSDHomTest", {key: given[key] for key in ("root", "upside_down")})
    if name == "Spring" and _split_of(given):
        return Choice(choice.name, {"root": given["root"]} | _split_of(given))
    if name == "FlyingChairs":
        if is_trained_on and given["split"] not in (None, "train"):
            return None
        return Choice(choice.name, {"root": given["root"], "split": "validation"})
    if name == "SyntheticFlow":
        alike = ("max_motion", "layers", "seed", "scenes", "textures")
        return Choice(choice.name, {key: given[key] for key in alike if key in given})
    return None


def _is_own_pairs(choice: Choice) -> bool:
    """A plugin's dataset may go by the same name."""
    has_flags = {*_OWN_FILES, "validation_share"} <= choice.parameters.keys()
    return has_flags and choice.name.removeprefix("runner_flow.") == "FlowPairs"


def _split_of(given: Mapping[str, Any]) -> dict[str, Any]:
    return {} if given.get("split", "all") == "all" else {"split": given["split"]}
