"""Building a model, loading its weights, and running it on devices and in fp16."""
