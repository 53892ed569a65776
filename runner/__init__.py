"""A plugin-based PyTorch experiment runner: a constructor's signature is its interface.

`__init__.pyi` lists the public names, which are all that a plugin may import. Each loads on first
use, so that importing `runner` does not import torch.
"""

from typing import Any

import lazy_loader

from runner.compat import OLD_NAMES

_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [*_names, *OLD_NAMES]


def __getattr__(name: str) -> Any:
    return _load(OLD_NAMES.get(name, name))
