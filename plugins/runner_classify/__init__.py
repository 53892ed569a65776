"""Image classification: ResNets and their kin, folders of pictures, and CIFAR.

Pictures are B×3×H×W, RGB, 0 to 255, until the task normalises them for the model. A model returns
B×classes logits.
"""

from functools import partial

import runner
from runner_classify.datasets import DATASETS
from runner_classify.metrics import METRICS
from runner_classify.models import MODELS
from runner_classify.task import ClassifyTask

# These names are common in people's own plugins, so they give way to those.
runner.register(ClassifyTask, kind="task", name="classify", yields=True)
_offer = partial(runner.register, task="classify", yields=True)
for _name, _metric in METRICS.items():
    _offer(_metric, kind="metric", name=_name)
for _model in MODELS:
    _offer(_model, kind="model")
for _dataset in DATASETS:
    _offer(_dataset, kind="dataset")
