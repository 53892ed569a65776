# Train a small ResNet from scratch. It reads ./cifar-10-batches-bin.
# For folders of images, add --training_dataset ImageFolder and its root.
task: classify
model: CifarResNet
training_dataset: CIFAR10
batch_size: 64
loss_label_smoothing: 0.1
optimizer:
  class: SGD
  lr: 0.2
  momentum: 0.9
  nesterov: true
  weight_decay: 5e-4
no_bias_decay: true
scheduler: Cyclical
total_epochs: 50
validation_frequency: 5
log_frequency: 10
