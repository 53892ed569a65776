"""Which data stands in for a slot that the user left alone."""

from collections.abc import Mapping

from runner import Choice
from runner_flow.datasets.pairs import TRAINING

_SINTEL = ("MpiSintel", "MpiSintelClean", "MpiSintelFinal")


def companion_dataset(slot: str, named: Mapping[str, Choice]) -> Choice | None:
    if not named:
        return Choice("SyntheticFlow")
    if slot == TRAINING:  # data that was named for scoring is never trained on
        return None
    for other in ("validation_dataset", TRAINING, "inference_dataset"):
        if other in named and (companion := _goes_with(named[other], other == TRAINING)):
            return companion
    return None


def _goes_with(choice: Choice, is_trained_on: bool) -> Choice | None:
    given, name = choice.parameters, choice.name.removeprefix("runner_flow.")
    if name in _SINTEL:
        return Choice("MpiSintelClean", {"root": given["root"]})
    if name == "FlyingChairs":
        if is_trained_on and given["split"] not in (None, "train"):
            return None
        return Choice(choice.name, {"root": given["root"], "split": "validation"})
    if name == "SyntheticFlow":
        return Choice(choice.name, {key: given[key] for key in ("max_motion", "layers", "seed")})
    return None
