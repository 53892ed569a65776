"""`runner flow`: the flow of a pair of pictures, a folder of frames or a video."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from runner import UserError, between, notice, warn
from runner_flow.clips import request
from runner_flow.clips.costs import as_bytes, bytes_per_pair
from runner_flow.clips.folder import Folder
from runner_flow.clips.job import Job
from runner_flow.clips.sources import open_source
from runner_flow.datasets.video import Start, Stop, Stride, frame_numbers
from runner_flow.drawing import Length
from runner_flow.estimator import FlowEstimator
from runner_flow.fitting import Budget, Scale
from runner_flow.progress import how_many


def flow(
    source: Path,
    *frames: Path,
    output: Path | None = None,
    model: str | None = None,
    weights: Path | None = None,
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
        model: By default the one in --weights, or else RAFTSmall. Without --weights its published
            ones are downloaded. It takes a run's flags for the model, its weights and the
            hardware: --model_iterations, --pretrained_name, --devices, --fp16 and so on.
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
        warm_start: Start RAFT from the last pair's flow, except at a scene cut.
        max_flow: The motion in pixels that gets full colour. By default the clip's own.
        fps: The rate of a series of pictures, for the index's times and for the video.
        no_pictures: Write no picture for each pair.
        no_video: Write no MP4.
        overwrite: Delete what an earlier job wrote to --output, and start anew.
    """
    inputs = (source, *frames)
    clip = open_source(inputs, fps)
    numbers = frame_numbers(clip.length, start, stop, stride)
    name = source.resolve().name if source.is_dir() else source.stem
    folder = Folder(output or Path("work", f"{name}-flow"), format, clip.size)
    _keep_apart(inputs, folder)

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
        raise UserError(f"--warm_start: {used} takes no first guess; RAFT and RAFTSmall do")

    job = Job(clip, numbers, estimator, folder, kinds, warm_start)
    index = {"inputs": [str(path.absolute()) for path in inputs], **request.describe(job, format)}
    with folder.locked():
        earlier = folder.read_index()
        if earlier and not overwrite and (cause := request.difference(earlier, index, job)):
            raise UserError(
                f"--output {folder.root}: it holds flow made with {cause}; name another folder, "
                "or delete that with --overwrite"
            )
        earlier = {} if overwrite else earlier or {}
        if _is_done(job, earlier, views, max_flow):
            notice("This job was finished earlier")
        else:
            _announce(job, bytes_per_pair(clip.size, [*kinds, *views], format), overwrite)
            _carry_out(job, index | {"max_flow_given": bool(max_flow)}, earlier, views, max_flow)
        folder.remove_scratch()
    notice(f"Results are in {folder.root}" + f"; play {folder.video}" * ("video" in views))


def _keep_apart(inputs: Sequence[Path], folder: Folder) -> None:
    """Or results would be read as frames, and frames deleted as results."""
    own = [path.resolve() for path in folder.own_paths()]
    for path in inputs:
        place = path.resolve()
        if place == folder.root.resolve() or any(map(place.is_relative_to, own)):
            raise UserError(f"--output {folder.root}: it would mix with {path}; name another")


def _is_done(job: Job, earlier: dict[str, Any], views: list[str], scale: float | None) -> bool:
    if not earlier.get("complete") or earlier["source"]["frames"] != len(job.numbers):
        return False
    if scale != (earlier.get("max_flow") if earlier.get("max_flow_given") else None):
        return False
    kept = [kind for kind in job.kinds if kind != "flow" or job.folder.keeps_flow]
    lacks_video = "video" in views and not job.folder.video.exists()
    return not (lacks_video or job.lacking([*kept, *{"pictures"} & {*views}]))


def _announce(job: Job, per_pair: int, starts_anew: bool) -> None:
    pairs, (height, width) = len(job.numbers) - 1, job.source.size
    finished = 0 if starts_anew else pairs - len(job.lacking(job.kinds))
    notice(
        f"{how_many(pairs, 'pair')} of {height}×{width} (height×width)"
        + f"; {finished:,} finished earlier" * bool(finished)
    )
    used, free = job.folder.used_bytes(), job.folder.free_bytes()
    needed = max(pairs * per_pair - used, 0)
    if needed > free:
        raise UserError(
            f"the results would take about {as_bytes(needed)}, and the disk of {job.folder.root} "
            f"has {as_bytes(free)} free; try --format png or none, --stride, --stop or --output"
        )
    notice(f"Disk: about {as_bytes(pairs * per_pair)} in {job.folder.root}; {as_bytes(free)} free")


def _carry_out(
    job: Job, index: dict[str, Any], earlier: dict[str, Any], views: list[str], scale: float | None
) -> None:
    folder, drawn_in = job.folder, earlier.get("max_flow")
    if not earlier:
        folder.remove(*folder.own_paths())  # the index last, so that the rest stays known as ours
    elif earlier["source"]["frames"] != len(job.numbers):
        folder.remove(folder.video)
    folder.write_index(index | {"max_flow": drawn_in, "complete": False})
    entries = job.estimate()
    scale = scale or job.colour_scale(entries)
    if scale != drawn_in:
        folder.remove(folder.root / "pictures", folder.video, folder.legend)
    index |= {"max_flow": scale, "complete": False, "pairs": entries}
    folder.write_index(index)
    if views:
        job.draw(entries, scale, "pictures" in views, "video" in views)
        notice(f"Full colour stands for {scale:g} px; see {folder.legend}")
    folder.write_index(index | {"complete": True})
    if cuts := [entry["name"] for entry in entries if entry["scene_cut"]]:
        warn(f"{how_many(len(cuts), 'pair')} may span a scene cut, the first being {cuts[0]}")
