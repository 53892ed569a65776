import torch

from runner import UserError


def crop_window(
    size: tuple[int, int], crop: tuple[int, int], phase: str, source: str
) -> tuple[slice, slice]:
    """The rows and columns to keep: at a random place in training, else in the centre.

    Args:
        size: The frames' height and width.
        crop: The height and width to keep; -1 for all of it.
        phase: Also tells which flag an error is about.
        source: The frames' name in an error.
    """
    if crop[0] > size[0] or crop[1] > size[1]:
        raise UserError(
            f"{crop[0]}×{crop[1]} is larger than {source}, which is {size[0]}×{size[1]} "
            "(height×width); lower it",
            parameter="crop_size" if phase == "training" else "inference_size",
        )

    def window(whole: int, part: int) -> slice:
        spare = 0 if part == -1 else whole - part
        start = int(torch.randint(spare + 1, ())) if phase == "training" else spare // 2
        return slice(start, start + whole - spare)

    return window(size[0], crop[0]), window(size[1], crop[1])
