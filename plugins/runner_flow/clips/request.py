"""What a job's results depend on, and whether earlier results can be gone on from."""

from collections.abc import Mapping
from typing import Any

from runner_flow.clips.job import Job
from runner_flow.clips.sources import file_digest

_UNITS = "pixels of the upright frame, from frame1 to frame2: u to the right, then v down"


def describe(job: Job, file_format: str) -> dict[str, Any]:
    """The index, but for its pairs."""
    predictor, numbers = job.estimator.predictor, job.numbers
    file = predictor.weights_file
    own = {"start": numbers.start, "stride": numbers.step, "format": file_format}
    return {
        "source": {
            "height": job.source.size[0],
            "width": job.source.size[1],
            "frames": len(numbers),
            "fingerprint": job.source.fingerprint(numbers),
        },
        "settings": predictor.settings | own | {"warm_start": job.warm_start},
        "weights": {
            "file": file and str(file.absolute()),
            "file_sha256": file and file_digest(file),
            "tensors_sha256": predictor.weights_sha256,
        },
        "units": _UNITS,
        "time_units": "seconds",
    }


def difference(earlier: Mapping[str, Any], now: Mapping[str, Any], job: Job) -> str | None:
    """Why the two cannot share a folder. A job may go further through the same frames."""
    source, settings, weights = (
        part if isinstance(part := earlier.get(key), Mapping) else {}
        for key in ("source", "settings", "weights")
    )
    for flag, value in now["settings"].items():
        if settings.get(flag, value) != value:
            return f"--{flag} {_typed(settings[flag])}, not {_typed(value)}"
    if weights.get("tensors_sha256") != now["weights"]["tensors_sha256"]:
        return f"other weights ({weights.get('file')} as it was then)"
    frames = source.get("frames")
    if type(frames) is not int or not settings:
        return "settings that its index.json no longer tells"
    if frames == len(job.numbers):
        fingerprint = now["source"]["fingerprint"]
    else:
        fingerprint = job.source.fingerprint(job.numbers[:frames])
    if frames > len(job.numbers):
        return f"{frames:,} frames, not {len(job.numbers):,}"
    return None if source.get("fingerprint") == fingerprint else "other frames"


def _typed(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
