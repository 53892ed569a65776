"""Files and folders behind a URL, in any file system that fsspec speaks."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.errors import UserError

#: Where a file appears whole or not at all, and folders need not be made.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci"}


class RemoteError(UserError):
    """What a file system has answered. It may do better later."""


class Remote:
    """A file or a folder. Making one asks nothing of the network.

    Args:
        url: Where it is.
        flag: The one that named it, for errors.
    """

    def __init__(self, url: str, flag: str) -> None:
        import fsspec

        if re.search(r"://[^/@]*:[^/]*@", url):
            raise UserError(
                f"--{flag}: the run's records would show the password in this URL; give it "
                "through fsspec's configuration"
            )
        self.url, self._flag = url, flag
        protocols = re.findall(r"(?:^|::)([\w+.-]+)(?=:)", url)
        self._is_object_store = not _OBJECT_STORES.isdisjoint(protocols)
        try:
            for protocol in protocols:
                fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise UserError(f"{self}: {error}") from None

    def __str__(self) -> str:
        return f"--{self._flag} {self.url}"

    def __truediv__(self, name: str) -> "Remote":
        inner = copy.copy(self)
        inner.url = f"{self.url.removesuffix('/')}/{name}"
        return inner

    @property
    def name(self) -> str:
        """The last part of the path, fit to name a local file."""
        last = re.split(r"[?#]|::\w+://", self.url)[0].rstrip("/").rpartition("/")[2]
        return re.sub(r"^\.|[^\w.@+-]", "_", last)[-200:] or "file"

    def info(self) -> dict[str, Any] | None:
        """With its `type`, "file" or "directory"; None if nothing is there."""
        with self._opened() as (system, path), _unless_absent():
            system.invalidate_cache()
            return dict(system.info(path))
        return None

    def sizes(self, enters: Callable[[str], bool] = lambda name: False) -> dict[str, int]:
        """Of its files, and of those in the folders that it `enters`, by relative name."""
        found: dict[str, int] = {}
        for name, entry in self._entries():
            if entry["type"] != "directory":
                found[name] = entry["size"] or 0
            elif enters(name):
                inner = (self / name).sizes(lambda name: True)
                found |= {f"{name}/{each}": size for each, size in inner.items()}
        return found

    def names(self) -> list[str]:
        return [name for name, _ in self._entries()]

    def start(self, length: int) -> bytes:
        with self._opened() as (system, path), system.open(path, "rb") as file:
            return bytes(file.read(length))

    def download(self, target: Path) -> None:
        with self._opened() as (system, path):
            target.parent.mkdir(parents=True, exist_ok=True)
            system.get_file(path, str(target))

    def upload(self, source: Path, twin: "Remote | None" = None) -> None:
        """It takes its name once it is whole. `twin` is there already, with the same contents."""
        with self._opened() as (system, path):
            if self._is_object_store:  # where more steps would need more rights
                _put(system, source, twin, path)
                return
            folder, _, name = path.rpartition("/")
            partial = f"{folder}/.{name}.partial"
            system.makedirs(folder, exist_ok=True)
            _put(system, source, twin, partial)
            system.mv(partial, path)

    def move_to(self, target: "Remote") -> None:
        with self._opened() as (system, path):
            if not self._is_object_store:
                system.makedirs(target._path().rpartition("/")[0], exist_ok=True)
            system.mv(path, target._path())

    def remove(self) -> None:
        with self._opened() as (system, path), suppress(FileNotFoundError):
            system.rm_file(path)

    def is_folder(self, local: Path) -> bool:
        return self.url.startswith(("file:", "local:")) and (
            Path(self._path()).resolve() == local.resolve()
        )

    def _entries(self) -> list[tuple[str, dict[str, Any]]]:
        with self._opened() as (system, path), _unless_absent():
            system.invalidate_cache()
            # Some stores list a folder's own marker among its files.
            listed = [(e["name"].rstrip("/"), e) for e in system.ls(path, detail=True)]
            named = [(n.rpartition("/")[2], e) for n, e in listed if n != path.rstrip("/")]
            return [(name, e) for name, e in named if re.fullmatch(r"[^.\\:][^\\]*", name)]
        return []

    def _path(self) -> str:
        with self._opened() as (_, path):
            return path

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        import fsspec

        try:
            yield fsspec.core.url_to_fs(self.url)  # which keeps the connection for next time
        except UserError:
            raise
        except Exception as error:  # each file system has its own
            cause = getattr(error, "strerror", None) or " ".join(str(error).split())
            if status := getattr(error, "status", None):
                cause = f"the server answered {status} {getattr(error, 'message', '')}".strip()
            raise RemoteError(f"{self}: {cause or type(error).__name__!s:.300}") from None


def _put(system: Any, source: Path, twin: Remote | None, path: str) -> None:
    """Copy the twin within the file system if that is possible, and else send the file."""
    if twin:
        with suppress(NotImplementedError, FileNotFoundError, PermissionError):
            system.cp_file(twin._path(), path)
            return
    system.put_file(str(source), path)


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Suppress FileNotFoundError, but not where fsspec has put it for any failure of HTTP."""
    try:
        yield
    except FileNotFoundError as error:
        cause = error.__cause__
        is_http = type(cause).__module__.startswith("aiohttp")
        if cause and is_http and getattr(cause, "status", None) not in (404, 410):
            raise cause from None
