"""What watches a run: the screen, the records, TensorBoard and the curves."""
