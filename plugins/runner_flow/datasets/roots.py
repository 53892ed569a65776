"""Finding a dataset from a folder that is near it."""

from collections.abc import Callable
from pathlib import Path

from runner import MissingData, UserError, notice
from runner import list_folder as list_folder


def find_root(
    root: Path,
    holds_data: Callable[[Path], bool],
    sought: str,
    usual: tuple[str, ...] = (),
    inner: tuple[str, ...] = (),
    advice: str = "",
) -> Path:
    """`root`, or else the one folder just above or below it that holds the data.

    Args:
        root: What the user gave.
        holds_data: Whether a folder is the right one.
        sought: Describes the right one, for the error.
        usual: Paths below `root` that win over any other.
        inner: Names of folders inside the dataset. Only from those is the parent tried, so that
            an empty folder never stands for whatever lies beside it.
        advice: Ends the error if nothing is found.
    """
    if not root.exists():
        raise MissingData(f"{root} does not exist", parameter="root")
    if not root.is_dir():
        raise UserError(f"{root} is a file, not a folder", parameter="root")
    if holds_data(root):
        return root
    likely = [root / path for path in usual]
    likely += [root.absolute().parent] if root.absolute().name in inner else []
    found = [folder for folder in likely if holds_data(folder)][:1]
    found = found or [root / name for name in list_folder(root) if _holds(holds_data, root / name)]
    if not found:
        cause = f"found no {sought} in {root} or one level from it"
        raise UserError(f"{cause}; {advice}" if advice else cause, parameter="root")
    if len(found) > 1:
        names = ", ".join(folder.name for folder in found[:5]) + ", ..." * (len(found) > 5)
        raise UserError(f"several folders in {root} would do ({names}); name one", parameter="root")
    notice(f"Found the data in {found[0]}")
    return found[0]


def _holds(holds_data: Callable[[Path], bool], folder: Path) -> bool:
    try:
        return holds_data(folder)
    except (UserError, PermissionError):  # such as lost+found
        return False
