"""Published weights: their description, and a cache that they are downloaded into."""

import hashlib
import http.client
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import urlsplit

import torch
from filelock import FileLock
from tqdm import tqdm

from runner.console import notice
from runner.errors import UserError
from runner.files import write_whole, writing_to

_SECONDS_OF_SILENCE = 30
_LARGEST_FILE = 16 * 2**30


@dataclass(frozen=True)
class Pretrained:
    """One entry of a model's class attribute `pretrained`, a dict whose first is the default.

    Args:
        url: Where the file is.
        sha256: Its checksum, or at least the first eight hex digits of that.
        licence: A line that is shown whenever the weights are used.
        trained_on: The data behind them, in the labels that datasets give as `covers`.
    """

    url: str
    sha256: str
    licence: str
    trained_on: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.sha256) < 8:
            raise ValueError("sha256 needs at least eight hex digits")

    @property
    def path(self) -> Path:
        """In torch.hub's cache, where another library may have put it already."""
        return Path(torch.hub.get_dir(), "checkpoints", PurePosixPath(urlsplit(self.url).path).name)


def fetch(weights: Pretrained) -> Path:
    path = weights.path
    if not path.exists():
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):  # one process downloads for all
                if not path.exists():
                    _download(weights)
    with writing_to(path), path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    if not checksum.startswith(weights.sha256.lower()):
        raise UserError(f"{path} has the wrong checksum; delete it, and it is downloaded again")
    return path


def _download(weights: Pretrained) -> None:
    notice(f"Downloading {weights.url}")
    with write_whole(weights.path) as file:
        try:
            checksum = _copy(weights.url, file)
            cause = "" if checksum.startswith(weights.sha256.lower()) else "the checksum is wrong"
        except (OSError, http.client.HTTPException) as error:
            cause = str(getattr(error, "reason", None) or error)
        if cause:
            raise UserError(
                f"the download failed ({cause}). Get {weights.url} some other way, and save it "
                f"as {weights.path}"
            )


def _copy(url: str, file: BinaryIO) -> str:
    digest = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=_SECONDS_OF_SILENCE) as response:
        length = response.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() else None
        with tqdm(total=total, unit="B", unit_scale=True, disable=not sys.stderr.isatty()) as bar:
            while block := response.read(2**16):
                if max(total or 0, file.tell()) > _LARGEST_FILE:
                    raise OSError(f"it is over the limit of {_LARGEST_FILE // 2**30} GiB")
                digest.update(block)
                file.write(block)
                bar.update(len(block))
    if total and file.tell() < total:
        raise OSError(f"it broke off after {file.tell():,} of {total:,} bytes")
    return digest.hexdigest()
