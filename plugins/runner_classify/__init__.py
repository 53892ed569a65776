"""Image classification: ResNets, timm's models, image folders and CIFAR.

Images are B×3×H×W, RGB, from 0 to 255, until the task normalises them for the model. A model
returns B×classes logits.
"""

from functools import partial

import runner
from runner_classify.datasets import DATASETS
from runner_classify.metrics import METRICS
from runner_classify.models import MODELS
from runner_classify.task import ClassifyTask

runner.register(ClassifyTask, kind="task", name="classify")
_register = partial(runner.register, task="classify")
for _name, _metric in METRICS.items():
    _register(_metric, kind="metric", name=_name)
for _model in MODELS:
    _register(_model, kind="model")
for _dataset in DATASETS:
    _register(_dataset, kind="dataset")
