"""`runner flow`: the flow of a pair of pictures, a folder of frames or a video."""

from pathlib import Path
from typing import Annotated, Any, Literal

from runner import Url, UserError, between, notice
from runner_flow.clips.index import describe
from runner_flow.clips.job import Job
from runner_flow.clips.output_dir import Folder
from runner_flow.clips.resume import carry_out
from runner_flow.clips.sources import open_source
from runner_flow.datasets.video import Start, Stop, Stride, frame_numbers
from runner_flow.formats.flow_files import FORMATS
from runner_flow.inference.estimator import FlowEstimator
from runner_flow.inference.pipeline import Budget, Scale
from runner_flow.viz.drawing import Length


def flow(
    source: Path,
    *frames: Path,
    output: Path | None = None,
    model: str | None = None,
    weights: Path | Url | None = None,
    inference_scale: Scale | None = None,
    memory_budget: Budget | None = None,
    start: Start = 0,
    stop: Stop | None = None,
    stride: Stride = 1,
    format: Literal["flo", "flo5", "pfm", "npy", "png", "none"] = "flo",
    backward: bool = False,
    occlusion: bool = False,
    warped: bool = False,
    warm_start: bool = False,
    max_flow: Length | None = None,
    fps: Annotated[float, between(0.01, 1000)] | None = None,
    no_pictures: bool = False,
    no_video: bool = False,
    overwrite: bool = False,
    **flags: Any,
) -> None:
    """Write the optical flow of a video, a folder of frames or two pictures.

    Args:
        source: A video, a folder of frames, or the first picture.
        frames: The pictures that follow it.
        output: The folder to write. By default work/<the source's name>-flow.
        model: By default the one in --weights, or else TinyFlow, which is quick and needs no
            download. For the best accuracy take RAFT; RAFTSmall lies between. Their weights are
            downloaded once. It takes a run's flags for the model, its weights and the hardware:
            --model_levels, --pretrained_name, --devices, --fp16 and so on.
        weights: A checkpoint, or a run's folder.
        inference_scale: Resize frames by this factor for the model; 0.5 is about four times as
            fast. The flow still has the frames' size, and is in their pixels.
        memory_budget: Keep within this many GB: RAFT by computing correlation on demand, other
            models by tiles. By default 4 on a CPU, and most of a GPU's memory.
        start: The first frame, counted from 0.
        stop: The frame to stop before.
        stride: Take every this many frames, and pair each with the next that is taken.
        format: Of the flow files; png is KITTI's.
        backward: Also write the flow from frame 2 to frame 1.
        occlusion: Also write a mask that is white where frame 2 does not show frame 1.
        warped: Also write frame 2 pulled back by the flow, which should look like frame 1.
        warm_start: Start RAFT or TinyFlow from the last pair's flow, except at a scene cut.
        max_flow: The motion in pixels that gets full colour. By default the clip's own.
        fps: The rate of a series of pictures, for the index's times and for the video.
        no_pictures: Write no picture for each pair.
        no_video: Write no MP4.
        overwrite: Delete what an earlier job wrote to --output and start anew, unless that is this
            very job and was stopped.
    """
    if output and output.suffix.lower() in (".mp4", *FORMATS) and not output.is_dir():
        raise UserError(f"--output {output}: name a folder, which gets the flow and flow.mp4")
    inputs = (source, *frames)
    clip = open_source(inputs, fps)
    numbers = frame_numbers(clip.length, start, stop, stride)
    name = source.resolve().name if source.is_dir() else source.stem
    folder = Folder(output or Path("work", f"{name}-flow"), format, clip.size)

    asked = {"flow": True, "backward": backward, "occlusion": occlusion, "warped": warped}
    kinds = tuple(kind for kind in asked if asked[kind])
    views = ["pictures"] * (not no_pictures) + ["video"] * (not no_video and len(numbers) > 2)
    if format == "none" and backward:
        raise UserError("--backward: it is a flow file, and --format none writes none")
    if format == "none" and not (views or occlusion or warped):
        raise UserError("--format none: without pictures or a video, nothing would be written")

    chosen = {"model": model, "weights": weights}
    sized = {"inference_scale": inference_scale, "memory_budget": memory_budget}
    flags |= {flag: value for flag, value in (chosen | sized).items() if value is not None}
    estimator = FlowEstimator(quiet=False, **flags)
    if warm_start and not estimator.can_start_warm:
        used = estimator.predictor.settings["model"]
        raise UserError(f"--warm_start: {used} takes no first guess; RAFT and TinyFlow do")

    job = Job(clip, numbers, estimator, folder, kinds, warm_start)
    outputs = [*kinds, *views, *["legend"] * bool(views)]
    wanted = describe(job, inputs, outputs, format, max_flow, fps)
    with folder.locked():
        carry_out(job, wanted, overwrite)
    notice(f"Results are in {folder.root}")
    if "video" in views:
        notice(f"To watch it, open {folder.place('video')}")
