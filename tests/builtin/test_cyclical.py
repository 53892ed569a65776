import pytest
import torch

from runner.builtin.cyclical import Cyclical


def run_schedule(optimizer_class, steps, **settings):
    optimizer = optimizer_class([torch.zeros(1, requires_grad=True)], lr=1.0)
    schedule, (group,), seen = Cyclical(optimizer, steps, 4, **settings), optimizer.param_groups, []
    for _ in range(steps + 1):
        seen.append((group["lr"], group.get("betas", [group.get("momentum")])[0]))
        optimizer.step()
        schedule.step()
    return seen


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_one_cycle(optimizer):
    rates, momenta = zip(*run_schedule(optimizer, 6, divisor=5, final_fraction=1 / 3), strict=True)
    assert rates == pytest.approx([0.2, 0.6, 1, 0.6, 0.2, 0.12, 0.04])
    assert momenta == pytest.approx([0.95, 0.9, 0.85, 0.9, 0.95, 0.95, 0.95])


def test_cycles_of_a_fraction_of_an_epoch():
    rates = [
        rate
        for rate, _ in run_schedule(torch.optim.Adagrad, 60, final_fraction=0, cycle_epochs=1.5)
    ]
    assert rates == pytest.approx([0.1, 0.4, 0.7, 1, 0.7, 0.4] * 10 + [0.1])
