"""Drawing curves.png."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runner.callbacks.plots import plot_run, read_curves
from support import QUICK


@pytest.mark.draws
def test_a_run_plots_training_and_validation_curves(cli):
    cli(QUICK, "--total_epochs 2 --validation_frequency 1")
    curves = read_curves(Path("work/metrics.jsonl"))
    assert list(curves) == ["L1", "EPE", "lr", "grad_norm", "zero_flow_EPE"]
    assert curves["EPE"]["validation"][:, 0].tolist() == [3, 6]
    colours = {
        tuple(pixel) for pixel in np.asarray(Image.open("work/curves.png"))[..., :3].reshape(-1, 3)
    }
    assert {(31, 119, 180), (255, 127, 14)} <= colours


def test_a_long_curve_is_averaged_and_a_broken_line_skipped():
    rows = [
        {"phase": "training", "step": step, "L1": step % 2, "EPE": None} for step in range(1000)
    ]
    Path("metrics.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows) + '{"phase": "tr'
    )
    (curve,) = read_curves(Path("metrics.jsonl")).values()
    assert curve["training"].tolist() == [[2 * n + 0.5, 0.5] for n in range(500)]


def test_constants_get_no_panel_and_nothing_is_cut_off_or_covered():
    steps = np.arange(1, 200)
    curves = {
        "loss": {"training": np.c_[steps, 123456.7 / steps]},
        "lr": {"training": np.c_[steps, np.full(199, 0.1)]},
        "EPE": {"validation": np.array([[199, 2.0]])},
    }
    figure = plot_run(curves, "EPE")
    figure.draw_without_rendering()
    assert [axes.get_title() for axes in figure.axes] == ["EPE", "loss"]
    legend = figure.legends[0].get_window_extent()
    for box in (axes.get_tightbbox() for axes in figure.axes):
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
        assert not box.overlaps(legend)
