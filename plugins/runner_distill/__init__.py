"""Knowledge distillation, adversarial distillation and pruning, for the models of any task."""

import runner
from runner_distill.adversarial import Adversarial
from runner_distill.command import mask
from runner_distill.distill import Distill
from runner_distill.features import PatchDiscriminator
from runner_distill.losses import SoftTargetLoss
from runner_distill.pruning import Prune

runner.register(Distill, kind="strategy")
runner.register(Adversarial, kind="strategy")
runner.register(Prune, kind="strategy")
runner.register(SoftTargetLoss, kind="loss")
runner.register(PatchDiscriminator, kind="helper")
runner.register(mask, kind="command")
