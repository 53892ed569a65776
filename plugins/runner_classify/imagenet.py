"""The 1,000 classes of ImageNet (Deng et al., CVPR 2009), in the order of published weights."""

from pathlib import Path

_LINES = Path(__file__).with_name("imagenet_classes.txt").read_text(encoding="utf-8").splitlines()
_NAMES = {line.partition(" ")[0]: line.partition(" ")[2] for line in _LINES}
IDS = tuple(_NAMES)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def display_name(label: str) -> str:
    """Return the English name of an ImageNet id ("tench" for n01440764), or else the label."""
    return _NAMES.get(label, label)
