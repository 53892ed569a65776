import torch
import torch.nn.functional as F
from torch import Tensor


class CorrelationPyramid:
    """Every cell of one feature map against every cell of another, at several scales, in fp32."""

    def __init__(self, first: Tensor, second: Tensor, levels: int) -> None:
        self._volumes = []
        depth, second = first.shape[1], second.float()
        cells = first.float().flatten(2).transpose(1, 2) / depth**0.5
        with torch.autocast(first.device.type, enabled=False):
            for _ in range(levels):
                self._volumes.append((cells @ second.flatten(2)).view(-1, 1, *second.shape[2:]))
                # Pooling the features gives what pooling the products would, and is far cheaper.
                second = F.avg_pool2d(second, [min(2, side) for side in second.shape[2:]])

    def look_up(self, flow: Tensor, radius: int) -> Tensor:
        """A window on each level around where `flow` points, zero outside the map.

        Returns B×(levels·(2·radius + 1)²)×H×W. The x offset is the slower index, which is what
        published weights expect.
        """
        batch, _, height, width = flow.shape
        columns, rows, steps = (
            torch.arange(start, end, device=flow.device, dtype=flow.dtype)
            for start, end in ((0, width), (0, height), (-radius, radius + 1))
        )
        centres = torch.stack([flow[:, 0] + columns, flow[:, 1] + rows[:, None]], -1)
        window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)
        found = []
        for level, volume in enumerate(self._volumes):
            places = centres.reshape(-1, 1, 1, 2) / 2**level + window
            # Measured from the map's edge, not its first centre: a level may be one cell wide.
            grid = (2 * places + 1) / places.new_tensor(volume.shape[:1:-1]) - 1
            sampled = F.grid_sample(volume, grid.nan_to_num(2, 2, -2), align_corners=False)
            found.append(sampled.view(batch, height, width, -1))
        return torch.cat(found, -1).permute(0, 3, 1, 2)
