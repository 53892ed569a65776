"""`ImagesFromFolder`: consecutive frames of a folder as a dataset."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

from runner import UserError, image_names, list_folder, notice
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates, label_of_files
from runner_flow.datasets.roots import find_root
from runner_flow.formats.frames import EXTENSIONS


class ImagesFromFolder(PairFiles):
    """Pairs of consecutive frames from a folder, in natural order, without ground truth.

    Args:
        root: The folder of frames.
        iext: The frames' extension, in any case. By default the most common one in the folder.
    """

    may_have_cuts = True

    def __init__(
        self,
        root: Path,
        iext: str | None = None,
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        wanted = iext.lstrip("*.").lower() if iext else None
        extensions = (*EXTENSIONS, wanted) if wanted else EXTENSIONS

        def list_images(folder: Path) -> list[Path]:
            paths = (folder / name for name in list_folder(folder))
            return [path for path in paths if _extension(path) in extensions and not path.is_dir()]

        expected = f"images ({', '.join(dict.fromkeys(extensions))})"
        root = find_root(Path(root), lambda folder: bool(list_images(folder)), expected)
        images = list_images(root)
        counts = Counter(map(_extension, images))
        # PNG wins a tie, since it is flownet2-pytorch's default.
        usable = {_extension(root / name) for name in image_names(root)}
        chosen = wanted or max(
            counts, key=lambda kind: (kind in usable, counts[kind], kind == "png")
        )
        frames = [path for path in images if _extension(path) == chosen]
        contents = ", ".join(f"{count:,} .{extension}" for extension, count in counts.items())
        if len(frames) < 2:
            raise UserError(
                f"flow needs at least two .{chosen} frames, and {root} holds {contents}",
                parameter="iext" if wanted and counts.keys() - {chosen} else "root",
            )
        if not wanted and len(counts) > 1:
            notice(f"{root} holds {contents}: using .{chosen}; --{slot}_iext picks another")
        self.covers = (label_of_files(frames[:-1]),)
        super().__init__(
            [Pair(*pair) for pair in pairwise(frames)], replicates, slot, **augmentation
        )


def _extension(path: Path) -> str:
    return path.suffix[1:].lower()
