from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

from runner import UserError, notice
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates, label_of_files
from runner_flow.datasets.roots import find_root, list_folder
from runner_flow.formats.frames import EXTENSIONS


class ImagesFromFolder(PairFiles):
    """Each frame of a folder with the next one, in natural order and without ground truth.

    Args:
        root: The folder of frames.
        iext: The frames' extension, in any case. By default the commonest in the folder.
    """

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

        sought = f"pictures ({', '.join(dict.fromkeys(extensions))})"
        root = find_root(Path(root), lambda folder: bool(list_images(folder)), sought)
        pictures = list_images(root)
        counts = Counter(map(_extension, pictures))
        # On a tie PNG wins, as flownet2-pytorch's default.
        chosen = wanted or max(
            counts, key=lambda extension: (counts[extension], extension == "png")
        )
        frames = [path for path in pictures if _extension(path) == chosen]
        holding = ", ".join(f"{count:,} .{extension}" for extension, count in counts.items())
        if len(frames) < 2:
            raise UserError(
                f"flow needs at least two .{chosen} frames, and {root} holds {holding}",
                parameter="iext" if wanted and len(counts) > bool(frames) else "root",
            )
        if not wanted and len(counts) > 1:
            notice(f"{root} holds {holding}: using .{chosen}; --{slot}_iext picks another")
        self.covers = (label_of_files(frames[:-1]),)
        super().__init__(
            [Pair(*pair) for pair in pairwise(frames)], replicates, slot, **augmentation
        )


def _extension(path: Path) -> str:
    return path.suffix[1:].lower()
