"""Files and folders at a URL, on any file system that fsspec supports."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.errors import UserError

#: Protocols on which an upload is atomic, and folders need not be created.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci"}


class RemoteError(UserError):
    """A remote file system has failed. A later attempt may succeed."""


class Remote:
    """A file or folder at a URL. Errors name it by `flag`. Creating one makes no network call."""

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
        """The last part of the path, made safe for use as a local file name."""
        last = re.split(r"[?#]|::\w+://", self.url)[0].rstrip("/").rpartition("/")[2]
        return re.sub(r"^\.|[^\w.@+-]", "_", last)[-200:] or "file"

    def info(self) -> dict[str, Any] | None:
        """Return fsspec's details, such as `type` ("file" or "directory"), or None if absent."""
        with self._file_system() as (fs, path), _ignoring_missing():
            fs.invalidate_cache()
            return dict(fs.info(path))
        return None

    def sizes(self, enters: Callable[[str], bool] = lambda name: False) -> dict[str, int]:
        """Return file sizes by relative name, including the subfolders that `enters` accepts."""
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

    def read_head(self, length: int) -> bytes:
        with self._file_system() as (fs, path), fs.open(path, "rb") as file:
            return bytes(file.read(length))

    def download(self, target: Path) -> None:
        with self._file_system() as (fs, path):
            target.parent.mkdir(parents=True, exist_ok=True)
            fs.get_file(path, str(target))

    def upload(self, source: Path, twin: "Remote | None" = None) -> None:
        """Upload a file atomically, or copy `twin`, an identical remote file, if given."""
        with self._file_system() as (fs, path):
            if self._is_object_store:  # a rename would need more permissions
                _put(fs, source, twin, path)
                return
            folder, _, name = path.rpartition("/")
            partial = f"{folder}/.{name}.partial"
            fs.makedirs(folder, exist_ok=True)
            _put(fs, source, twin, partial)
            fs.mv(partial, path)

    def move_to(self, target: "Remote") -> None:
        with self._file_system() as (fs, path):
            if not self._is_object_store:
                fs.makedirs(target._path().rpartition("/")[0], exist_ok=True)
            fs.mv(path, target._path())

    def remove(self) -> None:
        with self._file_system() as (fs, path), suppress(FileNotFoundError):
            fs.rm_file(path)

    def is_local_folder(self, local: Path) -> bool:
        """Return whether this is a file:// URL that points to the folder `local`."""
        is_local = self.url.startswith(("file:", "local:"))
        return is_local and Path(self._path()).resolve() == local.resolve()

    def _entries(self) -> list[tuple[str, dict[str, Any]]]:
        with self._file_system() as (fs, path), _ignoring_missing():
            fs.invalidate_cache()
            # Some stores list a folder's own marker among its files.
            listed = [(e["name"].rstrip("/"), e) for e in fs.ls(path, detail=True)]
            named = [(n.rpartition("/")[2], e) for n, e in listed if n != path.rstrip("/")]
            return [(name, e) for name, e in named if re.fullmatch(r"[^.\\:][^\\]*", name)]
        return []

    def _path(self) -> str:
        with self._file_system() as (_, path):
            return path

    @contextmanager
    def _file_system(self) -> Iterator[tuple[Any, str]]:
        import fsspec

        try:
            yield fsspec.core.url_to_fs(self.url)  # fsspec caches the connection
        except UserError:
            raise
        except Exception as error:  # each file system has its own exception types
            cause = getattr(error, "strerror", None) or " ".join(str(error).split())
            if status := getattr(error, "status", None):
                cause = f"the server answered {status} {getattr(error, 'message', '')}".strip()
            raise RemoteError(f"{self}: {cause or type(error).__name__!s:.300}") from None


def _put(fs: Any, source: Path, twin: Remote | None, path: str) -> None:
    """Write `source` to the remote `path`, by a remote copy of the identical `twin` if possible."""
    if twin:
        with suppress(NotImplementedError, FileNotFoundError, PermissionError):
            fs.cp_file(twin._path(), path)
            return
    fs.put_file(str(source), path)


@contextmanager
def _ignoring_missing() -> Iterator[None]:
    """Suppress FileNotFoundError, unless fsspec has raised it for some other HTTP failure."""
    try:
        yield
    except FileNotFoundError as error:
        cause = error.__cause__
        is_http = type(cause).__module__.startswith("aiohttp")
        if cause and is_http and getattr(cause, "status", None) not in (404, 410):
            raise cause from None
