import pytest
import torch

from runner.builtin.bias_warmup import BiasWarmup
from support import LATEST, QUICK


def test_the_biases_rate_falls_while_the_others_and_the_momentum_rise():
    weight, bias = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))
    optimizer = torch.optim.SGD([{"params": [weight]}, {"params": [bias], "biases": True}], 1, 0.9)
    scheduler, rows = BiasWarmup(optimizer, total_steps=4, warmup=2, final_fraction=0), []
    for _ in range(4):
        rows += [*scheduler.get_last_lr(), optimizer.param_groups[0]["momentum"]]
        optimizer.step()
        scheduler.step()
    assert rows == pytest.approx([0.5, 10, 0.8, 1, 5.5, 0.85, 1, 1, 0.9, 0.5, 0.5, 0.9])


@pytest.mark.parametrize(("flag", "decay"), [("", 0.01), ("--no_bias_decay", 0)])
def test_a_run_puts_the_biases_in_their_own_group(cli, flag, decay):
    cli(QUICK, "--optimizer AdamW --scheduler BiasWarmup", flag)
    state = torch.load(f"work/{LATEST}")["training"]["updater"]
    group = state["optimizer"]["param_groups"][-1]
    biases = [number for number, name in enumerate(state["names"]) if name.endswith(".bias")]
    assert (group["params"], group["biases"], group["weight_decay"]) == (biases, True, decay)


def test_the_old_parameter_names_work_and_are_the_stored_keys():
    def build(**settings):
        return BiasWarmup(torch.optim.SGD([torch.zeros(1)], 1, 0.9), total_steps=4, **settings)

    state = build(final_share=0.5, first_momentum=0.25).state_dict()
    assert (state["final_share"], state["first_momentum"]) == (0.5, 0.25)
    loaded = build()
    loaded.load_state_dict(state)
    assert (loaded.final_fraction, loaded.warmup_momentum) == (0.5, 0.25)
