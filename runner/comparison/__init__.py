"""Comparing two evaluations sample by sample, for `runner compare`."""
