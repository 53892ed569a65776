"""Draw flow errors: the error map with its legend, and a page that shows why a pair failed."""

from itertools import product

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from runner import Batch, image_grid
from runner_flow.inference.occlusion import collision_occlusion
from runner_flow.ops import lands_inside, warp
from runner_flow.viz.colours import colour_flow, longest_vector
from runner_flow.viz.drawing import paste_colour_wheel

#: ColorBrewer's RdYlBu from blue to red, on a log scale around 3 px, as in KITTI's own tools.
_RD_YL_BU = "313695 4575b4 74add1 abd9e9 e0f3f8 fee090 fdae61 f46d43 d73027 a50026"
_ERROR_COLOURS = np.frombuffer(bytes.fromhex(_RD_YL_BU), np.uint8).reshape(-1, 3)
_LOG2_ERRORS = np.linspace(np.log2(3 / 16), np.log2(3 * 16), len(_ERROR_COLOURS))
_OCCLUSION_COLOUR = np.array([255, 0, 160])
_PIXELS_PER_DOT = 400


def colour_epe(error: np.ndarray) -> np.ndarray:
    """Colour end-point errors from blue (0.2 px) through pale (3 px) to red (48 px, or NaN)."""
    position = np.log2(np.nan_to_num(error, nan=np.inf, posinf=1e9).clip(1e-3, 1e9))
    channels = [np.interp(position, _LOG2_ERRORS, channel) for channel in _ERROR_COLOURS.T]
    return np.stack(channels, -1).round().astype(np.uint8)


def truth_and_error(
    flow: np.ndarray, truth: np.ndarray, frame: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the true flow, which is NaN where unknown, and the error of `flow`.

    Where nothing is known, the H×W×3 `frame` shows through, dark and grey.
    """
    images = [colour_flow(truth, radius), colour_epe(np.hypot(*(flow - truth)))]
    layers, known = _fill_gaps(np.dstack(images), np.isfinite(truth).all(0))
    layers[~known] = 0.3 * frame[~known].mean(-1, keepdims=True)
    return layers[..., :3].copy(), layers[..., 3:].copy()


def _fill_gaps(values: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Grow the known pixels into the unknown ones around them, so that sparse ones can be seen."""
    values, known = values.copy(), known.copy()
    for _ in range(0 if known.all() else max(known.shape[1] // _PIXELS_PER_DOT, 1)):
        for axis, shift in product((0, 1), (1, -1)):
            fills = np.roll(known, shift, axis) & ~known
            np.moveaxis(fills, axis, 0)[0 if shift == 1 else -1] = False  # It wrapped around.
            values[fills] = np.roll(values, shift, axis)[fills]
            known |= fills
    return values, known


def error_legend(full_colour: str, width: int, height: int) -> np.ndarray:
    """Draw the flow's colour wheel and the error's colour bar, side by side or in a tall cell."""
    page, is_strip = Image.new("RGB", (width, height), "white"), width > 4 * height
    unit = height // 6 if is_strip else min(height // 12, width // 22)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(max(unit, 6))
    paste_colour_wheel(page, (unit, unit // 2), 5 * unit)
    text = f"flow: hue is the direction\nfull colour is {full_colour}"
    draw.text((7 * unit, 3 * unit), text, "black", font, "lm")

    left, top = (width // 2 + unit, 2 * unit) if is_strip else (unit, 8 * unit)
    _draw_error_bar(page, (left, top), unit, "error in px; grey has no truth")
    return np.asarray(page)


def confidence_legend() -> np.ndarray:
    """Draw the colour bar of the expected error."""
    page, unit = Image.new("RGB", (528, 96), "white"), 18
    _draw_error_bar(page, (unit, 2 * unit - unit // 2), unit, "expected error in px")
    return np.asarray(page)


def _draw_error_bar(page: Image.Image, corner: tuple[int, int], unit: int, title: str) -> None:
    """Draw the colours of `colour_epe` from `corner` to the right, with text `unit` pixels high."""
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(max(unit, 6))
    left, top = corner
    length, low, high = page.width - left - 2 * unit, _LOG2_ERRORS[0], _LOG2_ERRORS[-1]
    bar = colour_epe(2 ** np.linspace(low, high, length))
    page.paste(Image.fromarray(np.tile(bar, (round(1.5 * unit), 1, 1))), corner)
    draw.text((left, top - unit // 3), title, "black", font, "ld")
    for error in (0.3, 1, 3, 10, 30):
        x, y = left + length * (np.log2(error) - low) / (high - low), top + 1.5 * unit
        draw.line((x, y, x, y + unit / 4), "black", 2)
        draw.text((x, y + unit / 3), f"{error:g}", "black", font, "ma")


def failure_page(prediction: Tensor, batch: Batch, title: str) -> np.ndarray:
    """Draw a batch of one pair: frames, warped frame, occlusions, truth, prediction and error."""
    first, second = batch.inputs[:, :, -2:].float().clamp(0, 255).unbind(2)
    valid = batch.extras.get("valid", torch.ones_like(batch.target[:, 0], dtype=torch.bool))
    truth = batch.target.where(valid[:, None], torch.nan)[0].numpy()
    radius, frame = longest_vector(truth) or 1, _as_image(first)
    true_image, error_image = truth_and_error(prediction[0].numpy(), truth, frame, radius)

    flow = prediction.nan_to_num(0, 0, 0)
    if "occluded" in batch.extras:
        source = "from the dataset"
        occluded, _ = _fill_gaps((batch.extras["occluded"] & valid)[0].numpy(), valid[0].numpy())
    else:
        basis, name = (batch.target, "truth") if valid.all() else (flow, "prediction")
        mismatch = (warp(second, basis) - first).abs().mean(1, keepdim=True)
        occluded = collision_occlusion(basis, mismatch)[0, 0].numpy()
        source = f"estimated from the {name}"
    grey = frame.mean(-1, keepdims=True).repeat(3, -1)
    tinted = np.where(occluded[..., None], 0.3 * grey + 0.7 * _OCCLUSION_COLOUR, grey)

    aspect = frame.shape[0] / frame.shape[1]
    cells = [
        ("frame 1", frame),
        ("frame 2", _as_image(second)),
        ("frame 2 warped by the prediction", _as_image(warp(second, flow) * lands_inside(flow))),
        (f"occlusions, {source}", tinted.astype(np.uint8)),
        ("truth", true_image),
        ("prediction", colour_flow(prediction[0].numpy(), radius)),
        ("error", error_image),
        ("", error_legend(f"{radius:.3g} px", 1000, round(1000 * min(max(aspect, 0.26), 1.5)))),
    ]
    return image_grid(cells, 2 if aspect < 0.6 else 4, title)


def _as_image(frames: Tensor) -> np.ndarray:
    return frames[0].round().byte().permute(1, 2, 0).numpy()
