"""Models that a Darknet .cfg describes."""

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

#: The one tensor of a .weights file, which only a .cfg can cut up.
FLOATS = "darknet floats"


class Darknet(nn.Module):
    """The network that a .cfg describes. Layer N is its submodule `layers.N`.

    Args:
        cfg: The .cfg file. Its heads are resized to the data's classes.
    """

    defining_files: ClassVar[tuple[str, ...]] = ("cfg",)
    _own_cfg: ClassVar[Path | None] = None

    def __init__(self, cfg: Path, num_classes: int | None = None) -> None:
        super().__init__()
        with _blaming(Path(cfg)):
            self.sections = read_cfg(Path(cfg))
            self._as_written = self._layout = build_specs(self.sections)
            if num_classes:
                self.sections = resize_heads(self.sections, num_classes)
                self._layout = build_specs(self.sections)
        self.layers = nn.ModuleList(layer.build() for layer in self._layout)
        self._heads = [number for number, layer in enumerate(self._layout) if layer.anchors]
        self.anchors = [self._layout[number].anchors for number in self._heads]
        self.scale_xy = [self._layout[number].scale_xy for number in self._heads]
        self._last_use = {s: n for n, layer in enumerate(self._layout) for s in layer.sources}
        for number, anchors in zip(self._heads, self.anchors, strict=True):
            last = self.layers[number - 1]
            if isinstance(last, Convolution) and last.conv.bias is not None:
                init_head_biases(last.conv, len(anchors))

    def forward(self, pictures: Tensor) -> list[Tensor]:
        # A training step on a CPU is faster in this layout.
        outputs = {-1: pictures.contiguous(memory_format=torch.channels_last)}
        for number, (module, layer) in enumerate(zip(self.layers, self._layout, strict=True)):
            outputs[number] = module(*(outputs[source] for source in layer.sources))
            for source in {*layer.sources}.difference(self._heads):
                if self._last_use[source] == number:
                    del outputs[source]
        return [outputs[number] for number in self._heads]

    def translate_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A file that stops at the end of a layer gives the layers up to there."""
        if FLOATS not in weights:
            return weights
        shapes, floats = dict(_shapes(self._as_written)), weights[FLOATS]
        named: dict[str, Tensor] = {}
        start = 0
        for name, shape in shapes.items():
            start, part = start + math.prod(shape), floats[start : start + math.prod(shape)]
            if start > len(floats):
                break
            named[name] = part.view(shape)
            if start == len(floats) and name.endswith("conv.weight"):
                return named
        needed = sum(map(math.prod, shapes.values()))
        cause = "is cut short, or is" if len(floats) < needed else "is"
        raise UserError(
            f"the file has {len(floats):,} numbers and the .cfg needs {needed:,}, so it {cause} of "
            "another network. Leave the .cfg's classes as they were for these weights"
        )

    def floats(self) -> Tensor:
        state = self.state_dict()
        return torch.cat([state[name].flatten().float() for name, _ in _shapes(self._layout)])

    @classmethod
    def task_defaults(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        net = cls._sections(flags)[0]
        side = max(net.number(key, 0, 0, 4096) for key in ("width", "height"))
        # AlexeyAB's Darknet, which made most weights, stretches unless the .cfg says otherwise.
        resize = "letterbox" if net.number("letter_box", 0, 0, 1) else "stretch"
        return {"resize": resize} | ({"image_size": math.ceil(side / 32) * 32} if side else {})

    @classmethod
    def bare_facts(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Weights have as many classes as the .cfg says, and a .names file beside it names them."""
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
        path = flags.get("cfg", cls._own_cfg)
        return read_cfg(path) if path else [Section("net", 0)]


class YOLOv3(Darknet):
    """Redmon and Farhadi (2018): 62 M parameters, three heads."""

    defining_files = ()
    _own_cfg: ClassVar[Path] = Path(__file__).with_name("yolov3.cfg")

    def __init__(self, num_classes: int | None = None) -> None:
        super().__init__(self._own_cfg, num_classes)


class YOLOv3Tiny(YOLOv3):
    """Its small sibling: 8.9 M parameters, two heads."""

    _own_cfg = Path(__file__).with_name("yolov3-tiny.cfg")


def _shapes(layout: list[LayerSpec]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for number, layer in enumerate(layout):
        for name, shape in layer.shapes.items():
            yield f"layers.{number}.{name}", shape


def _names_beside(cfg: Path, count: int) -> list[str] | None:
    """Those of the file of the same name, or else of the only one with as many."""
    paths = [cfg.parent / name for name in list_folder(cfg.parent) if name.endswith(".names")]
    fitting = {}
    for path in [path for path in paths if path.stem == cfg.stem] or paths:
        with suppress(UserError):
            if len(names := read_names(path)) == count:
                fitting[tuple(names)] = path
    if len(fitting) != 1:
        return None
    ((found, path),) = fitting.items()
    if coco_classes.is_coco([*found]):
        return coco_classes.NAMES
    if path.stem != cfg.stem:
        warn(f"{path} is taken to name the classes of {cfg.name}; {cfg.stem}.names would win")
    return [*found]


@contextmanager
def _blaming(cfg: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{cfg}: {error}", parameter="cfg") from None
