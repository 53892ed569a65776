"""Optical flow: models from FlowNet2 to MEMFOF, with their losses and datasets.

Frames are B×3×2×H×W (batch, RGB, the two frames, height, width), from 0 to 255. Flow is B×2×H×W in
pixels, u (right) then v (down), from frame 1 to frame 2.
"""

import runner
from runner_flow.clips import flow
from runner_flow.clips.dataset import Footage
from runner_flow.conversion import convert
from runner_flow.datasets import DATASETS
from runner_flow.datasets import FlowPairs as FlowPairs
from runner_flow.datasets import Video as Video
from runner_flow.distillation import FlowDistillLoss
from runner_flow.inference.estimator import FlowEstimator as FlowEstimator
from runner_flow.inference.estimator import estimate_flow as estimate_flow
from runner_flow.losses import (
    L1Loss,
    L2Loss,
    LaplaceMixtureLoss,
    MultiScale,
    RobustLoss,
    SequenceLoss,
)
from runner_flow.metrics import METRICS
from runner_flow.models import MODELS, PTLFlow
from runner_flow.photometric import PhotometricLoss
from runner_flow.predictions import Predictions as Predictions
from runner_flow.task import FlowTask
from runner_flow.tracking import track

runner.register(FlowTask, kind="task", name="flow")
for _name, _metric in METRICS.items():
    runner.register(_metric, kind="metric", name=_name)
for _model in MODELS:
    runner.register(_model, kind="model")
runner.register(PTLFlow, kind="model", name="ptlflow")
for _loss in (
    L1Loss,
    L2Loss,
    MultiScale,
    SequenceLoss,
    PhotometricLoss,
    RobustLoss,
    LaplaceMixtureLoss,
    FlowDistillLoss,
):
    runner.register(_loss, kind="loss")
for _dataset in (*DATASETS, Footage):
    runner.register(_dataset, kind="dataset")
for _command in (flow, track, convert):
    runner.register(_command, kind="command")
