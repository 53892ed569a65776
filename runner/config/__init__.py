"""Resolving defaults, checkpoints, config files and flags into one config, and building from it."""
