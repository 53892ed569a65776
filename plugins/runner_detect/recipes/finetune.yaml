# Fine-tune on classes that the weights know, at a learning rate that keeps most of their mAP.
# New classes get new heads, which learn far faster without this recipe.
# Name the weights with --weights, and the images with --training_dataset_root.
task: detect
optimizer_lr: 1e-4
scheduler:
  class: WarmupCosine       # the default, BiasWarmup, starts the biases at ten times the rate
  warmup: 0.2
freeze_batch_norm: true     # statistics of a few augmented batches would replace the trained ones
no_bias_decay: true
mosaic: 0
scale: 0.2
total_epochs: 30
log_frequency: 10
