"""The engine: it builds a run's objects from the config, and trains, validates and infers.

Start at `run.py`. The training loop is in `trainer.py`, and one update in `step.py`.
"""
