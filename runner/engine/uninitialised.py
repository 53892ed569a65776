"""Building a model without drawing the first weights that a checkpoint is about to replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.engine.devices import Devices
from runner.engine.randomness import random_state, restore_random_state

_DRAWS = {
    Tensor.uniform_,
    Tensor.normal_,
    nn.init.uniform_,
    nn.init.normal_,
    nn.init.kaiming_uniform_,
}
#: Drawing fewer numbers takes no time to speak of.
_WORTH_SKIPPING = 1_000_000


def uninitialised(build: Callable[[], nn.Module]) -> nn.Module:
    """Its parameters may be zero. If anything else could come out differently, it is built anew."""
    before = random_state(Devices())
    with _NoDraws() as mode:
        model = build()
    if not mode.skipped:
        return model
    # Such as a random projection that no checkpoint holds, and only --seed brings back.
    drew_more = not torch.equal(mode.generator_state, torch.get_rng_state())
    stored = {*map(id, model.state_dict(keep_vars=True).values())}
    if not drew_more and mode.skipped.keys() <= stored:
        return model
    restore_random_state(before, Devices())
    return build()


class _NoDraws(TorchFunctionMode):
    """From the first large parameter on."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[int, Tensor] = {}
        self.generator_state = torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if func not in _DRAWS or not isinstance(tensor, nn.Parameter):
            return func(*args, **kwargs)
        if not self.skipped:
            if tensor.numel() < _WORTH_SKIPPING:
                return func(*args, **kwargs)
            self.generator_state = torch.get_rng_state()
        if id(tensor) not in self.skipped:  # the constructor may go on to compute with it
            self.skipped[id(tensor)] = tensor
            tensor.detach().zero_()
        return tensor
