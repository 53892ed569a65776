"""The process and its hardware: devices, distributed training, seeds and signals."""
