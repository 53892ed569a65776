"""Validate the size that a flow file's header claims."""

from pathlib import Path

from runner_flow.formats.frames import MAX_PIXELS

_MAX_SIDE = 99_999


def check_size(height: int, width: int) -> None:
    """Raise ValueError if the size is not positive, or is over the limits."""
    if not (1 <= min(height, width) <= max(height, width) <= _MAX_SIDE):
        limit = f"a side is 1 to {_MAX_SIDE:,} pixels"
    elif height * width > MAX_PIXELS:
        limit = f"the limit is {MAX_PIXELS:,} pixels"
    else:
        return
    raise ValueError(f"its header claims a size of {height}×{width}, but {limit}")


def check_length(path: Path, height: int, width: int, header: int, per_pixel: int) -> None:
    """Raise ValueError unless the file has exactly as many bytes as its header implies."""
    check_size(height, width)
    needed, present = header + per_pixel * width * height, path.stat().st_size
    if needed != present:
        raise ValueError(
            f"too {'short' if present < needed else 'long'}: its header claims "
            f"{height}×{width}, which takes {needed:,} bytes, and it has {present:,}"
        )
