# Train on the task's loss, and on the squared distance to the teacher's standardised features.
# Add the student, the data, --teacher_weights and --strategy_pairs.
strategy:
  class: Adversarial
  task_weight: 1
  mimic_weight: 10
  adversarial_weight: 0
  standardise: true
  own_size: true
