"""Checkpoint files, pretrained weights, the run folder, and its upload."""
