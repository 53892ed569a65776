from pathlib import Path

from natsort import natsorted, ns

from runner.errors import UserError


def names_in(folder: Path) -> list[str]:
    """In natural order (2 before 10), without hidden files. Empty unless `folder` is one."""
    try:
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    except OSError as error:
        raise UserError(f"{folder}: {str(error.strerror).lower()}", parameter="root") from None
    return natsorted(sorted(name for name in names if not name.startswith(".")), alg=ns.IGNORECASE)
