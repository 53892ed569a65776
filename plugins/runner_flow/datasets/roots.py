"""Find a dataset's root when the user names a folder one level above or below it."""

from collections.abc import Callable
from pathlib import Path

from runner import MissingData, UserError, list_folder, notice


def find_root(
    root: Path,
    holds_data: Callable[[Path], bool],
    expected: str,
    usual: tuple[str, ...] = (),
    inner: tuple[str, ...] = (),
    advice: str = "",
) -> Path:
    """Return `root` if it holds the data, or else the one folder just above or below that does.

    Args:
        root: The folder that the user gave.
        holds_data: Tests whether a folder is the dataset's root.
        expected: Describes the expected files, for the error message.
        usual: Paths below `root` that are tried first.
        inner: Names of folders inside the dataset. The parent is only tried if `root` has such a
            name, so that an empty folder is never replaced by whatever lies beside it.
        advice: Appended to the error message if nothing is found.
    """
    if not root.exists():
        raise MissingData(f"{root} does not exist", parameter="root")
    if not root.is_dir():
        raise UserError(f"{root} is a file, not a folder", parameter="root")
    if holds_data(root):
        return root
    likely = [root / path for path in usual]
    if root.absolute().name in inner:
        likely.append(root.absolute().parent)
    found = [folder for folder in likely if holds_data(folder)][:1]
    found = found or [root / name for name in list_folder(root) if _holds(holds_data, root / name)]
    if not found:
        cause = f"found no {expected} in {root} or one level from it"
        raise UserError(f"{cause}; {advice}" if advice else cause, parameter="root")
    if len(found) > 1:
        names = ", ".join(folder.name for folder in found[:5])
        if len(found) > 5:
            names += ", ..."
        raise UserError(
            f"several folders in {root} hold data ({names}); name one", parameter="root"
        )
    notice(f"Found the data in {found[0]}")
    return found[0]


def _holds(holds_data: Callable[[Path], bool], folder: Path) -> bool:
    try:
        return holds_data(folder)
    except (UserError, PermissionError):  # such as lost+found
        return False
