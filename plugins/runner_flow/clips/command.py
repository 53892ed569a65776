"""The `runner flow` command: its flags, and running one clip or many."""

from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

from runner import (
    IntensityRange,
    Url,
    UserError,
    World,
    at_least,
    locked_output,
    notice,
    process_group,
    renamed,
    show_result,
)
from runner_flow.clips.collection import Collection, find_collection
from runner_flow.clips.collection_job import check_output, run_collection
from runner_flow.clips.estimates import BULKY_FORMATS, COMPACT_ADVICE
from runner_flow.clips.index import Index
from runner_flow.clips.options import DEFAULT_BOUND, Format, Options, Style
from runner_flow.clips.pairs import PairMode
from runner_flow.clips.planning import choose_pairs, plan_job
from runner_flow.clips.resume import resumes_earlier_job, superseded_weights
from runner_flow.clips.running import run_job
from runner_flow.clips.sources import FrameRate, default_output, open_source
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
    format: Format = "flo",
    backward: bool = False,
    occlusion: bool = False,
    warped: bool = False,
    warm_start: bool = False,
    max_flow: Length | None = None,
    fps: FrameRate | None = None,
    no_images: bool = False,
    no_video: bool = False,
    overwrite: bool = False,
    confidence: bool = False,
    pairs: PairMode = "consecutive",
    reference: Start | None = None,
    intensity_range: IntensityRange | None = None,
    channel: Annotated[int, at_least(0)] | None = None,
    bound: Length = DEFAULT_BOUND,
    summary: bool = False,
    vectors: Annotated[int, at_least(1)] | None = None,
    pixel_size: Length | None = None,
    style: Style = "colour",
    batch_size: Annotated[int, at_least(1)] | None = None,
    **flags: Any,
) -> None:
    """Write the optical flow of a video, a folder of frames, two images or many clips.

    Args:
        source: A video, a stack, a folder of frames, or the first image. For many clips, a folder
            that holds them at any depth, or a .txt file that lists them.
        frames: The images that follow the first, or further clips.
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
        format: The format of the flow files. png is KITTI's; npz is compact, and within 0.02 px;
            jpg is denseflow's, for action recognition; exr has Nuke's forward and backward vectors.
        backward: Also write the flow from frame 2 to frame 1.
        occlusion: Also write a mask that is white where frame 1 is not visible in frame 2.
        warped: Also write frame 2 warped back by the flow, which should look like frame 1.
        confidence: Also write each pixel's expected error, in pixels. TinyFlow, SEARAFT and MEMFOF
            predict it. For other models it is derived from the backward flow.
        warm_start: Start RAFT or TinyFlow from the previous pair's flow, except at a scene cut.
        max_flow: The motion in pixels that gets full colour. By default it is chosen from the clip.
        fps: The true frame rate, for the index, the tables and the video. It replaces timestamps.
        no_images: Do not write a colour-coded image for each pair.
        no_video: Do not write an MP4.
        overwrite: Delete what an earlier job wrote to --output and start again. An interrupted job
            with the same settings is still resumed.
        pairs: Which frames pair up: each with the next; disjoint pairs (0 and 1, 2 and 3), as in
            PIV; or one reference frame with each of the others.
        reference: The reference frame's number. By default it is the first that is used.
        intensity_range: The stored values that become black and white, or auto to measure them on
            the whole clip. Float, signed and 32-bit data always take auto.
        channel: Use only this channel, counted from 0.
        bound: The longest motion that --format jpg can store, in pixels.
        summary: Write summary.csv, with each pair's dominant motion and its speeds.
        vectors: Write a CSV file for each pair, with a vector for every square of this many pixels.
        pixel_size: The side of a pixel, in the unit that the CSV files are to have.
        style: Draw the flow as colours, or as arrows over the frame.
        batch_size: How many pairs go through the model at once. By default 1, or on a GPU up to 8
            for a built-in model.
    """
    arguments = locals()
    options = Options(**{field.name: arguments[field.name] for field in fields(Options)})
    if output and output.suffix.lower() in (".mp4", *FORMATS) and not output.is_dir():
        raise UserError(f"--output {output}: name a folder, which gets the flow and flow.mp4")
    model_flags = {
        "model": model,
        "weights": weights,
        "inference_scale": inference_scale,
        "memory_budget": memory_budget,
    }
    flags |= {flag: value for flag, value in model_flags.items() if value is not None}
    inputs = (source, *frames)
    with process_group(independent=True) as world:
        if collection := find_collection(inputs, output):
            root = output or Path("work", f"{collection.name}-flow")
            _run_many(collection, root, options, flags, world)
        else:
            _run_one(inputs, output or default_output(source, "flow"), options, flags, world)


def _run_one(
    inputs: tuple[Path, ...], root: Path, options: Options, flags: dict[str, Any], world: World
) -> None:
    clip = open_source(inputs, options.fps, options.pairs == "disjoint")
    pairing = choose_pairs(clip, options)
    if options.warm_start and world.size > 1:
        raise UserError("--warm_start: each pair needs the one before, so use a single process")

    # A job goes on with the weights that it began with, even if the default has changed since.
    if uses_packaged_weights(flags) and (older := superseded_weights(root)):
        as_before: dict[str, Any] = flags | {"pretrained_name": older}
        if not options.overwrite or resumes_earlier_job(
            plan_job(inputs, clip, pairing, FlowEstimator(**as_before), root, options)[1], root
        ):
            notice(f"Keeping the weights that this folder's job began with: {older}")
            flags = as_before
    estimator = _load_estimator(flags, options)
    job, index = plan_job(inputs, clip, pairing, estimator, root, options, world.rank)
    run_job(job, index, options.overwrite, world)
    show_result(f"Results are in {root}")
    if "video" in index.outputs:
        show_result(f"To watch it, open {job.folder.location('video')}")


def _run_many(
    collection: Collection, root: Path, options: Options, flags: dict[str, Any], world: World
) -> None:
    options.outputs(num_pairs=2)  # A mistake in the flags is not a fault of every clip.
    check_output(root)
    estimator = _load_estimator(flags, options)

    def run_clip(path: Path, folder: Path) -> Index:
        clip = open_source([path], options.fps, options.pairs == "disjoint")
        job, index = plan_job([path], clip, choose_pairs(clip, options), estimator, folder, options)
        return run_job(replace(job, announces_eta=False), index, options.overwrite, World())

    if options.format in BULKY_FORMATS:
        notice(COMPACT_ADVICE)
    with locked_output(root) if world.is_main_process else nullcontext():
        run_collection(collection, root, run_clip, world)


def _load_estimator(flags: dict[str, Any], options: Options) -> FlowEstimator:
    estimator = FlowEstimator(quiet=False, **flags)
    if options.warm_start and not estimator.supports_warm_start:
        used = estimator.predictor.settings["model"]
        raise UserError(f"--warm_start: {used} takes no initial flow; RAFT and TinyFlow do")
    return estimator
