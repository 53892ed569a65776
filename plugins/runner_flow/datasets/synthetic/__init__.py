"""`SyntheticFlow`: generated scenes with exact flow, which need no files."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner import Sample, UserError, at_least, between
from runner_flow.augmentation import Augmented
from runner_flow.datasets.pairs import TRAINING, Replicates
from runner_flow.datasets.synthetic.footage import render_footage
from runner_flow.datasets.synthetic.materials import Materials, list_photos
from runner_flow.datasets.synthetic.plain import render_scene
from runner_flow.datasets.synthetic.varied import render_scenes

MAX_SIDE = 4096
Side = Annotated[int, between(1, MAX_SIDE)]
_DEFAULT_SIZE = (192, 256)
_DEFAULT_LENGTH = {TRAINING: 1000, "validation_dataset": 64}


class SyntheticFlow(Augmented, Dataset[tuple[Tensor, Tensor]]):
    """Generated scenes of textured layers in random motion, with exact flow. Needs no files.

    Training gets new scenes in every epoch. Validation and inference get a fixed series, which
    training never sees.

    Args:
        length: How many pairs. By default 1000 for training, 64 for validation, 8 for inference.
        size: Height and width. By default --crop_size in training, else 192 256.
        max_motion: The maximum shift of a layer, in pixels. Rotation and zoom add to it.
        layers: The maximum number of objects in front of the background.
        seed: Picks the series of scenes.
        replicates: Multiplies the length of an epoch of training.
        scenes: Plain scenes are fast to render and easy to learn. Varied ones add perspective,
            deformation, thin parts, blur, fog and changing light, and transfer to real images.
            With footage, half of the scenes are varied, and half are like a camera's: mostly still,
            often flat, noisy and compressed.
        textures: A folder of photos from which all but plain scenes take most of their textures.
    """

    def __init__(
        self,
        length: Annotated[int, at_least(1)] | None = None,
        size: tuple[Side, Side] | None = None,
        max_motion: Annotated[float, between(0, MAX_SIDE)] = 24.0,
        layers: Annotated[int, between(0, 100)] = 4,
        seed: Annotated[int, at_least(0)] = 0,
        replicates: Replicates = 1,
        crop_size: tuple[int, int] = _DEFAULT_SIZE,
        slot: str = TRAINING,
        *,
        scenes: Literal["plain", "varied", "footage"] = "plain",
        textures: Path | None = None,
        **augmentation: Any,
    ) -> None:
        super().__init__(slot, crop_size, **augmentation)
        self._is_training = slot == TRAINING
        self._length = length or _DEFAULT_LENGTH.get(slot, 8)
        if self._is_training:
            self._length *= replicates
        height, width = size or (crop_size if self._is_training else _DEFAULT_SIZE)
        if max(height, width) > MAX_SIDE:
            raise UserError(f"SyntheticFlow's limit is {MAX_SIDE} pixels a side", "crop_size")
        self._size = (
            height if height > 0 else _DEFAULT_SIZE[0],
            width if width > 0 else _DEFAULT_SIZE[1],
        )
        self._max_motion, self._layers, self._seed = max_motion, layers, seed
        if textures and scenes == "plain":
            raise UserError("it has no effect unless the scenes are varied", parameter="textures")
        photos = list_photos(Path(textures)) if textures else []
        self._materials = None if scenes == "plain" else Materials.build(photos)
        self._render = render_footage if scenes == "footage" else render_scenes

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator, settings = self._generator(index), (self._size, self._max_motion, self._layers)
        if self._materials is None:
            return self.augment(*render_scene(generator, *settings))
        frames, flow = self._render([generator], self._materials, *settings)
        return self.augment(frames[0], flow[0])

    def batch_maker(self, device: torch.device) -> Callable[[list[int], list[int]], Sample] | None:
        """Return a function that renders batches of scenes on the GPU, or None.

        DataLoader workers are too slow to feed a GPU. Returns None for plain scenes, without CUDA,
        or with augmentation or cropping, which the function would skip.
        """
        is_augmented = any(getattr(self, f.name) != f.default for f in fields(self) if f.kw_only)
        is_cropped = any(c not in (-1, s) for c, s in zip(self.crop_size, self._size, strict=True))
        if self._materials is None or device.type != "cuda" or is_augmented or is_cropped:
            return None
        materials = self._materials.to(device)

        def make(indices: list[int], seeds: list[int]) -> Sample:
            sources = (torch.Generator().manual_seed(seed) for seed in seeds)
            generators = [*map(self._generator, indices, sources)]
            frames, flow = self._render(
                generators, materials, self._size, self._max_motion, self._layers
            )
            return Sample(frames, flow, {"valid": torch.ones_like(flow[:, 0], dtype=torch.bool)})

        return make

    def _generator(self, index: int, source: torch.Generator | None = None) -> np.random.Generator:
        # The engine seeds torch for each sample, from the run's seed and the epoch.
        series = int(torch.randint(1, 2**62, (), generator=source)) if self._is_training else 0
        return np.random.default_rng([self._seed, range(len(self))[index], series])
