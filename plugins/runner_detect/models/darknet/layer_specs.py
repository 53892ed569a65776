"""Turns .cfg sections into layer specs, and checks their shapes before any layer is built."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

from torch import nn

from runner import UserError
from runner_detect.models.darknet import layers
from runner_detect.models.darknet.cfg import Section

_MAX_LAYERS, _MAX_CHANNELS, _MAX_WEIGHTS = 2000, 2**20, 10**9
_MAX_KERNEL = 255
#: Shapes are traced for an image of this size, to find layers that do not fit together.
_TRIAL_SIZE = 1024
#: Unsupported .cfg keys from Darknet forks. Each maps to the only value that has no effect.
_UNSUPPORTED_KEYS = {
    **dict.fromkeys(("binary", "xnor", "flipped", "antialiasing", "new_coords"), "0"),
    **dict.fromkeys(("maxpool_depth", "coordconv", "assisted_excitation", "sway"), "0"),
    **dict.fromkeys(("stride_x", "stride_y", "share_index"), ""),
    **dict.fromkeys(("dilation", "scale", "alpha", "beta"), "1"),
    "weights_type": "none",
}


@dataclass(frozen=True)
class LayerSpec:
    """How to build one layer, with its inputs and its output shape.

    Args:
        sources: The indices of the layers that it reads; −1 is the input image.
        shapes: The shapes of its tensors by name, in the order of a .weights file.
        anchors: The anchors of a [yolo] layer. Empty for other layers.
    """

    build: Callable[[], nn.Module]
    sources: list[int]
    channels: int
    side: int
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    anchors: list[tuple[float, float]] = field(default_factory=list)
    scale_xy: float = 1.0


def build_specs(sections: list[Section]) -> list[LayerSpec]:
    """Check a .cfg's sections, and return a `LayerSpec` for each section after [net]."""
    net, *others = sections
    if net.number("channels", 3, 1, _MAX_CHANNELS) != 3:
        raise net.error_at("only 3 input channels are supported", "channels")
    if len(others) > _MAX_LAYERS:
        raise UserError(f"it is over the limit of {_MAX_LAYERS:,} layers")
    specs: list[LayerSpec] = []
    for section in others:
        if section.kind not in _SECTION_READERS:
            known = ", ".join(_SECTION_READERS)
            raise section.error_at(f"the section [{section.kind[:40]}] is unknown; use {known}")
        for key, harmless in _UNSUPPORTED_KEYS.items():
            if section.text(key, harmless) not in (harmless, f"{harmless}.0"):
                raise section.error_at(f"{key}={section.text(key)[:40]} is not supported", key)
        channels, side = (specs[-1].channels, specs[-1].side) if specs else (3, _TRIAL_SIZE)
        identity = LayerSpec(nn.Identity, [len(specs) - 1], channels, side)
        layer = _SECTION_READERS[section.kind](section, identity, specs)
        if not (0 < layer.side <= 16 * _TRIAL_SIZE and layer.channels <= _MAX_CHANNELS):
            raise section.error_at("this layer's output is empty, or far larger than the image")
        specs.append(layer)
    if sum(math.prod(shape) for layer in specs for shape in layer.shapes.values()) > _MAX_WEIGHTS:
        raise UserError(f"it is over the limit of {_MAX_WEIGHTS:,} weights")
    if len({num_classes_of(s) for s in others if s.kind == "yolo"}) != 1:
        raise UserError("a detector needs [yolo] sections, all with the same number of classes")
    return specs


def num_classes_of(yolo: Section) -> int:
    return yolo.number("classes", 20, 1, 100_000)


def resize_heads(sections: list[Section], count: int) -> list[Section]:
    """Return a copy of a checked .cfg's sections, with each YOLO head sized for `count` classes."""
    changed = [replace(section, options=dict(section.options)) for section in sections]
    for before, section in pairwise(changed):
        if section.kind == "yolo" and num_classes_of(section) != count:
            if before.kind != "convolutional":
                raise section.error_at(
                    "its classes cannot be changed, since no convolution is before it"
                )
            before.options["filters"] = (str(len(_anchors(section)) * (5 + count)), before.line)
            section.options["classes"] = (str(count), section.line)
    return changed


