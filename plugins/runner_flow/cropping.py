"""Random crops for training, and centre crops for inference."""

import torch

from runner import UserError


def crop_window(
    size: tuple[int, int], crop: tuple[int, int], phase: str, source: str
) -> tuple[slice, slice]:
    """Return the rows and columns of a crop, which is random in training and otherwise centred.

    Args:
        size: The frames' height and width.
        crop: The height and width to keep; -1 keeps the whole side.
        phase: "training", "validation" or "inference". It also decides which flag an error
            message names.
        source: The name of the frames in an error message, such as a file path.
    """
    if crop[0] > size[0] or crop[1] > size[1]:
        raise UserError(
            f"{crop[0]}×{crop[1]} is larger than {source}, which is {size[0]}×{size[1]} "
            "(height×width); lower it",
            parameter="crop_size" if phase == "training" else "inference_size",
        )

    def window(full: int, part: int) -> slice:
        slack = 0 if part == -1 else full - part
        start = int(torch.randint(slack + 1, ())) if phase == "training" else slack // 2
        return slice(start, start + full - slack)

    return window(size[0], crop[0]), window(size[1], crop[1])
