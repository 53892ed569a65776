# ResNet-50 with progressive resizing, under a one-cycle learning rate schedule.
# It reads ./imagenet/train and ./imagenet/val, each with a folder for each class.
task: classify
model: resnet50
training_dataset: ImageFolder
training_dataset_root: imagenet
lighting: 0.1
loss_label_smoothing: 0.1
optimizer:
  class: SGD
  lr: 0.4
  momentum: 0.9
  weight_decay: 1e-4
no_bias_decay: true
scheduler: Cyclical
log_frequency: 50
stages:
  - epochs: 30
    image_size: 128
    batch_size: 512
  - epochs: 25
    image_size: 224
    batch_size: 256
  - epochs: 5
    image_size: 288
    batch_size: 128
    min_area: 0.5
