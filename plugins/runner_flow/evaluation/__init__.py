"""Flow reports and saved predictions for `--evaluate`, and the output files of `--inference`."""
