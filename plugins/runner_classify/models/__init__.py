"""Classification models: ResNets for ImageNet and CIFAR, and any model of timm."""

from runner_classify.models.cifar import CifarResNet, ResNeXt29, WideResNet
from runner_classify.models.from_timm import timm
from runner_classify.models.resnet import (
    resnet18,
    resnet34,
    resnet50,
    resnet101,
    resnet152,
    resnext50_32x4d,
    resnext101_32x8d,
)

MODELS = (
    resnet18,
    resnet34,
    resnet50,
    resnet101,
    resnet152,
    resnext50_32x4d,
    resnext101_32x8d,
    CifarResNet,
    WideResNet,
    ResNeXt29,
    timm,
)
