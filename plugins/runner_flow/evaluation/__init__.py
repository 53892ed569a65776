"""What `--evaluate` and `--inference` read and write for flow."""
