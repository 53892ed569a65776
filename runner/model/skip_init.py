"""Building a model without the random initialisation that a checkpoint is about to overwrite.

The meta device would do this too. But its first use takes two seconds, and a tensor that the
checkpoint does not hold would be left without values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.runtime.devices import Devices
from runner.runtime.seeding import get_rng_state, set_rng_state

_RANDOM_INITS = {
    Tensor.uniform_,
    Tensor.normal_,
    nn.init.uniform_,
    nn.init.normal_,
    nn.init.kaiming_uniform_,
}
#: Drawing fewer numbers takes no time to speak of.
_MIN_SKIPPED_SIZE = 1_000_000


def build_without_init(build: Callable[[], nn.Module]) -> nn.Module:
    """Build a model with its large parameters left at zero, if nothing else depends on them."""
    before = get_rng_state(Devices())
    with _SkipInit() as mode:
        model = build()
    if not mode.skipped:
        return model
    # For example a random projection that no checkpoint holds, which depends on the RNG state.
    drew_more = not torch.equal(mode.generator_state, torch.get_rng_state())
    stored = {*map(id, model.state_dict(keep_vars=True).values())}
    if not drew_more and mode.skipped.keys() <= stored:
        return model
    set_rng_state(before, Devices())
    return build()


class _SkipInit(TorchFunctionMode):
    """Skips random initialisation, from the first large parameter on."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[int, Tensor] = {}
        self.generator_state = torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if func not in _RANDOM_INITS or not isinstance(tensor, nn.Parameter):
            return func(*args, **kwargs)
        if not self.skipped:
            if tensor.numel() < _MIN_SKIPPED_SIZE:
                return func(*args, **kwargs)
            self.generator_state = torch.get_rng_state()
        if id(tensor) not in self.skipped:  # the constructor may go on to compute with it
            self.skipped[id(tensor)] = tensor
            tensor.detach().zero_()
        return tensor
