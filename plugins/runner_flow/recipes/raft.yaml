# RAFT's four stages (Teed and Deng, ECCV 2020), with the batch sizes that the authors used on two
# GPUs. Each dataset is read from its default folder: see `runner --training_dataset NAME --help`.
model: RAFT
loss: SequenceLoss
optimizer: {class: AdamW, weight_decay: 1e-4}
scheduler:
  class: OneCycleLR
  max_lr: 4e-4
  pct_start: 0.05
  anneal_strategy: linear
  cycle_momentum: false
gradient_clip: 1
metrics: [EPE, Fl]
validation_frequency: 1
checkpoint_frequency: 5000
log_frequency: 100

stages:
  - steps: 100000
    batch_size: 10
    crop_size: [368, 496]
    training_dataset:
      class: FlyingChairs
      split: train
      scale: [-0.1, 1.0]
      stretch: 0.2
      flips: [0.5, 0.1]
      colour: 0.4
      hue: 0.159
      asymmetric_colour: 0.2
      eraser: 0.5
    validation_dataset: {class: FlyingChairs, split: validation}

  - steps: 100000
    batch_size: 6
    crop_size: [400, 720]
    freeze_batch_norm: true
    optimizer_weight_decay: 1e-4
    scheduler_max_lr: 1.25e-4
    training_dataset: &things
      class: FlyingThingsClean
      scale: [-0.4, 0.8]
      stretch: 0.2
      flips: [0.5, 0.1]
      colour: 0.4
      hue: 0.159
      asymmetric_colour: 0.2
      eraser: 0.5
    training_dataset2: {<<: *things, class: FlyingThingsFinal}
    validation_dataset: MpiSintelClean
    validation_dataset2: MpiSintelFinal

  # From this stage on, the validation sets are also in the training data.
  - steps: 100000
    crop_size: [368, 768]
    loss_gamma: 0.85
    optimizer_weight_decay: 1e-5
    training_dataset: {<<: *things, scale: [-0.2, 0.6]}
    training_dataset2: {<<: *things, class: MpiSintel, dstype: both, replicates: 100, scale: [-0.2, 0.6]}
    training_dataset3: &sparse
      class: Kitti2015
      replicates: 200
      scale: [-0.3, 0.5]
      flips: [0.5, 0]
      crop_overshoot: [20, 50]
      colour: 0.3
      hue: 0.096
      eraser: 0.5
    training_dataset4: {<<: *sparse, class: HD1K, replicates: 5, scale: [-0.5, 0.2]}

  - steps: 50000
    crop_size: [288, 960]
    optimizer_weight_decay: 1e-5
    scheduler_max_lr: 1e-4
    # The replicates only make an epoch longer, so that validation is less frequent.
    training_dataset: {<<: *sparse, replicates: 100, scale: [-0.2, 0.4], flips: [0, 0]}
    training_dataset2: none
    training_dataset3: none
    training_dataset4: none
    validation_dataset: Kitti2015
    validation_dataset2: none
