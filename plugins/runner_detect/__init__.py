"""Object detection with YOLO: Darknet models, YoloNano, and datasets in YOLO and COCO format.

Images are B×3×H×W, RGB, from 0 to 255, until the task scales them to 0..1 for the model. A
prediction is B×N×6: left, top, right and bottom in input pixels, score and class. Rows with a score
of 0 are padding.
"""

from functools import partial

import runner
from runner_detect.datasets import DATASETS
from runner_detect.distillation import YoloDistillLoss
from runner_detect.loss import YoloLoss
from runner_detect.metrics import METRICS, DetectionScores
from runner_detect.models import MODELS
from runner_detect.models.darknet.weights import DarknetWeights
from runner_detect.task import DetectTask

runner.register(DetectTask, kind="task", name="detect")
runner.register(DarknetWeights, kind="format")
_register = partial(runner.register, task="detect")
_register(YoloLoss, kind="loss")
_register(YoloDistillLoss, kind="loss")
for _model in MODELS:
    _register(_model, kind="model")
for _dataset in DATASETS:
    _register(_dataset, kind="dataset")
for _name, _metric in METRICS.items():
    _register(_metric, kind="metric", name=_name)
_register(DetectionScores, kind="metric", name="detection")
