"""Detection models: any Darknet .cfg, YOLOv3, and YoloNano."""

from runner_detect.models.darknet import Darknet, YOLOv3, YOLOv3Tiny
from runner_detect.models.nano import YoloNano

MODELS = (Darknet, YOLOv3, YOLOv3Tiny, YoloNano)

__all__ = ["MODELS", "Darknet", "YOLOv3", "YOLOv3Tiny", "YoloNano"]
