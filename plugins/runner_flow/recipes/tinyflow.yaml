# The recipe that trained TinyFlow's packaged weights. It is for a GPU, and reads photos in ./textures.
# To train without photos, add `--training_dataset_textures none --validation_dataset_textures none`.
model: {class: TinyFlow, design: full, passes: 3}
training_dataset: &scenes
  class: SyntheticFlow
  scenes: varied
  textures: textures
  max_motion: 192
  layers: 8
  length: 64000
validation_dataset: {<<: *scenes, length: 48, size: [320, 448]}
crop_size: [320, 448]
batch_size: 64
loss: {class: RobustLoss, gamma: 0.85}
optimizer: {class: ConvMuon, lr: 5e-3, weight_decay: 0.05}
no_bias_decay: true
scheduler: {class: WarmupCosine, warmup: 0.02}
gradient_clip: 1
total_steps: 8500
validation_frequency: 1
log_frequency: 100
