"""Read and write flow files and frames. In memory, flow is 2×H×W float32, NaN where unknown."""

from runner_flow.formats.flow_files import flow_size, read_flow, write_flow
from runner_flow.formats.frames import frame_size, read_frame, write_image

__all__ = ["flow_size", "frame_size", "read_flow", "read_frame", "write_flow", "write_image"]
__all__ += ["write_picture"]

#: The earlier name of `write_image`.
write_picture = write_image
