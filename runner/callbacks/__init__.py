"""What watches a run: the screen, the records and TensorBoard."""
