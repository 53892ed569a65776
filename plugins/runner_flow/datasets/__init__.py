from runner_flow.datasets.chairs import FlyingChairs
from runner_flow.datasets.companions import companion_dataset
from runner_flow.datasets.folder import ImagesFromFolder
from runner_flow.datasets.sintel import MpiSintel, MpiSintelClean, MpiSintelFinal
from runner_flow.datasets.synthetic import SyntheticFlow

DATASETS = (
    MpiSintel,
    MpiSintelClean,
    MpiSintelFinal,
    FlyingChairs,
    ImagesFromFolder,
    SyntheticFlow,
)

__all__ = [
    "DATASETS",
    "FlyingChairs",
    "ImagesFromFolder",
    "MpiSintel",
    "MpiSintelClean",
    "MpiSintelFinal",
    "SyntheticFlow",
    "companion_dataset",
]
