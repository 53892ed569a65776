# FlowNet 2.0's schedule for one network (Ilg et al., CVPR 2017): S_long on FlyingChairs, then S_fine
# on FlyingThings3D. Each dataset is read from its default folder. To train a stack of networks, run
# the schedule once for each.
model: FlowNet2C
loss: {class: MultiScale, norm: L2}
optimizer: {class: Adam, lr: 1e-4, weight_decay: 4e-4}
scheduler: {class: MultiStepLR, gamma: 0.5}
schedule_unit: step
checkpoint_frequency: 5000
log_frequency: 100

stages:
  - steps: 1200000
    scheduler_milestones: [400000, 600000, 800000, 1000000]
    batch_size: 8
    crop_size: [320, 448]
    training_dataset:
      class: FlyingChairs
      split: train
      <<: &augmentation
        scale: [-0.29, 0.87]
        stretch: 0.43
        rotation: 23
        shake: 0.03
        colour: 0.4
        hue: 0.1
        noise: 15
    validation_dataset: {class: FlyingChairs, split: validation}

  - steps: 500000
    optimizer_lr: 1e-5
    scheduler_milestones: [200000, 300000, 400000]
    batch_size: 4
    crop_size: [384, 768]
    training_dataset: {class: FlyingThingsClean, directions: forward, <<: *augmentation}
    validation_dataset: MpiSintelClean
