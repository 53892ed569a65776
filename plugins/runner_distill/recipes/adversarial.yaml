# The teacher's features alone, and then the task's loss alone, each under a schedule of its own.
# Add the student, the data, --teacher_weights and --strategy_pairs.
strategy: Adversarial
stages:
  - epochs: 20
    strategy_task_weight: 0
  - epochs: 40
    strategy_feature_weight: 0
    strategy_task_weight: 1
    schedule_unit: none   # setting a flag of the schedule starts it anew
