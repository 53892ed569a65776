# Trains TinyFlow's packaged weights further, on 25 million generated pairs. It is for a GPU, and reads
# photos in ./textures. To run it in pieces of nine minutes, repeat:
#   timeout 540 runner --config flow/tinyflow-video --resume
model: {class: TinyFlow, design: video}
pretrained_name: video
training_dataset: &scenes
  class: SyntheticFlow
  scenes: footage
  textures: textures
  max_motion: 224
  layers: 8
  length: 256000
validation_dataset: {<<: *scenes, length: 512, size: [384, 640]}
crop_size: [384, 512]
batch_size: 64
loss: {class: RobustLoss, gamma: 0.85}
optimizer: {class: ConvMuon, lr: 2e-3, weight_decay: 0.02}
no_bias_decay: true
scheduler: {class: WarmupCosine, warmup: 0.002}
callback: {class: EMA, decay: 0.999}
gradient_clip: 1
total_steps: 400000
validation_frequency: 1
checkpoint_frequency: 1000
log_frequency: 100
