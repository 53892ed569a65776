# Teach TinyFlow on your own footage, from a larger model. It needs no ground truth:
#   runner --config flow/adapt --training_dataset_root clip.mp4 --teacher SEARAFT --teacher_pretrained
# The validation's distill_EPE is the distance to the teacher on the last fifth of each clip.
model: TinyFlow
pretrained: true
strategy:
  class: Distill
  clean_view: true
  cache: work/teacher_cache
training_dataset:
  class: Footage
  validation_fraction: 0.2
  max_pairs: 500
  shake: 0.02  # Without it, footage from a still camera teaches that backgrounds never move.
crop_size: [256, 320]
batch_size: 4
optimizer: {class: AdamW, lr: 3e-4, weight_decay: 0}
scheduler: {class: WarmupCosine, warmup: 0.05}
gradient_clip: 1
total_steps: 2000
validation_steps: 200
log_frequency: 10
