# Fine-tune pretrained weights on your own classes: first the new head, then the whole model.
# Name the images with --training_dataset_root.
task: classify
model: resnet18
pretrained: true
image_size: 128
min_area: 0.5
batch_size: 32
loss_label_smoothing: 0.1
optimizer:
  class: AdamW
  weight_decay: 0.01
no_bias_decay: true
scheduler: Cyclical
log_frequency: 10
stages:
  - epochs: 1
    freeze: [conv1, bn1, "layer*"]
    optimizer_lr: 1e-2
  - epochs: 4
    freeze: none
    freeze_batch_norm: true   # New BatchNorm statistics would undo what the head has learnt.
    optimizer_lr: 3e-4
