"""Run a job in its output folder, resuming or replacing an earlier job there."""

from contextlib import closing
from pathlib import Path
from typing import Any

from runner import UserError, notice, pluralize, warn, write_image
from runner_flow.clips.estimates import bytes_per_pair, format_bytes
from runner_flow.clips.index import Index, read_index
from runner_flow.clips.job import Job
from runner_flow.clips.output_dir import KINDS, PER_PAIR, OutputDir, is_written
from runner_flow.models import TinyFlow
from runner_flow.viz.errors import confidence_legend


def run_job(job: Job, index: Index, overwrite: bool) -> None:
    """Run a `runner flow` job, resuming or replacing any earlier job in its output folder.

    All checks that can refuse the job run before any file is deleted.
    """
    folder = job.folder
    earlier = read_index(folder.root)
    earlier_folder = folder
    if earlier:  # The earlier job's flow files may have another format.
        earlier_folder = OutputDir(folder.root, earlier.settings["format"], (1, 1))
    _check_no_conflicts(index, earlier, folder, earlier_folder)
    resumes = earlier is not None and _should_resume(index, earlier, earlier_folder, overwrite)
    if earlier and resumes and _is_done(job, index, earlier):
        notice("This job was finished earlier")
    else:
        existing = earlier_folder.files(earlier.written, earlier.names) if earlier else ()
        _announce(job, index, sum(path.stat().st_size for path in existing), resumes)
        if not resumes:
            folder.scales.clear()
        if earlier and resumes:
            _adopt_earlier(folder, index, earlier)
        elif earlier:
            earlier.complete = False
            earlier.write(folder.root)
            earlier_folder.remove(earlier.written, earlier.names)
        _write_outputs(job, index)
    folder.scales.clear()
    if not folder.keeps_flow:
        folder.remove(["flow"], index.names)


def resumes_earlier_job(index: Index, root: Path) -> bool:
    """Tell whether a job with `--overwrite` would go on with the one in its folder."""
    earlier = read_index(root)
    if earlier is None:
        return False
    return _should_resume(index, earlier, OutputDir(root, earlier.settings["format"], (1, 1)), True)


def superseded_weights(root: Path) -> str | None:
    """Name the weights of the job in `root`, if they are packaged but no longer the default."""
    earlier = read_index(root)
    checksum = earlier and earlier.weights.get("file_sha256")
    _, *older = TinyFlow.pretrained.items()
    return next((name for name, weights in older if weights.sha256 == checksum), None)


def _check_no_conflicts(
    index: Index, earlier: Index | None, folder: OutputDir, earlier_folder: OutputDir
) -> None:
    """Raise UserError if the outputs would mix with input frames, or with files no job wrote."""
    known = {earlier_folder.location(kind) for kind in earlier.written} if earlier else set()
    locations = {folder.location(kind) for kind in index.outputs}
    touched = [location.resolve() for location in known | locations]
    for path in (Path(name).resolve() for name in index.inputs):
        if path == folder.root.resolve() or any(map(path.is_relative_to, touched)):
            raise UserError(f"--output {folder.root}: it would mix with {path}; name another")
    foreign = [p for p in sorted(locations - known) if p.is_file() or any(p.glob("*"))]
    if earlier:  # An unrelated file with a new pair's name would be mistaken for its result.
        own = {*earlier_folder.files(earlier.written, earlier.names)}
        foreign += [path for path in folder.files(index.outputs, index.names) if path not in own]
    if foreign:
        raise UserError(
            f"--output {folder.root}: it holds {foreign[0].relative_to(folder.root)}, which is not "
            "from an earlier job; name another folder"
        )


def _should_resume(
    index: Index, earlier: Index, earlier_folder: OutputDir, overwrite: bool
) -> bool:
    """Return whether to resume the earlier job.

    It is not resumed if it wrote nothing, or if `overwrite` replaces it. Raises UserError if its
    settings differ and `overwrite` is not set.
    """
    per_pair = [kind for kind in earlier.written if kind in PER_PAIR]
    started = {
        name: fingerprint
        for name, fingerprint in earlier.fingerprints.items()
        if earlier.complete or any(earlier_folder.files(per_pair, [name]))
    }
    cause = _difference(index, earlier, started) if started else None
    if cause and not overwrite:
        raise UserError(
            f"--output {earlier_folder.root}: it holds flow made with {cause}; name another "
            "folder, or delete that with --overwrite"
        )
    return bool(started) and not cause and not (overwrite and earlier.complete)


