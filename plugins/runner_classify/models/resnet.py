"""ResNet (He et al., CVPR 2016) and ResNeXt (Xie et al., CVPR 2017) for ImageNet."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from runner import Pretrained
from runner_classify import imagenet
from runner_classify.models.blocks import (
    BaseResNet,
    Branch,
    ConvSpec,
    basic_branch,
    bottleneck_branch,
)


def _timm_weights(name: str, licence: str = "Apache-2.0", **settings: Any) -> dict[str, Pretrained]:
    defaults = {"image_size": 224, "crop_pct": 0.95, "interpolation": "bicubic"}
    weights = Pretrained(
        url=f"hf://timm/{name}/model.safetensors",
        sha256="",
        licence=f"timm's, {licence}; ImageNet's terms may apply too",
        trained_on=("ImageNet/train",),
        settings=defaults | {"mean": imagenet.MEAN, "std": imagenet.STD} | settings,
        facts={"num_classes": len(imagenet.IDS), "classes": list(imagenet.IDS)},
    )
    return {name.partition(".")[2]: weights}


class _ResNet(BaseResNet):
    """Base class of the ImageNet ResNets. They load torchvision's and timm's state dicts."""

    pretrained: ClassVar[Mapping[str, Pretrained]]
    _layout: ClassVar[tuple[Sequence[int], Branch]]

    def __init__(self, num_classes: int = 1000) -> None:
        super().__init__(ConvSpec(64, 7, stride=2), *self._layout, num_classes)


class resnet18(_ResNet):
    """ResNet-18 (12 M parameters)."""

    _layout = (2, 2, 2, 2), basic_branch(64)
    pretrained = _timm_weights("resnet18.a1_in1k")


class resnet34(_ResNet):
    """ResNet-34 (22 M parameters)."""

    _layout = (3, 4, 6, 3), basic_branch(64)
    pretrained = _timm_weights("resnet34.a1_in1k")


class resnet50(_ResNet):
    """ResNet-50 (26 M parameters)."""

    _layout, pretrained = (
        ((3, 4, 6, 3), bottleneck_branch(64, 256)),
        _timm_weights("resnet50.a1_in1k"),
    )


class resnet101(_ResNet):
    """ResNet-101 (45 M parameters)."""

    _layout, pretrained = (
        ((3, 4, 23, 3), bottleneck_branch(64, 256)),
        _timm_weights("resnet101.a1h_in1k"),
    )


class resnet152(_ResNet):
    """ResNet-152 (60 M parameters)."""

    _layout, pretrained = (
        ((3, 8, 36, 3), bottleneck_branch(64, 256)),
        _timm_weights("resnet152.a1h_in1k"),
    )


class resnext50_32x4d(_ResNet):
    """ResNeXt-50 with 32 groups of 4 channels (25 M parameters)."""

    _layout = (3, 4, 6, 3), bottleneck_branch(32 * 4, 256, groups=32)
    pretrained = _timm_weights("resnext50_32x4d.a1h_in1k")


class resnext101_32x8d(_ResNet):
    """ResNeXt-101 with 32 groups of 8 channels (89 M parameters)."""

    _layout = (3, 4, 23, 3), bottleneck_branch(32 * 8, 256, groups=32)
    pretrained = _timm_weights(
        "resnext101_32x8d.tv_in1k", "BSD-3-Clause", crop_pct=0.875, interpolation="bilinear"
    )
