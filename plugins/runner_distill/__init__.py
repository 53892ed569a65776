"""Adversarial distillation and pruning, for the models of any task."""

import runner
from runner_distill.adversarial import Adversarial
from runner_distill.command import mask
from runner_distill.features import PatchDiscriminator
from runner_distill.pruning import Prune

# These names are common, so a user's plugin that has the same name wins.
runner.register(Adversarial, kind="strategy", yields=True)
runner.register(Prune, kind="strategy", yields=True)
runner.register(PatchDiscriminator, kind="helper", yields=True)
runner.register(mask, kind="command", yields=True)
