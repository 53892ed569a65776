"""Compare `runner track` with plain chaining and OpenCV's Lucas-Kanade, on generated clips.

python benchmarks/tracking.py --textures FOLDER [--seeds 100 101 ...]

A clip shows a photo that pans, turns, zooms and ripples, with sensor noise and JPEG compression.
A disc with another photo crosses it twice.
"""

import argparse
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, ImageOps

import runner
from runner_flow import FlowEstimator
from runner_flow.tracking.chains import PointTracker
from runner_flow.tracking.links import DEFAULT_GAPS, linked_frames, sample


@dataclass
class Clip:
    """A generated clip with known motion. Positions are complex numbers, x + iy."""

    background: np.ndarray
    occluder: np.ndarray
    seed: int
    length: int = 100
    size: tuple[int, int] = (192, 256)

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.seed)
        self.phases, self.periods = rng.uniform(0, 2 * math.pi, 6), rng.uniform(70, 160, 6)
        self.centre = complex(self.size[1], self.size[0]) / 2
        self.radius = min(self.size) / 6

    def to_scene(self, positions: np.ndarray, time: int) -> np.ndarray:
        """Return where positions in a frame are in the background, from its centre."""
        x, y, turn, zoom, ripple, _ = np.sin(self.phases + 2 * math.pi * time / self.periods)
        offsets = positions - self.centre
        bend = 3 * ripple * (np.sin(offsets.imag / 40) + 1j * np.sin(offsets.real / 40))
        return (offsets + bend) * np.exp(0.1 * zoom + 0.12j * turn) + 25 * complex(x, y)

    def track(self, points: np.ndarray, time: int) -> tuple[np.ndarray, np.ndarray]:
        """Return where points of frame 0 are in a frame, and whether they are visible."""
        wanted, found = self.to_scene(points, 0), points
        for _ in range(40):  # The map is near the identity, so this converges.
            found = found + wanted - self.to_scene(found, time)
        offsets = found - self.centre
        half_width, half_height = self.centre.real - 1, self.centre.imag - 1
        is_inside = (abs(offsets.real) < half_width) & (abs(offsets.imag) < half_height)
        return found, is_inside & (abs(found - self.disc(time)) > self.radius)

    def disc(self, time: int) -> complex:
        """Return the occluder's centre. It is outside the frame at the start and at the end."""
        reach = self.centre.real + self.radius
        across = -reach * math.cos(2 * math.pi * time / (self.length - 1))
        down = 0.5 * self.centre.imag * math.sin(self.phases[5] + time / 25)
        return self.centre + complex(across, down)

    def frames(self) -> Iterator[runner.Frame]:
        rng = np.random.default_rng(self.seed)
        rows, columns = np.indices(self.size)
        pixels = columns + 1j * rows
        for time in range(self.length):
            from_disc = pixels - self.disc(time)
            alpha = (self.radius + 0.5 - abs(from_disc)).clip(0, 1)[..., None]
            image = (1 - alpha) * look_up(self.background, self.to_scene(pixels, time))
            image += alpha * look_up(self.occluder, from_disc) + rng.normal(0, 2, image.shape)
            file = io.BytesIO()
            Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=85)
            yield runner.Frame(time, None, None, np.array(Image.open(file)).transpose(2, 0, 1))


def look_up(photo: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Interpolate an H×W×3 photo at offsets from its centre."""
    positions = as_tensor(offsets.ravel() + complex(photo.shape[1], photo.shape[0]) / 2)
    values = sample(torch.tensor(photo).permute(2, 0, 1).float(), positions)
    return values.numpy().reshape(*offsets.shape, 3)


def as_tensor(positions: np.ndarray) -> torch.Tensor:
    return torch.view_as_real(torch.from_numpy(positions)).float()


def errors(clip: Clip, estimator: FlowEstimator) -> dict[str, np.ndarray]:
    """Track a grid with each method, and return its T×N errors, with NaN where a point is hidden.

    The entry "visible" tells whether runner's flag is right.
    """
    rows, columns = np.mgrid[8 : clip.size[0] : 16, 8 : clip.size[1] : 16]
    points = (columns + 1j * rows).ravel()
    ours, plain = (
        PointTracker(as_tensor(points), max(DEFAULT_GAPS)),
        PointTracker(as_tensor(points), 1),
    )
    lucas_kanade, previous = as_tensor(points).numpy(), None
    found: dict[str, list[np.ndarray]] = {}
    for frame, links in linked_frames(clip.frames(), estimator, DEFAULT_GAPS):
        grey = cv2.cvtColor(frame.pixels.transpose(1, 2, 0), cv2.COLOR_RGB2GRAY)
        if previous is not None:
            lucas_kanade = cv2.calcOpticalFlowPyrLK(previous, grey, lucas_kanade, None)[0]
        previous, tracks = grey, ours.step(links)
        chained = plain.step({n: link for n, link in links.items() if n == frame.number - 1})
        truth, visible = clip.track(points, frame.number)
        methods = {
            "runner track": tracks.positions.numpy(),
            "plain chaining": chained.positions.numpy(),
            "Lucas-Kanade": lucas_kanade,
        }
        for name, positions in methods.items():
            found.setdefault(name, []).append(
                np.where(visible, abs(positions @ [1, 1j] - truth), np.nan)
            )
        found.setdefault("visible", []).append(tracks.visible.numpy() == visible)
    return {name: np.stack(values[1:]) for name, values in found.items()}


def photo_clip(textures: Path, seed: int) -> Clip:
    names = np.random.default_rng(seed).choice(runner.list_images(textures), 2, replace=False)
    photos = (ImageOps.fit(runner.read_image(textures / name), (448, 448)) for name in names)
    background, occluder = map(np.asarray, photos)
    return Clip(background, occluder, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--textures", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 108))
    options, estimator = parser.parse_args(), FlowEstimator()
    clips = [errors(photo_clip(options.textures, seed), estimator) for seed in options.seeds]
    pooled = {name: np.concatenate([clip[name] for clip in clips], 1) for name in clips[0]}
    print(f"The visible flag is right for {pooled.pop('visible').mean():.1%}")
    for name, values in pooled.items():
        never_hidden = values[:, np.isfinite(values).all(0)]
        print(
            f"{name:<15} mean {np.nanmean(values):.2f} px, median {np.nanmedian(values):.2f} px; "
            f"in the last frame, of the points that were never hidden: mean "
            f"{never_hidden[-1].mean():.2f} px, median {np.median(never_hidden[-1]):.2f} px"
        )


if __name__ == "__main__":
    main()