def _convolutional(section: Section, identity: LayerSpec, earlier: list[LayerSpec]) -> LayerSpec:
    filters, groups = (section.number(key, 1, 1, _MAX_CHANNELS) for key in ("filters", "groups"))
    size, stride = (section.number(key, 1, 1, _MAX_KERNEL) for key in ("size", "stride"))
    padding = section.number("padding", 0, 0, _MAX_KERNEL)
    if section.number("pad", 0, 0, _MAX_KERNEL):
        padding = size // 2
    if identity.channels % groups or filters % groups:
        raise section.error_at(
            f"{groups} groups do not divide {identity.channels} inputs and {filters} filters",
            "groups",
        )
    has_bias = not section.number("batch_normalize", 0, 0, 1)
    activation = _activation(section, "logistic")
    norm = [f"norm.{name}" for name in ("bias", "weight", "running_mean", "running_var")]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        ["conv.bias"] if has_bias else norm, (filters,)
    )
    shapes["conv.weight"] = (filters, identity.channels // groups, size, size)

    def build() -> nn.Module:
        conv = nn.Conv2d(identity.channels, filters, size, stride, padding, 1, groups, has_bias)
        return layers.Convolution(conv, activation)

    side = (identity.side + 2 * padding - size) // stride + 1
    return LayerSpec(build, identity.sources, filters, side, shapes)


def _maxpool(section: Section, identity: LayerSpec, earlier: list[LayerSpec]) -> LayerSpec:
    stride = section.number("stride", 1, 1, _MAX_KERNEL)
    size = section.number("size", stride, 1, _MAX_KERNEL)
    if section.number("padding", size - 1, 0, _MAX_KERNEL) != size - 1:
        raise section.error_at("a padding other than size − 1 is not supported", "padding")
    return replace(
        identity,
        build=partial(layers.MaxPool, size, stride),
        side=math.ceil(identity.side / stride),
    )


def _upsample(section: Section, identity: LayerSpec, earlier: list[LayerSpec]) -> LayerSpec:
    stride = section.number("stride", 2, 1, _MAX_KERNEL)
    return replace(
        identity, build=partial(nn.Upsample, scale_factor=stride), side=identity.side * stride
    )


def _route(section: Section, identity: LayerSpec, earlier: list[LayerSpec]) -> LayerSpec:
    sources = _sources(section, "layers", earlier)
    groups = section.number("groups", 1, 1, _MAX_CHANNELS)
    if len({earlier[source].side for source in sources}) > 1:
        raise section.error_at("these layers differ in size", "layers")
    if any(earlier[source].channels % groups for source in sources):
        raise section.error_at(f"{groups} groups do not divide these layers' channels", "groups")
    build = partial(layers.Route, groups, section.number("group_id", 0, 0, groups - 1))
    channels = sum(earlier[source].channels for source in sources) // groups
    return LayerSpec(build, sources, channels, earlier[sources[0]].side)


def _shortcut(section: Section, identity: LayerSpec, earlier: list[LayerSpec]) -> LayerSpec:
    sources = _sources(section, "from", earlier)
    if any(
        (earlier[n].channels, earlier[n].side) != (identity.channels, identity.side)
        for n in sources
    ):
        raise section.error_at(
            "that layer differs from the previous one in size or channels", "from"
        )
    build = partial(layers.Shortcut, _activation(section, "linear"))
    return replace(identity, build=build, sources=[*identity.sources, *sources])


def _dropout(section: Section, identity: LayerSpec, earlier: list[LayerSpec]) -> LayerSpec:
    return replace(identity, build=partial(nn.Dropout, section.number("probability", 0.5, 0, 1)))


def _yolo(section: Section, identity: LayerSpec, earlier: list[LayerSpec]) -> LayerSpec:
    anchors, classes = _anchors(section), num_classes_of(section)
    if identity.channels != (needed := len(anchors) * (5 + classes)):
        raise section.error_at(
            f"{len(anchors)} anchors and {classes} classes need filters={needed} in the layer "
            f"before, which has {identity.channels}. Edit neither: the heads adapt to the data"
        )
    return replace(identity, anchors=anchors, scale_xy=section.number("scale_x_y", 1.0, 0.01, 100))


def _anchors(yolo: Section) -> list[tuple[float, float]]:
    sides = yolo.numbers("anchors", float, 0, 100_000)
    if len(sides) % 2:
        raise yolo.error_at("anchors are pairs of a width and a height", "anchors")
    pairs = list(zip(sides[::2], sides[1::2], strict=True))
    if "mask" not in yolo.options:
        return pairs
    return [pairs[index] for index in yolo.numbers("mask", int, 0, len(pairs) - 1)]


def _sources(section: Section, key: str, earlier: list[LayerSpec]) -> list[int]:
    if not earlier:
        raise section.error_at(f"[{section.kind}] cannot be the first layer")
    return [n % len(earlier) for n in section.numbers(key, int, -len(earlier), len(earlier) - 1)]


def _activation(section: Section, default: str) -> str:
    name = section.text("activation", default)
    if name not in layers.ACTIVATIONS:
        known = ", ".join(layers.ACTIVATIONS)
        raise section.error_at(
            f"the activation {name[:40]!r} is unknown; use {known}", "activation"
        )
    return name


#: Each function makes a `LayerSpec` from a section, an identity layer's spec and the earlier specs.
_SECTION_READERS = {
    "convolutional": _convolutional,
    "maxpool": _maxpool,
    "upsample": _upsample,
    "route": _route,
    "shortcut": _shortcut,
    "dropout": _dropout,
    "yolo": _yolo,
}
