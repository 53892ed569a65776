from pathlib import Path

import pytest

from support import write_plugin

PLUGIN = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width: int = 4, dropout: float = 0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(2, width, 3, padding=1), nn.ReLU(inplace=True), nn.Dropout(dropout),
            nn.Conv2d(width, 6, 3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 1),
        )

    def forward(self, images):
        return self.layers(images)

class Means:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = torch.randn(2, 6, 6, generator=torch.Generator().manual_seed(index)) + index / 4
        return image, image[0].mean()
"""


@pytest.fixture
def small(isolated):
    """Return the flags of a run on the generic task, with two steps an epoch."""
    write_plugin(PLUGIN)
    data = "--training_dataset Means --validation_dataset Means -b 4 -nw 0 --validation_frequency 1"
    return f"--task generic --model Net --loss MSELoss --metrics MAE {data}"


@pytest.fixture
def distilling(small, cli):
    """Train a wider teacher, and return the flags of `small` with distillation from it."""
    cli(small, "--model_width 8 --total_epochs 1 --seed 5 --save big")
    Path("stages.yaml").write_text(
        "extends: distill/adversarial\nscheduler: WarmupCosine\n"
        "d_scheduler: {class: StepLR, step_size: 1}\n"
        "stages:\n- epochs: 2\n- {epochs: 2, strategy_task_weight: 1}\n"
        "- {epochs: 1, strategy_feature_weight: 0}"
    )
    return f"{small} --strategy Adversarial --teacher_weights big --strategy_pairs 0 3 layers.5"
