# distill/features with an adversarial term. Its discriminator is narrow and slow, and its weight is
# low, since a discriminator that wins gives gradients that drown those of the task.
extends: distill/features
strategy_adversarial_weight: 0.1
discriminator_width: 32
d_optimizer_lr: 5e-5
