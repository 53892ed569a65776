"""Prepare a job's output folder: resume the earlier job there, replace it, or refuse."""

from pathlib import Path
from typing import Any

from runner import ImageReader, UserError, notice, pluralize, warn
from runner_flow.clips.estimates import BULKY_FORMATS, COMPACT_ADVICE, bytes_per_pair, format_bytes
from runner_flow.clips.index import Index, read_index
from runner_flow.clips.job import Job
from runner_flow.clips.output_dir import KINDS, PER_PAIR, OutputDir, is_written
from runner_flow.clips.sources import fit_reader
from runner_flow.models import TinyFlow

_LARGE_JOB_BYTES = 500_000_000
#: The outputs that are outdated when one of the index's `drawing` flags changes.
_DEPENDS_ON = {
    "fps": ["video", "summary", "vectors"],
    "style": ["video", "pictures"],
    "pixel_size": ["summary", "vectors"],
    "vectors": ["vectors"],
}


def prepare_folder(job: Job, index: Index, overwrite: bool) -> bool:
    """Make the output folder ready for a job, and return whether there is work left to do.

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
        return False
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
    index.write(folder.root)
    return True


def choose_intensity_range(job: Job, index: Index) -> None:
    """Give the job's source one intensity range, if it needs one, and record that in the index.

    A job that goes on keeps its range, even if frames were added since.
    """
    earlier = None if job.options.overwrite else read_index(job.folder.root)
    if (
        earlier
        and earlier.settings["measured_range"]
        and all(earlier.settings[f] == index.settings[f] for f in ("intensity_range", "channel"))
        and earlier.fingerprints.get(index.names[0]) == index.pairs[0]["fingerprint"]
    ):
        low, high, value_type = earlier.settings["measured_range"]
        job.source.reader = ImageReader((low, high), job.source.reader.channel, value_type)
    index.settings["measured_range"] = fit_reader(job.source)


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
        if flag == "measured_range":
            return "another intensity range"
        if previous is None:
            return f"no --{flag}"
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
    if value is None:
        return "the default"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_done(job: Job, index: Index, earlier: Index) -> bool:
    """Return whether the earlier job already wrote everything that this one would."""
    if not earlier.complete or (earlier.drawing, earlier.names) != (index.drawing, index.names):
        return False
    kept = [kind for kind in index.outputs if kind != "flow" or job.folder.keeps_flow]
    per_pair = [kind for kind in kept if kind in PER_PAIR]
    single = (job.folder.location(kind) for kind in kept if kind not in PER_PAIR)
    return all(map(is_written, single)) and not job.unfinished_pairs(per_pair)


def _announce(job: Job, index: Index, used: int, resumes: bool) -> None:
    """Print the job's size and disk use, or raise UserError if the disk is too full."""
    pairs, (height, width), root = len(index.pairs), job.source.size, job.folder.root
    finished = pairs - len(job.unfinished_pairs(job.kinds)) if resumes else 0
    unit = "frame" if job.pairing.includes_last else "pair"
    message = f"{pluralize(pairs, unit)} of {height}×{width} (height×width)"
    if finished:
        message += f"; {finished:,} finished earlier"
    notice(message)
    file_format = job.options.format
    total = pairs * bytes_per_pair(job.source.size, index.outputs, file_format, job.options.vectors)
    free = job.folder.free_bytes()
    if total - used > free:
        raise UserError(
            f"the results would take about {format_bytes(total - used)}, and the disk of {root} "
            f"has {format_bytes(free)} free; try --format npz or none, --stride, --stop or --output"
        )
    notice(f"Disk: about {format_bytes(total)} in {root}; {format_bytes(free)} free")
    if total > _LARGE_JOB_BYTES and file_format in BULKY_FORMATS:
        notice(COMPACT_ADVICE)


def _adopt_earlier(folder: OutputDir, index: Index, earlier: Index) -> None:
    """Copy the earlier job's colour scale and output list to `index`; delete outdated files."""
    index.max_flow = earlier.max_flow
    folder.scales.add(earlier.scales)
    index.written = [kind for kind in KINDS if kind in (*earlier.written, *index.outputs)]
    outdated = ["video", "summary"] if earlier.names != index.names else []
    for flag, kinds in _DEPENDS_ON.items():
        if earlier.drawing.get(flag) != index.drawing.get(flag):
            outdated += kinds
    _remove_outdated(folder, index, list(dict.fromkeys(outdated)))


def _remove_outdated(folder: OutputDir, index: Index, kinds: list[str]) -> None:
    """Delete outputs of the given `kinds`, and warn about any that this job will not rewrite."""
    own = [kind for kind in kinds if kind in index.written]
    lost = [k for k in own if k not in index.outputs and folder.location(k).exists()]
    folder.remove(own, index.names)
    index.written = [kind for kind in index.written if kind not in lost]
    if lost:
        warn(f"removed the earlier {', '.join(lost)}, which no longer fit")


def set_scale(folder: OutputDir, index: Index, scale: float) -> None:
    """Save the colour scale in the index, and delete images and videos that used another scale."""
    if scale != index.max_flow:
        _remove_outdated(folder, index, ["pictures", "video", "legend"])
    index.max_flow = scale
    index.write(folder.root)
