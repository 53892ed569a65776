# Train on the teacher's features alone, then on the task's loss alone, each with its own schedule.
# Add the student, the data, --teacher_weights and --strategy_pairs.
strategy: Adversarial
stages:
  - epochs: 20
    strategy_task_weight: 0
  - epochs: 40
    strategy_feature_weight: 0
    strategy_task_weight: 1
    schedule_unit: none   # setting any flag of the schedule restarts it
