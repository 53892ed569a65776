"""The trials of `runner check`. They use components as the engine does, on the CPU."""
