model: {class: TinyFlow, design: full}
training_dataset: &scenes
  class: SyntheticFlow
  scenes: varied
  textures: textures
  max_motion: 192
  layers: 8
  length: 100000
validation_dataset: {<<: *scenes, length: 128, size: [320, 448]}
crop_size: [320, 448]
batch_size: 32
loss: {class: RobustLoss, gamma: 0.85}
optimizer: {class: ConvMuon, lr: 3e-3, weight_decay: 0.1}
no_bias_decay: true
scheduler: {class: WarmupCosine, warmup: 0.02}
gradient_clip: 1
total_steps: 30000
validation_frequency: 1
log_frequency: 100
