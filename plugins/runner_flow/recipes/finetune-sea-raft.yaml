# Fine-tune SEA-RAFT's published weights on your own pairs:
#   runner --config flow/finetune-sea-raft --training_dataset_root pairs.csv
# The optimizer and its schedule are those of the authors' KITTI stage. They trained on 8 GPUs; one
# GPU's batch is too small for BatchNorm, so its statistics stay as they are.
model: SEARAFT
pretrained: true
freeze_batch_norm: true
optimizer: {class: AdamW, weight_decay: 1e-5}
scheduler:
  class: OneCycleLR
  max_lr: 1e-4
  pct_start: 0.05
  anneal_strategy: linear
  cycle_momentum: false
gradient_clip: 1
total_steps: 10000
batch_size: 4
crop_size: [368, 768]
metrics: [EPE, Fl, AUSE]
log_frequency: 20
checkpoint_frequency: 1000
training_dataset:
  class: FlowPairs
  validation_fraction: 0.1
  scale: [-0.2, 0.4]
  stretch: 0.2
  flips: [0.5, 0.1]
  colour: 0.4
  hue: 0.159
  asymmetric_colour: 0.2
  eraser: 0.5
