"""The built-in flow datasets: published benchmarks, your own files, and generated scenes."""

from runner_flow.datasets.chairs import FlyingChairs
from runner_flow.datasets.custom import FlowPairs
from runner_flow.datasets.defaults import default_dataset
from runner_flow.datasets.folder import ImagesFromFolder
from runner_flow.datasets.hd1k import HD1K
from runner_flow.datasets.kitti import Kitti2012, Kitti2015
from runner_flow.datasets.middlebury import Middlebury
from runner_flow.datasets.sdhom import ChairsSDHomTest, ChairsSDHomTrain
from runner_flow.datasets.sintel import MpiSintel, MpiSintelClean, MpiSintelFinal
from runner_flow.datasets.spring import Spring
from runner_flow.datasets.synthetic import SyntheticFlow
from runner_flow.datasets.things import FlyingThingsClean, FlyingThingsFinal
from runner_flow.datasets.video import Video

DATASETS = (
    *(MpiSintel, MpiSintelClean, MpiSintelFinal, Kitti2012, Kitti2015, HD1K, Middlebury, Spring),
    *(FlyingChairs, ChairsSDHomTrain, ChairsSDHomTest, FlyingThingsClean, FlyingThingsFinal),
    *(FlowPairs, ImagesFromFolder, Video, SyntheticFlow),
)

__all__ = [
    "DATASETS",
    "HD1K",
    "ChairsSDHomTest",
    "ChairsSDHomTrain",
    "FlowPairs",
    "FlyingChairs",
    "FlyingThingsClean",
    "FlyingThingsFinal",
    "ImagesFromFolder",
    "Kitti2012",
    "Kitti2015",
    "Middlebury",
    "MpiSintel",
    "MpiSintelClean",
    "MpiSintelFinal",
    "Spring",
    "SyntheticFlow",
    "Video",
    "companion_dataset",
    "default_dataset",
]

#: The earlier name of `default_dataset`.
companion_dataset = default_dataset
