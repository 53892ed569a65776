"""What a flow file's header may claim."""

from pathlib import Path

from runner_flow.formats.frames import MOST_PIXELS

_LONGEST_SIDE = 99_999


def check_size(height: int, width: int) -> None:
    if not (1 <= min(height, width) <= max(height, width) <= _LONGEST_SIDE):
        limit = f"a side is 1 to {_LONGEST_SIDE:,} pixels"
    elif height * width > MOST_PIXELS:
        limit = f"the limit is {MOST_PIXELS:,} pixels"
    else:
        return
    raise ValueError(f"its header claims a size of {height}×{width}, but {limit}")


def check_length(path: Path, height: int, width: int, header: int, per_pixel: int) -> None:
    check_size(height, width)
    needed, present = header + per_pixel * width * height, path.stat().st_size
    if needed != present:
        raise ValueError(
            f"too {'short' if present < needed else 'long'}: its header claims "
            f"{height}×{width}, which takes {needed:,} bytes, and it has {present:,}"
        )
