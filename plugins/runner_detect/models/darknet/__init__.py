"""Darknet: a model that is built from a .cfg file, and the built-in YOLOv3 models."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from runner import UserError, list_folder, warn
from runner_detect import coco_classes
from runner_detect.heads import init_head_biases
from runner_detect.models.darknet.cfg import Section, read_cfg
from runner_detect.models.darknet.layer_specs import (
    LayerSpec,
    build_specs,
    num_classes_of,
    resize_heads,
)
from runner_detect.models.darknet.layers import Convolution
from runner_detect.text_files import read_names

#: The state-dict key for all of a .weights file's floats. Splitting them up needs the .cfg.
FLAT_WEIGHTS = "darknet floats"


class Darknet(nn.Module):
    """A YOLO model built from a Darknet .cfg file. Layer N is its submodule `layers.N`.

    Args:
        cfg: The .cfg file. Its heads are resized to the data's classes.
    """

    defining_files: ClassVar[tuple[str, ...]] = ("cfg",)
    _builtin_cfg: ClassVar[Path | None] = None

    def __init__(self, cfg: Path, num_classes: int | None = None) -> None:
        super().__init__()
        with _errors_name_cfg(Path(cfg)):
            self.sections = read_cfg(Path(cfg))
            self._original_specs = self._specs = build_specs(self.sections)
            if num_classes:
                self.sections = resize_heads(self.sections, num_classes)
                self._specs = build_specs(self.sections)
        self.layers = nn.ModuleList(layer.build() for layer in self._specs)
        self._heads = [index for index, layer in enumerate(self._specs) if layer.anchors]
        self.anchors = [self._specs[index].anchors for index in self._heads]
        self.scale_xy = [self._specs[index].scale_xy for index in self._heads]
        self._last_use = {s: n for n, layer in enumerate(self._specs) for s in layer.sources}
        for index, anchors in zip(self._heads, self.anchors, strict=True):
            last = self.layers[index - 1]
            if isinstance(last, Convolution) and last.conv.bias is not None:
                init_head_biases(last.conv, len(anchors))

    def forward(self, images: Tensor) -> list[Tensor]:
        # A training step on a CPU is faster with channels last.
        outputs = {-1: images.contiguous(memory_format=torch.channels_last)}
        for index, (module, layer) in enumerate(zip(self.layers, self._specs, strict=True)):
            outputs[index] = module(*(outputs[source] for source in layer.sources))
            for source in set(layer.sources).difference(self._heads):
                if self._last_use[source] == index:
                    del outputs[source]
        return [outputs[index] for index in self._heads]

    def translate_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Convert the flat array of a Darknet .weights file into a state dict.

        The file may end after any whole layer, as a backbone's does. Other weights pass unchanged.
        """
        if FLAT_WEIGHTS not in weights:
            return weights
        shapes, floats = dict(_tensor_shapes(self._original_specs)), weights[FLAT_WEIGHTS]
        named: dict[str, Tensor] = {}
        start = 0
        for name, shape in shapes.items():
            end = start + math.prod(shape)
            if end > len(floats):
                break
            named[name] = floats[start:end].view(shape)
            start = end
            if start == len(floats) and name.endswith("conv.weight"):
                return named
        needed = sum(map(math.prod, shapes.values()))
        cause = "is truncated, or is" if len(floats) < needed else "is"
        raise UserError(
            f"the file has {len(floats):,} numbers and the .cfg needs {needed:,}, so it {cause} "
            "for another network. Leave the .cfg's classes as they were for these weights"
        )

    def flat_weights(self) -> Tensor:
        """Concatenate all weights in the order of a .weights file."""
        state = self.state_dict()
        return torch.cat([state[name].flatten().float() for name, _ in _tensor_shapes(self._specs)])

    @classmethod
    def task_defaults(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Take the default image size and resize mode from the .cfg's [net] section."""
        net = cls._sections(flags)[0]
        side = max(net.number(key, 0, 0, 4096) for key in ("width", "height"))
        # Most weights come from AlexeyAB's Darknet, which stretches images unless letter_box=1.
        resize = "letterbox" if net.number("letter_box", 0, 0, 1) else "stretch"
        defaults: dict[str, Any] = {"resize": resize}
        if side:
            defaults["image_size"] = math.ceil(side / 32) * 32
        return defaults

    @classmethod
    def bare_facts(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Read the class count from the .cfg, and the names from a .names file beside it."""
        yolos = [section for section in cls._sections(flags) if section.kind == "yolo"]
        if not yolos:
            return {}
        count = num_classes_of(yolos[0])
        names = _names_beside(flags["cfg"], count) if "cfg" in flags else None
        return {
            "num_classes": count,
            "classes": names or (coco_classes.NAMES if count == 80 else None),
        }

    @classmethod
    def _sections(cls, flags: Mapping[str, Any]) -> list[Section]:
        path = flags.get("cfg", cls._builtin_cfg)
        return read_cfg(path) if path else [Section("net", 0)]


class YOLOv3(Darknet):
    """YOLOv3 (Redmon and Farhadi, 2018): 62 M parameters, three heads."""

    defining_files = ()
    _builtin_cfg: ClassVar[Path] = Path(__file__).with_name("yolov3.cfg")

    def __init__(self, num_classes: int | None = None) -> None:
        super().__init__(self._builtin_cfg, num_classes)


class YOLOv3Tiny(YOLOv3):
    """YOLOv3-tiny: 8.9 M parameters, two heads."""

    _builtin_cfg = Path(__file__).with_name("yolov3-tiny.cfg")


def _tensor_shapes(specs: list[LayerSpec]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for index, layer in enumerate(specs):
        for name, shape in layer.shapes.items():
            yield f"layers.{index}.{name}", shape


def _names_beside(cfg: Path, count: int) -> list[str] | None:
    """Read `count` class names from a .names file in the .cfg's folder, or return None.

    A file with the .cfg's stem is preferred. Otherwise only one list of `count` names may exist.
    """
    paths = [cfg.parent / name for name in list_folder(cfg.parent) if name.endswith(".names")]
    matches = {}
    for path in [path for path in paths if path.stem == cfg.stem] or paths:
        with suppress(UserError):
            if len(names := read_names(path)) == count:
                matches[tuple(names)] = path
    if len(matches) != 1:
        return None
    ((found, path),) = matches.items()
    if coco_classes.is_coco(list(found)):
        return coco_classes.NAMES
    if path.stem != cfg.stem:
        warn(f"{path} is assumed to name the classes of {cfg.name}; {cfg.stem}.names would win")
    return list(found)


@contextmanager
def _errors_name_cfg(cfg: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{cfg}: {error}", parameter="cfg") from None
