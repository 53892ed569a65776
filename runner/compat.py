"""The `args` that a class written for flownet2-pytorch takes first."""

from argparse import Namespace

from runner.components.signature import REQUIRED
from runner.components.text import to_plain
from runner.config.config import Config
from runner.runtime.devices import Devices


def old_args(config: Config, devices: Devices) -> Namespace:
    """A new one at each call, with lists for tuples: datasets write into `inference_size`."""
    options, copies = config.options, devices.count
    flags = {f: to_plain(s.value) for f, s in config.settings.items() if s.value is not REQUIRED}
    derived = {
        # Models cast to half themselves when it is set. On a CPU, and under --amp, they must not.
        "fp16": options.fp16 and devices.main.type != "cpu",
        "cuda": bool(devices.gpus),
        "number_gpus": len(devices.gpus),
        "effective_batch_size": options.batch_size * copies,
        "effective_inference_batch_size": options.inference_batch_size * copies,
        "effective_number_workers": options.number_workers,
        "grads": {},
    }
    return Namespace(**flags | derived)
