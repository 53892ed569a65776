"""A plugin for training on a CPU, where rendering a scene costs as much as learning from it.

runner --plugin benchmarks/replayed_scenes.py --training_dataset ReplayedScenes ...

Its samples depend on those before, so a resumed run does not get the same ones as an unbroken run.
"""

from collections import deque
from typing import Any

import torch

import runner
from runner_flow.datasets import SyntheticFlow

_KEPT_SCENES = 1500

# Saturated softmaxes give denormal gradients, which are slow on a CPU.
torch.set_flush_denormal(True)


@runner.register(kind="dataset")
class ReplayedScenes(SyntheticFlow):
    """Generated scenes that are each used several times, mirrored and with their colours swapped.

    Args:
        uses: How often a scene is used, on average.
    """

    def __init__(self, uses: int = 4, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.uses = uses
        self.kept: deque[tuple[torch.Tensor, torch.Tensor]] = deque(maxlen=_KEPT_SCENES)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if len(self.kept) < _KEPT_SCENES / 5 or torch.rand(()) < 1 / self.uses:
            frames, flow = super().__getitem__(index)
            self.kept.append((frames.byte(), flow))
            return frames, flow
        frames, flow = self.kept[int(torch.randint(len(self.kept), ()))]
        for side, signs in ((-1, (-1, 1)), (-2, (1, -1))):
            if torch.rand(()) < 0.5:
                frames, flow = (
                    frames.flip(side),
                    flow.flip(side) * torch.tensor(signs)[:, None, None],
                )
        return frames[torch.randperm(3)].float(), flow
