"""Hyperparameter sweeps (`runner sweep`, see sweep.py) and run comparisons (`runner compare`)."""
