"""Callbacks that send a run to an experiment tracker: MLflow, and Weights & Biases."""
