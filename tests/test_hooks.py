"""Optional hooks, and attributes that only share a hook's name."""

from torch import nn

import runner
from support import QUICK


def test_a_hook_with_the_wrong_signature_gets_a_warning(cli, register, towards_3_4):
    class Annealed(nn.L1Loss):
        def training_progressed(self, step, total): ...

    register("loss", Annealed)
    warning = cli(towards_3_4, "--loss Annealed --total_epochs 1").err
    assert (
        "Annealed.training_progressed is never called" in warning and "take 1 argument" in warning
    )


def test_attributes_that_only_share_the_name_of_a_hook_are_ignored(cli, register):
    class Own:
        stage_score, publish = 0.5, True

        def set_up(self): ...

        def take_step(self, step):
            step.update(lambda batch: step.forward(batch)[0] | {"twin_lr": step.number})

    class F1:
        feedback = ()

        def update(self, prediction, target): ...

        def compute(self):
            return 7

    register("strategy", Own)
    runner.register(F1, task="generic")
    output = cli(QUICK, "--strategy Own --metrics F1").out
    assert "twin_lr 2.0000" in output and "F1 7.0000" in output
