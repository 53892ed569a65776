"""From a config to objects, and the loop that runs them. `run.py` is the way in."""
