"""The report of `--evaluate`: a score for each sample, and the worst cases."""
