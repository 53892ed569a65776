"""Published train/validation splits of Sintel, which has no official one."""

from typing import Literal

Split = Literal["all", "flownet", "maskflownet", "ptlflow"]

#: Each held-out scene, with the number of its first held-out pair.
HELD_OUT: dict[str, dict[str, int]] = {
    "flownet": {"ambush_6": 1, "market_6": 1, "bamboo_2": 25, "cave_4": 25, "temple_2": 25},
    "maskflownet": dict.fromkeys(
        ("ambush_2", "ambush_6", "bamboo_2", "cave_4", "market_6", "temple_2"), 1
    ),
    "ptlflow": dict.fromkeys(
        ("ambush_2", "bamboo_2", "cave_2", "market_2", "shaman_2", "temple_2"), 1
    ),
}
#: The number of pairs in each scene that has ground truth.
PAIRS = {
    f"{name}_{number}": 49
    for name, numbers in {
        "alley": "12",
        "ambush": "57",
        "bamboo": "12",
        "bandage": "12",
        "cave": "24",
        "market": "25",
        "mountain": "1",
        "shaman": "23",
        "sleeping": "12",
        "temple": "23",
    }.items()
    for number in numbers
} | {"ambush_2": 20, "ambush_4": 32, "ambush_6": 19, "market_6": 39}
TEST_PAIRS = 552


def is_in(split: Split, is_training: bool, scene: str, number: int) -> bool:
    """Return whether a Sintel pair belongs to the given part of a train/validation split.

    The part is training if `is_training`, and otherwise validation. The split "all" has every pair
    in both.
    """
    if split == "all":
        return True
    return (scene in HELD_OUT[split] and number >= HELD_OUT[split][scene]) != is_training


def length_of(split: Split, is_training: bool) -> int:
    """Return the number of pairs in a split's training or validation part."""
    pairs = ((scene, number) for scene in PAIRS for number in range(1, PAIRS[scene] + 1))
    return sum(is_in(split, is_training, *pair) for pair in pairs)


def label_of(scene: str, number: int) -> str:
    """Return a Sintel pair's label, such as "Sintel/cave_4/late", for a dataset's `covers`.

    Labels detect evaluation on training data. No split has one label in both of its parts.
    """
    if scene not in PAIRS:
        return f"scene {scene}"
    return f"Sintel/{scene}/{'late' if number >= 25 else 'early'}"
