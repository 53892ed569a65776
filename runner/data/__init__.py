"""From datasets to batches: building datasets, sampling, and loading."""
