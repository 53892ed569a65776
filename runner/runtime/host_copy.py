"""Copying tensors from a GPU without waiting for the work that is queued after them."""

from typing import Generic, TypeVar

import torch

from runner.samples import map_tensors, tensors_in

Value = TypeVar("Value")


class HostCopy(Generic[Value]):
    """Starts to copy a value's CUDA tensors into pinned memory. Other tensors stay as they are."""

    def __init__(self, value: Value) -> None:
        devices = {tensor.device for tensor in tensors_in(value) if tensor.is_cuda}
        self._value: Value = map_tensors(_start_copy, value) if devices else value
        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def wait(self) -> Value:
        """Return the value once its tensors have arrived."""
        for event in self._events:
            event.synchronize()
        return self._value


def _start_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor
