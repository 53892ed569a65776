"""Test helpers: small detectors, and detection datasets on disk."""

import json
from pathlib import Path

import torch
from torch import nn

from support import write_frame

#: A .cfg with every section type, two heads of two classes, and a few thousand weights.
CFG = """\
[net]
width=64
height=64
[convolutional]
filters=4
size=3
stride=2
pad=1
batch_normalize=1
activation=leaky
[maxpool]
size=2
stride=2
[convolutional]
filters=8
size=3
stride=2
pad=1
groups=2
batch_normalize=1
activation=mish
[dropout]
probability=0.1
[shortcut]
from=-2
[maxpool]
size=2
stride=2
[convolutional]
filters=7
activation=linear
[yolo]
mask=1
anchors=10,12, 24,20
classes=2
[route]
layers=5
[upsample]
[route]
layers=-1,4
groups=2
group_id=1
[convolutional]
filters=7
activation=linear
[yolo]
mask=0
anchors=10,12, 24,20
classes=2
scale_x_y=1.2
"""
SHAPES = (
    "--training_dataset ScatteredShapes --training_dataset_length 8 --training_dataset_size 64 "
    "--training_dataset_kinds 2 --validation_dataset ScatteredShapes --validation_dataset_length 4 "
    "--validation_dataset_size 64 --validation_dataset_kinds 2 -b 4 -nw 0"
)


def small_darknet(path="small.cfg", text=CFG):
    Path(path).write_text(text)
    return f"--model Darknet --model_cfg {path}"


class Middle(nn.Module):
    """Predicts one box of the last class and half the side, in the middle of every image."""

    task = "detect"

    def __init__(self, num_classes):
        super().__init__()
        self.anchors = [[(32, 32)]]
        self.logits = nn.Parameter(torch.tensor([0, 0, 0, 0, 9, *[-20] * (num_classes - 1), 9.0]))

    def forward(self, images):
        return [self.logits.view(1, -1, 1, 1).expand(len(images), -1, 1, 1)]


def make_yolo(root="set", parts=("images/train", "images/val"), line="1 0.5 0.5 0.5 0.25", each=2):
    for part in parts:
        for number in range(each):
            write_frame(Path(root, part, f"{number}.png"), (40, 80), number)
            labels = Path(root, part.replace("images", "labels"), f"{number}.txt")
            labels.parent.mkdir(parents=True, exist_ok=True)
            labels.write_text(f"{line}\n")
    return Path(root)


def make_coco(file="coco/annotations/instances_val2017.json", folder="coco/val2017", **changes):
    """Write a COCO dataset whose dog is where `Middle` predicts one at --image_size 64."""
    contents = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 128, "height": 96} for n in (7, 3)],
        "categories": [{"id": 18, "name": "dog"}, {"id": 5, "name": "cat"}],
        "annotations": [
            {"image_id": 7, "category_id": 18, "bbox": [32, 16, 64, 64], "segmentation": [[1, 2]]},
            {"image_id": 3, "category_id": 5, "bbox": [0, 0, 20, 10], "iscrowd": 1},
        ],
    } | changes
    for number in (7, 3):
        write_frame(Path(folder, f"{number}.png"), (96, 128))
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(json.dumps(contents))
    return Path(file)
