"""Run a job from start to end: the flow, then its tables, images and video, and the index."""

import math
from contextlib import ExitStack, closing, nullcontext

from runner import (
    UserError,
    World,
    collect_warnings,
    locked_output,
    notice,
    pluralize,
    warn,
    write_image,
)
from runner_flow.clips.index import Index, read_index
from runner_flow.clips.job import Job
from runner_flow.clips.rendering import Entry
from runner_flow.clips.resume import prepare_folder, set_scale
from runner_flow.clips.tables import write_summary, write_vectors
from runner_flow.viz.drawing import legend
from runner_flow.viz.errors import confidence_legend


def run_job(job: Job, index: Index, overwrite: bool, world: World) -> Index:
    """Run a `runner flow` job, resuming or replacing any earlier job in its output folder.

    The processes share the pairs. Only the main one changes the index, and gets the final one back.
    """
    folder = job.folder
    world.barrier()  # All have read the earlier index by now.
    with locked_output(folder.root) if world.is_main_process else nullcontext():
        has_work = world.is_main_process and prepare_folder(job, index, overwrite)
        if world.gather(has_work)[0]:
            entries = _estimate_and_draw(job, index, world)
            if world.is_main_process:
                _finish(job, index, entries)
        elif world.is_main_process:
            index = read_index(folder.root) or index
        if world.is_main_process:
            folder.scales.clear()
            if not folder.keeps_flow:
                folder.remove(["flow"], index.names)
    return index


def _estimate_and_draw(job: Job, index: Index, world: World) -> list[Entry]:
    """Write the flow, the images and the video, and return the index.json entries of all pairs."""
    scale = index.drawing["max_flow"]
    images, video = "pictures" in index.outputs, "video" in index.outputs
    if (images or video) and scale and world.size == 1:
        # The scale is known, so each pair is drawn as soon as it is estimated.
        set_scale(job.folder, index, scale)
        with closing(job.entries(job.positions)) as estimated:
            entries = list(job.render(estimated, job.positions, scale, images, video))
        job.check_count(len(entries))
        return entries

    # The main process's batch size, since a smaller GPU may have lowered another's.
    share = _share(job.positions, world.gather(job.parallelism.batch_size)[0], world)
    own, entries = _estimate_shared(job, share, world)
    if world.is_main_process:
        set_scale(job.folder, index, scale or job.colour_scale(entries))
    scale = world.gather(index.max_flow)[0]
    assert scale
    if images and world.size > 1:
        job.draw(own, share, scale, True, False)
        world.barrier()
    if world.is_main_process and (video or (images and world.size == 1)):
        job.draw(entries, job.positions, scale, images, video)
    return entries


def _estimate_shared(job: Job, share: range, world: World) -> tuple[list[Entry], list[Entry]]:
    """Estimate this process's share of the pairs. Return its entries, and those of all."""
    with ExitStack() as stack:
        warnings = [] if world.is_main_process else stack.enter_context(collect_warnings())
        own = list(job.entries(share))
    entries = []
    for theirs, their_warnings in world.gather((own, warnings)):
        entries += theirs
        for warning in their_warnings:
            warn(warning)
    job.check_count(len(entries))
    if world.size > 1 and {*job.unfinished_pairs(job.kinds)} & {e["name"] for e in entries}:
        raise UserError(f"{job.folder.root} lacks some processes' files; they must all share it")
    return own, entries


def _share(positions: range, batch_size: int, world: World) -> range:
    """Return this process's pairs: consecutive ones, in the batches that one process would run."""
    batches = math.ceil(len(positions) / batch_size)
    start, stop = (batches * rank // world.size for rank in (world.rank, world.rank + 1))
    return positions[start * batch_size : stop * batch_size]


def _finish(job: Job, index: Index, entries: list[Entry]) -> None:
    """Write the legends and the tables, and mark the index as complete."""
    folder, pixel_size = job.folder, index.drawing.get("pixel_size", 1)
    if "confidence_legend" in index.outputs:
        write_image(folder.location("confidence_legend"), confidence_legend())
    if "legend" in index.outputs and index.max_flow:
        write_image(folder.location("legend"), legend(index.max_flow))
        notice(f"Full colour stands for {index.max_flow:g} px; see {folder.location('legend')}")
    if "summary" in index.outputs:
        write_summary(folder, entries[:-1] if job.pairing.includes_last else entries, pixel_size)
    if "vectors" in index.outputs:
        write_vectors(folder, entries, index.drawing["vectors"], pixel_size)
    index.pairs = [entry | planned for entry, planned in zip(entries, index.pairs, strict=False)]
    scales = folder.scales.read()
    for pair in index.pairs:
        if pair["name"] in scales:
            pair["max_flow"] = scales[pair["name"]]
    index.complete = True
    index.write(folder.root)
    if cuts := [entry["name"] for entry in entries if entry["scene_cut"]]:
        warn(f"{pluralize(len(cuts), 'pair')} may span a scene cut, the first being {cuts[0]}")
