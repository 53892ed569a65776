"""`--pretrained`: a model's published weights, and the cache that they are downloaded into."""

import hashlib
import http.client
import inspect
import sys
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import torch
from tqdm import tqdm

from runner.checkpoint.io import Checkpoint, read_checkpoint
from runner.components.lookup import name_for
from runner.components.registry import components, task_of
from runner.config.config import Config
from runner.config.instantiate import errors_of_slot
from runner.console import notice
from runner.errors import UserError, error_context, import_extra
from runner.hooks import ModelHooks, hooks_of
from runner.storage.files import atomic_write, writing_to
from runner.storage.locks import Lock

_HUB = "hf://"
_TIMEOUT_SECONDS = 30
_MAX_FILE_SIZE = 16 * 2**30


@dataclass(frozen=True)
class Pretrained:
    """A file of published weights. A model lists these in its class attribute `pretrained`.

    Args:
        url: Where the file is; on Hugging Face, hf://OWNER/MODEL/FILE or
            hf://OWNER/MODEL@REVISION/FILE. A Path is a file that comes with the model's package,
            and is read where it is.
        sha256: Its checksum, or at least the first eight hex digits of that. It may be empty for
            a file on Hugging Face.
        licence: A line that is shown whenever the weights are used.
        trained_on: The training data, as the labels that datasets give in `covers`.
        settings: Values for flags that the weights were trained with, such as a normalisation.
        facts: Dataset metadata, such as the classes.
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
        """Whether the file is on Hugging Face."""
        return str(self.url).startswith(_HUB)

    @property
    def path(self) -> Path:
        """The file's path in torch.hub's cache, where another library may have put it already."""
        if isinstance(self.url, Path):
            return self.url
        if self.is_on_hub:  # on the hub, nearly every file is called model.safetensors
            name = self.url.removeprefix(_HUB).replace("/", "--")
        else:
            name = PurePosixPath(urlsplit(self.url).path).name
        return Path(torch.hub.get_dir(), "checkpoints", name)


def fetch(weights: Pretrained) -> Path:
    """Return the path of the weights, after downloading them if needed and checking the hash."""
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
        fix = "install its package again" if is_packaged else "delete it to download it again"
        raise UserError(f"{path} has the wrong checksum; {fix}")
    return path


def _from_hub(weights: Pretrained) -> Path:
    """Download through Hugging Face's own client, to use its cache, mirrors and tokens."""
    hub = import_extra("huggingface_hub", "hub")
    owner, model, file = str(weights.url).removeprefix(_HUB).split("/", 2)
    name, _, revision = model.partition("@")
    pinned = {"revision": revision} if revision else {}
    try:
        return Path(hub.hf_hub_download(f"{owner}/{name}", file, **pinned))
    except Exception as error:  # the hub client and its HTTP library raise many types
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
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        length = response.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() else None
        with tqdm(total=total, unit="B", unit_scale=True, disable=not sys.stderr.isatty()) as bar:
            while block := response.read(2**16):
                if max(total or 0, file.tell()) > _MAX_FILE_SIZE:
                    raise OSError(f"it is over the limit of {_MAX_FILE_SIZE // 2**30} GiB")
                digest.update(block)
                file.write(block)
                bar.update(len(block))
    if total and file.tell() < total:
        raise OSError(f"it broke off after {file.tell():,} of {total:,} bytes")
    return digest.hexdigest()


def chosen_weights(config: Config) -> tuple[str, Pretrained]:
    """Return the name and the `Pretrained` entry of the weights that `--pretrained` selects."""
    available, model = published_weights_of(config), config["model"]
    if not available:
        others = [
            name_for(c, None)
            for c in components("model")
            if _listed_by(c.factory) and task_of(c) in (None, config["task"])
        ]
        advice = f"; there are for {', '.join(others)}" if others else ""
        raise UserError(
            f"{config.flag('pretrained')}: there are no published weights for "
            f"{config.flag('model')} {model}{advice}"
        )
    name = config.options.pretrained_name or next(iter(available))
    if name not in available:
        raise UserError(f"--pretrained_name: {model} has {', '.join(available)}, and not {name!r}")
    return name, available[name]


def published_checkpoint(config: Config) -> Checkpoint:
    """Fetch the weights that `--pretrained` selects, and return them as a `Checkpoint`."""
    name, weights = chosen_weights(config)
    notice(f"Pretrained weights of {config['model']}: {name}. Licence: {weights.licence}")
    flag = config.flag("pretrained")
    with error_context(flag):
        path = fetch(weights)
    # Record a hub file by its URL, since their file names are all alike.
    entry: dict[str, Any] = {"weights": weights.url if weights.is_on_hub else path.name}
    if weights.trained_on:
        entry["covers"] = list(weights.trained_on)
    read = read_checkpoint(path, flag[2:])
    bare = Checkpoint(flag[2:], path, read.weights, hyper_parameters=read.hyper_parameters)
    return replace(bare, history=[entry], facts=dict(weights.facts))


def history_of(checkpoint: Checkpoint, config: Config) -> list[dict[str, Any]]:
    """Return a checkpoint's training-data history. Published weights are matched by file name."""
    if checkpoint.config or checkpoint.history:
        return checkpoint.history
    entry: dict[str, Any] = {"weights": checkpoint.path.name}
    for weights in _listed_by(config.factories["model"]).values():
        is_same = weights.path.name == checkpoint.path.name and not weights.is_on_hub
        if is_same and weights.trained_on:
            entry["covers"] = list(weights.trained_on)
    return [entry]


def published_weights_of(config: Config) -> Mapping[str, Pretrained]:
    """Return the published weights of the run's model, by name."""
    factory = config.factories["model"]
    hooks = hooks_of(factory, ModelHooks)
    hook = hooks.pretrained_for or hooks.pretrained
    if inspect.isclass(factory):  # A subclass's own `pretrained` overrides its parent's hook.
        own = (vars(base) for base in factory.__mro__)
        names = {"pretrained", "pretrained_for"}
        latest: Mapping[str, Any] = next((each for each in own if each.keys() & names), {})
        hook = hooks.pretrained_for if "pretrained_for" in latest else None
    if not callable(hook):
        return _listed_by(factory)
    with errors_of_slot(config, "model"):
        return dict(hook(config.choice("model").parameters))


def _listed_by(factory: Any) -> Mapping[str, Pretrained]:
    available = hooks_of(factory, ModelHooks).pretrained
    entries = available.items() if isinstance(available, Mapping) else ()
    return {name: weights for name, weights in entries if isinstance(weights, Pretrained)}
