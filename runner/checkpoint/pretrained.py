"""Published weights: their description, and a cache that they are downloaded into."""

import hashlib
import http.client
import inspect
import sys
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import torch
from tqdm import tqdm

from runner.checkpoint.io import Checkpoint, read_checkpoint
from runner.components.lookup import name_for
from runner.components.registry import components, task_of
from runner.config.config import Config
from runner.config.instantiate import blamed
from runner.console import notice
from runner.errors import UserError, import_extra
from runner.storage.files import atomic_write, writing_to
from runner.storage.locks import Lock

_HUB = "hf://"
_SECONDS_OF_SILENCE = 30
_LARGEST_FILE = 16 * 2**30


@dataclass(frozen=True)
class Pretrained:
    """One entry of a model's class attribute `pretrained`, a dict whose first is the default.

    Args:
        url: Where the file is; on Hugging Face, hf://OWNER/MODEL/FILE. A Path is a file that
            comes with the model's package, and is read where it is.
        sha256: Its checksum, or at least the first eight hex digits of that. It may be empty for
            a file on Hugging Face.
        licence: A line that is shown whenever the weights are used.
        trained_on: The data behind them, in the labels that datasets give as `covers`.
        settings: Values for flags that the weights were trained with, such as a normalisation.
        facts: The task's, such as their classes.
    """

    url: str | Path
    sha256: str
    licence: str
    trained_on: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    facts: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if len(self.sha256) < 8 and (self.sha256 or not self.is_on_hub):
            raise ValueError("sha256 needs at least eight hex digits")

    @property
    def is_on_hub(self) -> bool:
        return str(self.url).startswith(_HUB)

    @property
    def path(self) -> Path:
        """In torch.hub's cache, where another library may have put it already."""
        if isinstance(self.url, Path):
            return self.url
        if self.is_on_hub:  # where nearly every file is called model.safetensors
            name = self.url.removeprefix(_HUB).replace("/", "--")
        else:
            name = PurePosixPath(urlsplit(self.url).path).name
        return Path(torch.hub.get_dir(), "checkpoints", name)


def fetch(weights: Pretrained) -> Path:
    path = weights.path
    if weights.is_on_hub and not path.exists():
        path = _from_hub(weights)
    is_packaged = isinstance(weights.url, Path)
    if is_packaged and not path.is_file():
        raise UserError(f"{path} is missing; install its package again")
    if not path.exists():
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with Lock(path.with_name(f".{path.name}.lock")):  # one process downloads for all
                if not path.exists():
                    _download(weights)
    with writing_to(path), path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    if not checksum.startswith(weights.sha256.lower()):
        cure = (
            "install its package again" if is_packaged else "delete it, and it is downloaded again"
        )
        raise UserError(f"{path} has the wrong checksum; {cure}")
    return path


def _from_hub(weights: Pretrained) -> Path:
    """Through the hub's own client, for its cache, mirrors and tokens."""
    hub = import_extra("huggingface_hub", "hub")
    owner, model, file = str(weights.url).removeprefix(_HUB).split("/", 2)
    try:
        return Path(hub.hf_hub_download(f"{owner}/{model}", file))
    except Exception as error:  # its own, and those of whichever HTTP library it has
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise UserError(
            f"the download failed ({cause:.200}). Get {file} of {owner}/{model} from Hugging Face "
            f"some other way, and save it as {weights.path}"
        ) from None


def _download(weights: Pretrained) -> None:
    notice(f"Downloading {weights.url}")
    with atomic_write(weights.path) as file:
        try:
            checksum = _copy(str(weights.url), file)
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


def chosen_weights(config: Config) -> tuple[str, Pretrained]:
    offered, model = offered_for(config), config["model"]
    if not offered:
        others = [
            name_for(c, None)
            for c in components("model")
            if _offered_by(c.factory) and task_of(c) in (None, config["task"])
        ]
        raise UserError(
            f"--pretrained: there are no published weights for --model {model}"
            + f"; there are for {', '.join(others)}" * bool(others)
        )
    name = config.options.pretrained_name or next(iter(offered))
    if name not in offered:
        raise UserError(f"--pretrained_name: {model} has {', '.join(offered)}, and not {name!r}")
    return name, offered[name]


def published_checkpoint(config: Config) -> Checkpoint:
    name, weights = chosen_weights(config)
    notice(f"Pretrained weights of {config['model']}: {name}. Licence: {weights.licence}")
    try:
        path = fetch(weights)
    except UserError as error:
        raise UserError(f"--pretrained: {error}") from None
    # The hub's files are all called alike.
    entry: dict[str, Any] = {"weights": weights.url if weights.is_on_hub else path.name}
    entry |= {"covers": list(weights.trained_on)} if weights.trained_on else {}
    tensors = read_checkpoint(path, "pretrained").weights
    return Checkpoint("pretrained", path, tensors, history=[entry], facts=dict(weights.facts))


def history_of(checkpoint: Checkpoint, config: Config) -> list[dict[str, Any]]:
    """The data behind any weights. A published file is known by its name, wherever it lies."""
    if checkpoint.config or checkpoint.history:
        return checkpoint.history
    entry: dict[str, Any] = {"weights": checkpoint.path.name}
    for weights in _offered_by(config.factories["model"]).values():
        is_same = weights.path.name == checkpoint.path.name and not weights.is_on_hub
        if is_same and weights.trained_on:
            entry["covers"] = list(weights.trained_on)
    return [entry]


def offered_for(config: Config) -> Mapping[str, Pretrained]:
    """If a function builds the model, its `pretrained` may be a function of its flags."""
    factory = config.factories["model"]
    offer = getattr(factory, "pretrained", None)
    if inspect.isclass(factory) or not callable(offer):
        return _offered_by(factory)
    try:
        return dict(offer(config.choice("model").parameters))
    except UserError as error:
        raise blamed(error, config, "model") from None


def _offered_by(factory: Any) -> Mapping[str, Pretrained]:
    offered = getattr(factory, "pretrained", None)
    entries = offered.items() if isinstance(offered, Mapping) else ()
    return {name: weights for name, weights in entries if isinstance(weights, Pretrained)}
