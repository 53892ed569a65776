"""The names and ids of COCO's 80 classes (Lin et al., 2014)."""

import re
import unicodedata

_LISTING = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear,
zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball,
kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup,
fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut,
cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear,
hair drier, toothbrush"""
NAMES = re.split(r",\s", _LISTING)
IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
#: Darknet uses Pascal VOC's names for these classes.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def canonical_name(name: str) -> str:
    """Normalise a class name, so that case, spacing and Darknet's synonyms do not matter."""
    key = re.sub(r"[\s_]", "", unicodedata.normalize("NFC", name).casefold())
    return _SYNONYMS.get(key, key)


def is_coco(names: list[str]) -> bool:
    """Tell whether `names` are COCO's 80 classes in order, ignoring case, spacing and synonyms."""
    return list(map(canonical_name, names)) == list(map(canonical_name, NAMES))
