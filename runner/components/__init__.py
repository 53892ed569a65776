"""From classes to parameters: the registry, signatures, and values as text."""
