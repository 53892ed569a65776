"""The `runner flow` command: parse its flags, then build and run a `Job`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from runner import (
    Url,
    UserError,
    between,
    locked_output,
    notice,
    renamed,
    select_frames,
    show_result,
)
from runner_flow.clips.index import Index, build_index
from runner_flow.clips.job import Job
from runner_flow.clips.output_dir import OutputDir
from runner_flow.clips.resume import resumes_earlier_job, run_job, superseded_weights
from runner_flow.clips.sources import open_source
from runner_flow.datasets.video import Start, Stop, Stride
from runner_flow.formats.flow_files import FORMATS
from runner_flow.inference.estimator import FlowEstimator, uses_packaged_weights
from runner_flow.inference.pipeline import Budget, Scale
from runner_flow.viz.drawing import Length


@renamed(no_pictures="no_images")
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
    no_images: bool = False,
    no_video: bool = False,
    overwrite: bool = False,
    confidence: bool = False,
    **flags: Any,
) -> None:
    """Write the optical flow of a video, a folder of frames or two images.

    Args:
        source: A video, a folder of frames, or the first image.
        frames: The images that follow the first.
        output: The output folder. By default work/<the source's name>-flow.
        model: By default the model in --weights, or else TinyFlow, which is fast and needs no
            download. NeuFlow2, SEARAFT and MEMFOF are ever more accurate and slower; their weights
            are downloaded once. The usual flags for the model, its weights and the hardware work
            too: --model_levels, --pretrained_name, --devices, --fp16 and so on.
        weights: A checkpoint, or a run's folder.
        inference_scale: Resize frames by this factor for the model; 0.5 is about four times as
            fast. The flow still has the frames' size, and is in their pixels.
        memory_budget: Stay within this many GB. Correlations are then computed on demand, or the
            model runs on tiles. By default 4 on a CPU, and most of a GPU's memory.
        start: The first frame, counted from 0.
        stop: The frame to stop before.
        stride: Use every n-th frame, and pair each with the next one that is used.
        format: The format of the flow files; png is KITTI's.
        backward: Also write the flow from frame 2 to frame 1.
        occlusion: Also write a mask that is white where frame 1 is not visible in frame 2.
        warped: Also write frame 2 warped back by the flow, which should look like frame 1.
        confidence: Also write each pixel's expected error, in pixels. TinyFlow, SEARAFT and MEMFOF
            predict it. For other models it is derived from the backward flow.
        warm_start: Start RAFT or TinyFlow from the previous pair's flow, except at a scene cut.
        max_flow: The motion in pixels that gets full colour. By default it is chosen from the clip.
        fps: The frame rate of a series of images, for the times in the index and for the video.
        no_images: Do not write a colour-coded image for each pair.
        no_video: Do not write an MP4.
        overwrite: Delete what an earlier job wrote to --output and start again. An interrupted job
            with the same settings is still resumed.
    """
    if output and output.suffix.lower() in (".mp4", *FORMATS) and not output.is_dir():
        raise UserError(f"--output {output}: name a folder, which gets the flow and flow.mp4")
    inputs = (source, *frames)
    clip = open_source(inputs, fps)
    numbers = select_frames(clip.length, start, stop, stride, needed=2)
    name = source.resolve().name if source.is_dir() else source.stem
    folder = OutputDir(output or Path("work", f"{name}-flow"), format, clip.size)

    requested = {"flow": True, "backward": backward, "occlusion": occlusion, "warped": warped}
    requested |= {"confidence": confidence, "confidence_images": confidence and not no_images}
    kinds = tuple(kind for kind in requested if requested[kind])
    visuals = []
    if not no_images:
        visuals.append("pictures")
    if not no_video and len(numbers) > 2:
        visuals.append("video")
    if format == "none" and backward:
        raise UserError("--backward: it is a flow file, and --format none writes none")
    if format == "none" and not (visuals or occlusion or warped or confidence):
        raise UserError("--format none: without images or a video, nothing would be written")

    model_flags = {
        "model": model,
        "weights": weights,
        "inference_scale": inference_scale,
        "memory_budget": memory_budget,
    }
    flags |= {flag: value for flag, value in model_flags.items() if value is not None}
    outputs = [*kinds, *visuals, "legend"] if visuals else [*kinds]
    if "confidence_images" in kinds:
        outputs.append("confidence_legend")

    def plan(estimator: FlowEstimator) -> tuple[Job, Index]:
        if warm_start and not estimator.supports_warm_start:
            used = estimator.predictor.settings["model"]
            raise UserError(f"--warm_start: {used} takes no initial flow; RAFT and TinyFlow do")
        job = Job(clip, numbers, estimator, folder, kinds, warm_start)
        return job, build_index(job, inputs, outputs, format, max_flow, fps)

    # A job goes on with the weights that it began with, even if the default has changed since.
    if uses_packaged_weights(flags) and (older := superseded_weights(folder.root)):
        as_before: dict[str, Any] = flags | {"pretrained_name": older}
        if not overwrite or resumes_earlier_job(plan(FlowEstimator(**as_before))[1], folder.root):
            notice(f"Keeping the weights that this folder's job began with: {older}")
            flags = as_before
    job, index = plan(FlowEstimator(quiet=False, **flags))
    with locked_output(folder.root):
        run_job(job, index, overwrite)
    show_result(f"Results are in {folder.root}")
    if "video" in visuals:
        show_result(f"To watch it, open {folder.location('video')}")
