"""Doing a job in a folder that may hold an earlier one: going on from it, or replacing it."""

from contextlib import closing
from pathlib import Path
from typing import Any

from runner import UserError, notice, warn
from runner_flow.clips.estimates import as_bytes, bytes_per_pair
from runner_flow.clips.index import Index, read_index
from runner_flow.clips.job import Job
from runner_flow.clips.output_dir import KINDS, PER_PAIR, Folder, is_written
from runner_flow.progress import how_many


def carry_out(job: Job, index: Index, overwrite: bool) -> None:
    """Whatever can be refused is refused before anything is deleted."""
    folder = job.folder
    earlier = read_index(folder.root)
    theirs = Folder(folder.root, earlier.settings["format"], (1, 1)) if earlier else folder
    _keep_apart(index, earlier, folder, theirs)
    goes_on = earlier is not None and _can_go_on(index, earlier, theirs, overwrite)
    if earlier and goes_on and _is_done(job, index, earlier):
        notice("This job was finished earlier")
    else:
        present = theirs.files(earlier.written, earlier.names) if earlier else ()
        _announce(job, index, sum(path.stat().st_size for path in present), goes_on)
        if earlier and goes_on:
            _inherit(folder, index, earlier)
        elif earlier:
            earlier.complete = False
            earlier.write(folder.root)
            theirs.remove(earlier.written, earlier.names)
        _work(job, index)
    if not folder.keeps_flow:
        folder.remove(["flow"], index.names)


def _keep_apart(index: Index, earlier: Index | None, folder: Folder, theirs: Folder) -> None:
    """From the frames, which would be mixed with results or deleted, and from others' files."""
    known = {theirs.place(kind) for kind in earlier.written} if earlier else set()
    places = {folder.place(kind) for kind in index.outputs}
    touched = [place.resolve() for place in known | places]
    for path in (Path(name).resolve() for name in index.inputs):
        if path == folder.root.resolve() or any(map(path.is_relative_to, touched)):
            raise UserError(f"--output {folder.root}: it would mix with {path}; name another")
    foreign = [p for p in sorted(places - known) if p.is_file() or any(p.glob("*"))]
    if earlier:  # or a file under a new pair's name would pass for its result
        own = {*theirs.files(earlier.written, earlier.names)}
        foreign += [path for path in folder.files(index.outputs, index.names) if path not in own]
    if foreign:
        raise UserError(
            f"--output {folder.root}: it holds {foreign[0].relative_to(folder.root)}, which is not "
            "from an earlier job; name another folder"
        )


def _can_go_on(index: Index, earlier: Index, theirs: Folder, overwrite: bool) -> bool:
    """False if the earlier job is to be replaced, or has left nothing."""
    per_pair = [kind for kind in earlier.written if kind in PER_PAIR]
    begun = {
        name: fingerprint
        for name, fingerprint in earlier.fingerprints.items()
        if earlier.complete or any(theirs.files(per_pair, [name]))
    }
    cause = _difference(index, earlier, begun) if begun else None
    if cause and not overwrite:
        raise UserError(
            f"--output {theirs.root}: it holds flow made with {cause}; name another folder, or "
            "delete that with --overwrite"
        )
    return bool(begun) and not cause and not (overwrite and earlier.complete)


def _difference(index: Index, earlier: Index, begun: dict[str, str]) -> str | None:
    for flag, value in index.settings.items():
        if (was := earlier.settings.get(flag, value)) == value:
            continue
        if flag == "tile":
            return f"another --memory_budget ({_tiling(was)}, not {_tiling(value)})"
        return f"--{flag} {_typed(was)}, not {_typed(value)}"
    if earlier.weights.get("tensors_sha256") != index.weights["tensors_sha256"]:
        return f"other weights, from {earlier.weights.get('file') or 'no file'} as it was then"
    now = index.fingerprints
    for name, fingerprint in begun.items():
        if now.get(name) != fingerprint:
            return f"other frames, such as those of the pair {name}"
    return None


def _tiling(tile: Any) -> str:
    return f"tiles of {_typed(tile)}" if tile else "whole frames"


def _typed(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_done(job: Job, index: Index, earlier: Index) -> bool:
    if not earlier.complete or (earlier.drawing, earlier.names) != (index.drawing, index.names):
        return False
    kept = [kind for kind in index.outputs if kind != "flow" or job.folder.keeps_flow]
    expected = sum(len(index.pairs) if kind in PER_PAIR else 1 for kind in kept)
    return sum(map(is_written, job.folder.files(kept, index.names))) == expected


def _announce(job: Job, index: Index, used: int, goes_on: bool) -> None:
    pairs, (height, width), root = len(index.pairs), job.source.size, job.folder.root
    finished = pairs - len(job.lacking(job.kinds)) if goes_on else 0
    notice(
        f"{how_many(pairs, 'pair')} of {height}×{width} (height×width)"
        + f"; {finished:,} finished earlier" * bool(finished)
    )
    whole = pairs * bytes_per_pair(job.source.size, index.outputs, index.settings["format"])
    free = job.folder.free_bytes()
    if whole - used > free:
        raise UserError(
            f"the results would take about {as_bytes(whole - used)}, and the disk of {root} has "
            f"{as_bytes(free)} free; try --format png or none, --stride, --stop or --output"
        )
    notice(f"Disk: about {as_bytes(whole)} in {root}; {as_bytes(free)} free")


def _inherit(folder: Folder, index: Index, earlier: Index) -> None:
    index.max_flow = earlier.max_flow
    index.written = [kind for kind in KINDS if kind in (*earlier.written, *index.outputs)]
    if (earlier.names, earlier.drawing.get("fps")) != (index.names, index.drawing["fps"]):
        _drop_outdated(folder, index, ["video"])


def _drop_outdated(folder: Folder, index: Index, kinds: list[str]) -> None:
    own = [kind for kind in kinds if kind in index.written]
    lost = [k for k in own if k not in index.outputs and folder.place(k).exists()]
    folder.remove(own, index.names)
    index.written = [kind for kind in index.written if kind not in lost]
    if lost:
        warn(f"removed the earlier {', '.join(lost)}, which no longer fit")


def _work(job: Job, index: Index) -> None:
    folder = job.folder
    index.write(folder.root)
    draws, scale = "legend" in index.outputs, index.drawing["max_flow"]
    views = "pictures" in index.outputs, "video" in index.outputs
    if draws and scale:  # so the pictures need not wait for the last flow
        _take_scale(folder, index, scale)
        with closing(job.entries()) as entries:
            found = list(job.painter.painted(entries, scale, *views))
    else:
        found = job.estimate()
        scale = scale or job.colour_scale(found)
        _take_scale(folder, index, scale)
        if draws:
            job.draw(found, scale, *views)
    index.pairs = [entry | planned for entry, planned in zip(found, index.pairs, strict=False)]
    if draws:
        notice(f"Full colour stands for {scale:g} px; see {folder.place('legend')}")
    index.complete = True
    index.write(folder.root)
    if cuts := [entry["name"] for entry in found if entry["scene_cut"]]:
        warn(f"{how_many(len(cuts), 'pair')} may span a scene cut, the first being {cuts[0]}")


def _take_scale(folder: Folder, index: Index, scale: float) -> None:
    if scale != index.max_flow:
        _drop_outdated(folder, index, ["pictures", "video", "legend"])
    index.max_flow = scale
    index.write(folder.root)
