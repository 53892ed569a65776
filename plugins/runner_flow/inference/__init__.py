"""Running a trained flow model on frames of any size, within a memory budget."""
