"""A plugin for training on a CPU, where rendering a scene costs as much as learning from it.

runner --plugin benchmarks/replayed_scenes.py --training_dataset ReplayedScenes ...

Its samples depend on those before, so a resumed run does not get the same ones as an unbroken run.
"""

from collections import deque
from typing import Any

import torch
import torch.nn.functional as F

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
        enlarged: The fraction of repeated scenes of which a part is enlarged. Much video is softer
            than its size suggests, and has larger flat areas than a training crop.
    """

    def __init__(self, uses: int = 4, enlarged: float = 0.0, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.uses, self.enlarged = uses, enlarged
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
        frames = frames[torch.randperm(3)].float()
        if self.enlarged and torch.rand(()) < self.enlarged:
            return enlarge(frames, flow, 1.3 + 1.2 * float(torch.rand(())))
        return frames, flow


def enlarge(
    frames: torch.Tensor, flow: torch.Tensor, factor: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Enlarge a random part of 3×2×H×W frames and their 2×H×W flow to the whole size."""
    size = flow.shape[1:]
    height, width = (round(side / factor) for side in size)
    top, left = int(torch.randint(size[0] - height, ())), int(torch.randint(size[1] - width, ()))
    window = (..., slice(top, top + height), slice(left, left + width))
    frames = F.interpolate(frames[window], size, mode="bicubic").round().clamp(0, 255)
    scale = torch.tensor([size[1] / width, size[0] / height])[:, None, None]
    return frames, scale * F.interpolate(flow[window][None], size, mode="bilinear")[0]
