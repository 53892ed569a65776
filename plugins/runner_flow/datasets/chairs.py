"""FlyingChairs (Dosovitskiy et al., ICCV 2015)."""

import re
from pathlib import Path
from typing import Any, Literal

from runner import UserError, list_folder, notice, read_text
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates, warn_incomplete_pairs
from runner_flow.datasets.roots import find_root

SPLIT_FILE = "FlyingChairs_train_val.txt"
_SPLIT_CODES = {"train": "1", "validation": "2"}
_SPLIT_BY_SLOT = {TRAINING: "train", "validation_dataset": "validation"}
_FILE = re.compile(r"(\d+)_(?:img1\.ppm|img2\.ppm|flow\.flo)")
_RELEASED_PAIRS = 22_872
_LENGTHS = {"train": 22_232, "validation": 640, "all": _RELEASED_PAIRS}
_MAX_SPLIT_FILE_BYTES = 16 * 2**20


class FlyingChairs(PairFiles):
    """FlyingChairs: rendered chairs that move in front of photographs.

    Args:
        root: The `data` folder.
        split: By default train for training, validation for validation and all for inference. train
            and validation need FlyingChairs_train_val.txt, in the root or up to two levels above
            it.
    """

    def __init__(
        self,
        root: Path = Path("FlyingChairs_release/data"),
        split: Literal["train", "validation", "all"] | None = None,
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        root = find_root(
            Path(root),
            lambda folder: any(map(_FILE.fullmatch, list_folder(folder))),
            "00001_img1.ppm, 00001_img2.ppm and 00001_flow.flo",
            usual=("data", "FlyingChairs_release/data"),
        )
        pairs = _list_pairs(root)
        folders = (root, *root.resolve().parents[:2], *root.absolute().parents[:2])
        split_file = next((f / SPLIT_FILE for f in folders if (f / SPLIT_FILE).is_file()), None)
        wanted = split or _SPLIT_BY_SLOT.get(slot, "all")
        if wanted != "all" and split_file:
            pairs = _select(pairs, wanted, split_file)
        elif wanted != "all" and split:
            raise UserError(f"{split} needs {SPLIT_FILE} in or above {root}", parameter="split")
        elif wanted != "all":
            notice(f"There is no {SPLIT_FILE} in or above {root}, so every pair is used")
        super().__init__(list(pairs.values()), replicates, slot, **augmentation)
        part = wanted if split_file else "all"
        self.covers = ("FlyingChairs" if part == "all" else f"FlyingChairs/{part}",)
        self.whole_length = _LENGTHS[part]


def _list_pairs(root: Path) -> dict[int, Pair]:
    names = list_folder(root)
    present = set(names)
    pairs, missing = {}, []
    for number in dict.fromkeys(match[1] for match in map(_FILE.fullmatch, names) if match):
        files = [f"{number}_{part}" for part in ("img1.ppm", "img2.ppm", "flow.flo")]
        if absent := [name for name in files if name not in present]:
            missing.append(root / absent[0])
        else:
            pairs[int(number)] = Pair(*(root / name for name in files))
    warn_incomplete_pairs(missing)
    return pairs


def _select(pairs: dict[int, Pair], split: str, split_file: Path) -> dict[int, Pair]:
    codes = read_split_file(split_file)
    if unlisted := [number for number in pairs if not 1 <= number <= len(codes)]:
        raise UserError(f"{split_file} lists {len(codes):,} samples, but not number {unlisted[0]}")
    chosen = {
        number: pair for number, pair in pairs.items() if codes[number - 1] == _SPLIT_CODES[split]
    }
    if pairs and not chosen:
        raise UserError(f"{split_file} puts none of the {len(pairs):,} pairs in {split}", "split")
    return chosen


def read_split_file(path: Path) -> list[str]:
    """Read FlyingChairs' split file: one code per sample, "1" for training, "2" for validation."""
    try:
        text = read_text(path, _MAX_SPLIT_FILE_BYTES)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    codes = [line.strip() for line in text.rstrip().splitlines()]
    # A blank line may be a lost entry, and skipping it would shift all later ones. So blank lines
    # are only skipped if the file is complete.
    if sum(map(bool, codes)) == _RELEASED_PAIRS:
        codes = list(filter(None, codes))
    for number, code in enumerate(codes, start=1):
        if code not in _SPLIT_CODES.values():
            raise UserError(f"{path}, line {number}: expected 1 or 2, got {code[:40]!r}")
    return codes
