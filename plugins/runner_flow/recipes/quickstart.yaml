# TinyFlow on generated scenes: about two minutes on two cores, and no files needed.
model: TinyFlow
training_dataset: SyntheticFlow
validation_dataset: SyntheticFlow
crop_size: [96, 128]
batch_size: 4
loss:
  class: MultiScale
  numScales: 4
optimizer:
  class: Adam
  lr: 3e-3
scheduler: WarmupCosine
gradient_clip: 1
total_epochs: 10
train_n_batches: 100
validation_frequency: 1
log_frequency: 10