def _difference(index: Index, earlier: Index, started: dict[str, str]) -> str | None:
    """Describe the first difference that prevents resuming the earlier job, or return None."""
    for flag, value in index.settings.items():
        if (previous := earlier.settings.get(flag, value)) == value:
            continue
        if flag == "tile":
            change = f"{_format_tiling(previous)}, not {_format_tiling(value)}"
            return f"another --memory_budget ({change})"
        return f"--{flag} {_format_value(previous)}, not {_format_value(value)}"
    if earlier.weights.get("tensors_sha256") != index.weights["tensors_sha256"]:
        return f"other weights, from {earlier.weights.get('file') or 'no file'} as it was then"
    current = index.fingerprints
    for name, fingerprint in started.items():
        if current.get(name) != fingerprint:
            return f"other frames, such as those of the pair {name}"
    return None


def _format_tiling(tile: Any) -> str:
    return f"tiles of {_format_value(tile)}" if tile else "whole frames"


def _format_value(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_done(job: Job, index: Index, earlier: Index) -> bool:
    """Return whether the earlier job already wrote everything that this one would."""
    if not earlier.complete or (earlier.drawing, earlier.names) != (index.drawing, index.names):
        return False
    kept = [kind for kind in index.outputs if kind != "flow" or job.folder.keeps_flow]
    expected = sum(len(index.pairs) if kind in PER_PAIR else 1 for kind in kept)
    return sum(map(is_written, job.folder.files(kept, index.names))) == expected


def _announce(job: Job, index: Index, used: int, resumes: bool) -> None:
    """Print the job's size and disk use, or raise UserError if the disk is too full."""
    pairs, (height, width), root = len(index.pairs), job.source.size, job.folder.root
    finished = pairs - len(job.unfinished_pairs(job.kinds)) if resumes else 0
    message = f"{pluralize(pairs, 'pair')} of {height}×{width} (height×width)"
    if finished:
        message += f"; {finished:,} finished earlier"
    notice(message)
    total = pairs * bytes_per_pair(job.source.size, index.outputs, index.settings["format"])
    free = job.folder.free_bytes()
    if total - used > free:
        raise UserError(
            f"the results would take about {format_bytes(total - used)}, and the disk of {root} "
            f"has {format_bytes(free)} free; try --format png or none, --stride, --stop or --output"
        )
    notice(f"Disk: about {format_bytes(total)} in {root}; {format_bytes(free)} free")


def _adopt_earlier(folder: OutputDir, index: Index, earlier: Index) -> None:
    """Copy the earlier job's colour scale and output list to `index`; delete an outdated video."""
    index.max_flow = earlier.max_flow
    folder.scales.add(earlier.scales)
    index.written = [kind for kind in KINDS if kind in (*earlier.written, *index.outputs)]
    if (earlier.names, earlier.drawing.get("fps")) != (index.names, index.drawing["fps"]):
        _remove_outdated(folder, index, ["video"])


def _remove_outdated(folder: OutputDir, index: Index, kinds: list[str]) -> None:
    """Delete outputs of the given `kinds`, and warn about any that this job will not rewrite."""
    own = [kind for kind in kinds if kind in index.written]
    lost = [k for k in own if k not in index.outputs and folder.location(k).exists()]
    folder.remove(own, index.names)
    index.written = [kind for kind in index.written if kind not in lost]
    if lost:
        warn(f"removed the earlier {', '.join(lost)}, which no longer fit")


def _write_outputs(job: Job, index: Index) -> None:
    """Estimate the flow, render it, and mark the index as complete."""
    folder = job.folder
    index.write(folder.root)
    if "confidence_legend" in index.outputs:
        write_image(folder.location("confidence_legend"), confidence_legend())
    renders, scale = "legend" in index.outputs, index.drawing["max_flow"]
    visuals = "pictures" in index.outputs, "video" in index.outputs
    if renders and scale:  # the scale is known, so each pair is rendered as soon as it is estimated
        _set_scale(folder, index, scale)
        with closing(job.entries()) as entries:
            found = list(job.renderer.render(entries, scale, *visuals))
    else:
        found = job.estimate()
        scale = scale or job.colour_scale(found)
        _set_scale(folder, index, scale)
        if renders:
            job.draw(found, scale, *visuals)
    index.pairs = [entry | planned for entry, planned in zip(found, index.pairs, strict=False)]
    scales = folder.scales.read()
    for pair in index.pairs:
        if pair["name"] in scales:
            pair["max_flow"] = scales[pair["name"]]
    if renders:
        notice(f"Full colour stands for {scale:g} px; see {folder.location('legend')}")
    index.complete = True
    index.write(folder.root)
    if cuts := [entry["name"] for entry in found if entry["scene_cut"]]:
        warn(f"{pluralize(len(cuts), 'pair')} may span a scene cut, the first being {cuts[0]}")


def _set_scale(folder: OutputDir, index: Index, scale: float) -> None:
    """Save the colour scale in the index, and delete images and videos that used another scale."""
    if scale != index.max_flow:
        _remove_outdated(folder, index, ["pictures", "video", "legend"])
    index.max_flow = scale
    index.write(folder.root)
