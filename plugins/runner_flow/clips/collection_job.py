"""Run many clips: share them between processes, and report on each."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from runner import (
    ProgressBar,
    UserError,
    World,
    collect_warnings,
    list_folder,
    notice,
    pluralize,
    show_result,
    warn,
    write_table,
)
from runner_flow.clips.collection import Collection
from runner_flow.clips.index import NAME as INDEX_NAME
from runner_flow.clips.index import Index

REPORT = "clips.csv"
_COLUMNS = ("clip", "folder", "pairs", "scene_cuts", "error")


class _Outcome(NamedTuple):
    pairs: int | None
    scene_cuts: int | None
    error: str
    warnings: list[str]


def check_output(root: Path) -> None:
    """Raise UserError if a folder holds something that a collection's results would mix with."""
    if (root / INDEX_NAME).exists():
        raise UserError(f"--output {root}: it holds the flow of a single clip; name another folder")
    if (root / REPORT).is_file():
        with (root / REPORT).open("rb") as file:
            if file.readline(100).strip() != ",".join(_COLUMNS).encode():
                raise UserError(
                    f"--output {root}: it holds {REPORT}, which is not from an earlier job; name "
                    "another folder"
                )


def run_collection(
    collection: Collection, root: Path, run_clip: Callable[[Path, Path], Index], world: World
) -> None:
    """Call `run_clip(clip, folder)` for this process's share of the clips, and write clips.csv.

    Raises UserError at the end if any clip has failed.
    """
    clips = list(collection.clips)
    if len(set(world.gather(len(clips)))) > 1:
        raise UserError("the processes found different clips; they must all see the same files")
    notice(
        pluralize(len(clips), "clip") + (f", on {world.size} processes" if world.size > 1 else "")
    )
    # With the largest first, dealing them out in turn gives each process about equal work.
    order = sorted(range(len(clips)), key=lambda n: -_bytes_of(clips[n]))
    own = sorted(order[world.rank :: world.size])
    outcomes: dict[int, _Outcome] = {}
    with ProgressBar("Clips", len(own), unit="clip") as progress:
        for number in own:
            clip = clips[number]
            outcomes[number] = _attempt(run_clip, clip, root / collection.clips[clip])
            _show(clip, outcomes[number])
            progress.advance()
    for theirs in world.gather(outcomes)[1:]:
        outcomes |= theirs
        for number, outcome in theirs.items():
            _show(clips[number], outcome)
    if not world.is_main_process:
        return
    rows = [
        (str(clip), collection.clips[clip].as_posix(), *outcomes[number][:3])
        for number, clip in enumerate(clips)
    ]
    write_table(root / REPORT, [_COLUMNS, *rows])
    failed = sum(bool(outcome.error) for outcome in outcomes.values())
    if failed < len(clips):
        show_result(f"Results for {pluralize(len(clips) - failed, 'clip')} are in {root}")
    if failed:
        raise UserError(
            f"{failed:,} of {pluralize(len(clips), 'clip')} failed; see {root / REPORT}"
        )


def _attempt(run_clip: Callable[[Path, Path], Index], clip: Path, folder: Path) -> _Outcome:
    with collect_warnings() as warnings:
        try:
            pairs = run_clip(clip, folder).pairs
        except Exception as error:  # One clip must not stop the others, whatever is wrong with it.
            cause = str(error) if isinstance(error, UserError) else repr(error)
            return _Outcome(None, None, cause, warnings)
    count = sum(pair["frame1"] != pair["frame2"] for pair in pairs)  # EXR's last file is no pair.
    return _Outcome(count, sum(pair["scene_cut"] for pair in pairs), "", warnings)


def _show(clip: Path, outcome: _Outcome) -> None:
    for text in filter(None, (*outcome.warnings, outcome.error)):
        warn(text if str(clip) in text else f"{clip}: {text}")


def _bytes_of(clip: Path) -> int:
    """Measure a clip for sharing the work. A folder's frames count as 10 kB each."""
    if clip.is_dir():
        return 10_000 * len(list_folder(clip))
    return clip.stat().st_size if clip.is_file() else 0
