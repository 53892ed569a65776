"""The callbacks that every run has: the screen, the text logs, TensorBoard and curves.png."""
