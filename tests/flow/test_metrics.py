import math

import pytest
import torch

from runner import Batch
from runner_flow.metrics import METRICS


def scores(*pairs):
    """Score pairs separately and merge the results. A pair is a list of (true u, predicted u)."""
    found = {}
    for name, metric in METRICS.items():
        total = metric()
        for pixels, extras in pairs:
            truth, flow = torch.zeros(2, 1, 2, 1, len(pixels))
            truth[0, 0, 0], flow[0, 0, 0] = torch.tensor(pixels).T
            own = metric()
            masks = {key: torch.tensor(mask)[None, ..., None, :] for key, mask in extras.items()}
            own.update(flow, Batch(None, truth, {"valid": truth[:, 0].isfinite(), **masks}, [0]))
            total.merge(own)
        found[name] = total.compute()
    return found


def test_epe_is_averaged_by_pair_and_fl_is_pooled():
    nothing = [(math.nan, 99.0)]
    found = scores(([(0.0, 10.0)] + nothing * 8, {}), ([(0.0, 0.0)] * 9, {}), (nothing, {}))
    assert (found["EPE"], found["Fl"], found["EPE_s0_10"], found["within_1px"]) == (5, 10, 1, 0.9)
    assert found["angular_error"] == pytest.approx(math.degrees(math.atan(10)) / 2)


@pytest.mark.parametrize(
    ("speed", "error", "expected"),
    [
        (100, 4, {"Fl": 0, "within_3px": 0, "within_5px": 1, "EPE_s40": 4, "zero_flow_EPE": 100}),
        (10, 4, {"Fl": 100, "EPE_s10_40": 4, "EPE_s0_10": None}),
        (40, 3, {"Fl": 0, "within_3px": 0, "EPE_s10_40": 3, "EPE_s40": None}),
        (0, 1, {"WAUC": 65.76, "Spring_1px": 0, "within_1px": 0, "angular_error": 45}),
        (0, 0.05, {"WAUC": 100, "EPE_matched": None, "EPE_unmatched": None}),
        (0, 5.01, {"WAUC": 0, "Spring_1px": 100}),
        (0, math.nan, {"WAUC": 0, "Spring_1px": 100, "Fl": 100, "within_5px": 0}),
    ],
)
def test_metrics_match_worked_examples(speed, error, expected):
    found = scores(([(float(speed), float(speed + error))], {}))
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=0.005)


def test_wauc_by_its_definition():
    errors = 6 * torch.rand(500, generator=torch.Generator().manual_seed(0))
    fractions = [(1 - (i - 1) / 100) * (errors <= i / 20).double().mean() for i in range(1, 101)]
    found = scores(([(0.0, error) for error in errors.tolist()], {}))
    assert found["WAUC"] == pytest.approx(100 * sum(fractions) / 50.5)


def test_matched_and_unmatched():
    found = scores(([(0.0, 1.0), (0.0, 3.0), (0.0, 8.0)], {"occluded": [False, False, True]}))
    assert (found["EPE_matched"], found["EPE_unmatched"]) == (2, 8)


def test_spring_takes_the_nearest_of_four_samples():
    fine = [[[u, u], [0.0, v]] for u, v in ((0.0, 0), (10, 0), (50, 0), (100, math.nan))]
    found = scores(([(0.0, 14.0), (0.0, 500.0)], {"fine_flow": fine}))
    # Fl uses the longest of the four, and the speed bands use their mean, which is 40.
    assert (found["EPE"], found["Fl"], found["EPE_s40"]) == (4, 0, 4)
