"""Operations on whole objects, for a folder and for any fsspec filesystem. Each is tried once, within a time limit."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem

from lightning_preempt._store.failures import VanishedError
from lightning_preempt._store.threads import with_timeout

Bytes = bytes | bytearray | memoryview

PAGE_ENTRIES = 1000


class Page(NamedTuple):
    """A part of a listing."""

    entries: dict[str, int]  # Sizes by relative name.
    next: Any  # Where to go on, unless this is the last.


class Backend(ABC):
    """What a kind of store must do. `Store` adds the retries and the error messages."""

    @abstractmethod
    def put(self, path: str, chunks: Sequence[Bytes], timeout: float) -> str | None:
        """Returns once the object is durable, with its version if the store can copy objects."""

    @abstractmethod
    def get(self, path: str, timeout: float) -> bytes: ...

    @abstractmethod
    def list(self, path: str, token: Any, only_folders: bool, timeout: float) -> Page:
        """Of all objects below `path`, or of the folders just below it. An error must never read as none."""

    @abstractmethod
    def is_object(self, path: str, timeout: float) -> bool: ...

    @abstractmethod
    def delete(self, path: str, timeout: float) -> None: ...

    def put_private(self, path: str, chunks: Sequence[Bytes], timeout: float) -> None:
        self.put(path, chunks, timeout)

    def get_into(self, path: str, buffers: Sequence[memoryview], timeout: float) -> int:
        """Returns the object's size. The buffers are filled if that is their size too."""
        data = self.get(path, timeout)
        if len(data) == sum(map(len, buffers)):
            scatter(memoryview(data), buffers)
        return len(data)

    def copy(self, source: str, version: str, path: str, size: int, timeout: float) -> str | None:
        """Returns the copy's version, if it is complete and the source still had `version`."""
        return None

    def pin(self, path: str) -> None:  # noqa: B027
        """The folder at `path` exists. Should it vanish, a write below it must fail and not make it again."""

    def reconnect(self, failed_at: float) -> bool:
        """Reads the credentials again, unless that was done since `failed_at`. Tells whether there are any."""
        return False


def scatter(data: memoryview, buffers: Sequence[memoryview]) -> None:
    start = 0
    for buffer in buffers:
        buffer[:] = data[start : start + len(buffer)]
        start += len(buffer)


def _page_of_tree(read_folder: Callable[[str], dict[str, int | None]], token: Any, only_folders: bool) -> Page:
    """For a store with real folders. `read_folder` gives the sizes in one, with `None` for each folder."""
    if only_folders:
        return Page({name: 0 for name, size in read_folder("").items() if size is None}, None)
    entries: dict[str, int] = {}
    waiting = list(token or [""])
    for _ in range(PAGE_ENTRIES // 10):
        if not waiting or len(entries) >= PAGE_ENTRIES:
            break
        prefix = waiting.pop()
        for name, size in read_folder(prefix).items():
            if size is None:
                waiting.append(f"{prefix}{name}/")
            else:
                entries[prefix + name] = size
    return Page(entries, waiting)


class Folder(Backend):
    """A disk or a mount. Uses no rename, link or lock, which FUSE mounts of buckets lack."""

    _pinned: str | None = None

    def pin(self, path: str) -> None:
        self._pinned = path

    def put(self, path: str, chunks: Sequence[Bytes], timeout: float) -> None:
        with_timeout(lambda: self._write(path, chunks), timeout)

    def put_private(self, path: str, chunks: Sequence[Bytes], timeout: float) -> None:
        def create_and_write() -> None:
            self._make_folder(os.path.dirname(path))
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            self._write(path, chunks)

        with_timeout(create_and_write, timeout)

    def get(self, path: str, timeout: float) -> bytes:
        return with_timeout(lambda: self._read(path), timeout)

    def get_into(self, path: str, buffers: Sequence[memoryview], timeout: float) -> int:
        return with_timeout(lambda: self._read_into(path, buffers), timeout)

    def list(self, path: str, token: Any, only_folders: bool, timeout: float) -> Page:
        return with_timeout(
            lambda: _page_of_tree(lambda at: self._scan(os.path.join(path, at)), token, only_folders), timeout
        )

    def is_object(self, path: str, timeout: float) -> bool:
        return with_timeout(lambda: os.path.isfile(path), timeout)

    def delete(self, path: str, timeout: float) -> None:
        with_timeout(lambda: self._remove(path), timeout)

    def _write(self, path: str, chunks: Sequence[Bytes]) -> None:
        folder = os.path.dirname(path)
        self._make_folder(folder)
        with open(path, "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "linux":  # The next shard reuses these pages, and the dataset stays in the cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._sync_entries(folder)

    def _read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def _read_into(self, path: str, buffers: Sequence[memoryview]) -> int:
        with open(path, "rb") as file:
            return sum(map(file.readinto, buffers)) + len(file.read(1))

    def _remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            os.rmdir(path)
        else:
            os.remove(path)

    def _scan(self, path: str) -> dict[str, int | None]:
        # Not fsspec's `find`, which leaves out what it cannot read.
        sizes: dict[str, int | None] = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink() and Path(path).resolve().is_relative_to(os.path.realpath(entry.path)):
                    continue  # A loop.
                if entry.is_dir():
                    sizes[entry.name] = None
                else:
                    with suppress(FileNotFoundError):
                        sizes[entry.name] = entry.stat().st_size
        return sizes

    def _make_folder(self, folder: str) -> None:
        if folder == self._pinned:
            try:
                os.stat(folder)
            except FileNotFoundError:
                raise VanishedError(folder) from None
        elif not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            os.makedirs(folder, exist_ok=True)
            self._sync_entries(os.path.dirname(folder))

    def _sync_entries(self, folder: str) -> None:
        with suppress(OSError):  # Many mounts cannot sync a folder.
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class Filesystem(Backend):
    """Any fsspec filesystem, taken to have real folders. Calls nothing that globs or that commits half a file."""

    def __init__(self, fs: AbstractFileSystem) -> None:
        self._fs = fs

    def put(self, path: str, chunks: Sequence[Bytes], timeout: float) -> None:
        self._call("makedirs", path.rpartition("/")[0], timeout, exist_ok=True)
        self._call("pipe_file", path, timeout, b"".join(chunks))

    def get(self, path: str, timeout: float) -> bytes:
        data: bytes = self._call("cat_file", path, timeout)
        return data

    def list(self, path: str, token: Any, only_folders: bool, timeout: float) -> Page:
        return _page_of_tree(lambda at: self._scan(f"{path}/{at}".rstrip("/"), timeout), token, only_folders)

    def is_object(self, path: str, timeout: float) -> bool:
        return bool(self._call("info", path, timeout)["type"] != "directory")

    def delete(self, path: str, timeout: float) -> None:
        self._call("rmdir" if path.endswith("/") else "rm_file", path, timeout)

    def _scan(self, path: str, timeout: float) -> dict[str, int | None]:
        try:
            entries = self._call("ls", path, timeout, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        own = self._fs._strip_protocol(path).strip("/")
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: None if entry["type"] == "directory" else entry["size"]
            for entry in entries
            if entry["name"].strip("/") != own
        }

    def _call(self, method: str, path: str, timeout: float, *args: object, **kwargs: object) -> Any:
        path = self._fs._strip_protocol(path)
        return with_timeout(lambda: getattr(self._fs, method)(path, *args, **kwargs), timeout)
