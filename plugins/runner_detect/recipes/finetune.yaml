# Fine-tune on classes that the weights were trained on, with a low learning rate to keep their mAP.
# New classes get new heads, which learn far faster without this recipe.
# Name the weights with --weights, and the images with --training_dataset_root.
task: detect
optimizer_lr: 1e-4
scheduler:
  class: WarmupCosine       # The default, BiasWarmup, starts biases at 10× the learning rate.
  warmup: 0.2
freeze_batch_norm: true     # A few augmented batches would overwrite the trained statistics.
no_bias_decay: true
mosaic: 0
scale: 0.2
total_epochs: 30
log_frequency: 10
