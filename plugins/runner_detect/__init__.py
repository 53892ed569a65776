"""Object detection with YOLO: Darknet's files, YoloNano, and YOLO's and COCO's datasets.

Pictures are B×3×H×W, RGB, 0 to 255, until the task scales them to 1 for the model. A prediction is
B×N×6: left, top, right and bottom in those pixels, score, class. Rows of score 0 are padding.
"""

from functools import partial

import runner
from runner_detect.datasets import DATASETS
from runner_detect.loss import YoloLoss
from runner_detect.metrics import METRICS
from runner_detect.models import MODELS
from runner_detect.models.darknet.weights import DarknetWeights
from runner_detect.task import DetectTask

# These names are common in people's own plugins, so they give way to those.
runner.register(DetectTask, kind="task", name="detect", yields=True)
runner.register(DarknetWeights, kind="format", yields=True)
_offer = partial(runner.register, task="detect", yields=True)
_offer(YoloLoss, kind="loss")
for _kind, _factories in (("model", MODELS), ("dataset", DATASETS)):
    for _factory in _factories:
        _offer(_factory, kind=_kind)
for _name, _metric in METRICS.items():
    _offer(_metric, kind="metric", name=_name)
