# Train a small detector from scratch on synthetic shapes, in minutes on a CPU.
task: detect
model: YoloNano
model_width: 0.5
training_dataset: ScatteredShapes
total_epochs: 12
validation_frequency: 3
log_frequency: 10
