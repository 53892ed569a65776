"""The checks of `runner check`. They use components as the engine does, on the CPU."""
