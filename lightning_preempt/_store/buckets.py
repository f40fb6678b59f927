"""The backend for Azure Blob, GCS and S3."""

import inspect
import io
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fsspec.asyn import AsyncFileSystem, sync

from lightning_preempt._store.backends import Backend, Bytes

_VERSION_FIELDS = {"azure": "etag", "gcs": "generation", "s3": "ETag"}
_PENDING_COPY_SECONDS = 5
_SHARD_BYTES = (1 << 20, 64 << 20)  # Less is not worth streaming, and the clients cut more into parts.


class _Chunks(io.RawIOBase):
    """Reads several buffers as one file."""

    def __init__(self, chunks: Sequence[Bytes]) -> None:
        self._chunks = [memoryview(chunk) for chunk in chunks]
        self._position = 0

    def __len__(self) -> int:
        return sum(map(len, self._chunks))

    def close(self) -> None:
        """Clients close a body that they have sent, and may then send it again."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        skip = self._position
        filled = 0
        for chunk in self._chunks:
            piece = chunk[skip : skip + len(buffer) - filled]
            buffer[filled : filled + len(piece)] = piece
            skip = max(0, skip - len(chunk))
            filled = filled + len(piece)
        self._position += filled
        return filled


@dataclass
class Bucket(Backend):
    """Flat names, server-side copies, and calls that a timeout cancels."""

    _fs: AsyncFileSystem
    _cloud: str
    _connect: Callable[[], AsyncFileSystem] = field(compare=False)

    def __post_init__(self) -> None:
        self._copying_uploads = threading.Semaphore(6)
        self._connecting = threading.Lock()
        self._connected_at = 0.0

    def reconnect(self, failed_at: float) -> bool:
        with self._connecting:
            if self._connected_at < failed_at:
                self._fs.clear_instance_cache()
                self._fs = self._connect()
                self._connected_at = time.monotonic()
        return True

    def put(self, path: str, chunks: Sequence[Bytes], timeout: float) -> str | None:
        """Given bytes, a client's event loop holds two more copies while it sends them. Given a file, it holds none."""
        body = _Chunks(chunks)
        is_shard = _SHARD_BYTES[0] < len(body) < _SHARD_BYTES[1]
        if self._cloud == "s3":
            reply = self._call("pipe_file", path, timeout, body if is_shard else b"".join(chunks))
        elif self._cloud == "azure" and is_shard:
            # Its client streams only a block. The blob appears, whole, with the second request.
            blob = self._blob(path)
            sync(self._fs.loop, blob.stage_block, "0", body, len(body), validate_content=True, timeout=timeout)
            reply = sync(self._fs.loop, blob.commit_block_list, ["0"], timeout=timeout)
        elif self._cloud == "azure":
            reply = self._call("pipe_file", path, timeout, b"".join(chunks), validate_content=True)
        else:
            with self._copying_uploads:
                reply = self._call("pipe_file", path, timeout, b"".join(chunks))
        return self._version(reply)

    def get(self, path: str, timeout: float) -> bytes:
        data: bytes = self._call("cat_file", path, timeout)
        return data

    def list(self, path: str, timeout: float) -> dict[str, int]:
        prefix = self._fs._strip_protocol(path) + "/"
        found = self._call("find", path, timeout, detail=True)
        if not isinstance(found, dict):  # adlfs, where `path` is itself an object.
            return {}
        if not found and self._cloud == "azure":
            self._require_container(path, timeout)
        return {
            name.removeprefix(prefix): int(info["size"])
            for name, info in found.items()
            if name.startswith(prefix) and info["type"] == "file"
        }

    def delete(self, path: str, timeout: float) -> None:
        """Under a hierarchical namespace a folder outlives its files. Elsewhere there is none, and that call fails."""
        if not path.endswith("/") and self._cloud == "azure":
            sync(self._fs.loop, self._blob(path).delete_blob, timeout=timeout)  # Older adlfs has no `rm_file`.
        elif not path.endswith("/"):
            self._call("rm_file", path, timeout)
        elif self._cloud == "azure":
            folder = self._blob(path.rstrip("/"))
            metadata = sync(self._fs.loop, folder.get_blob_properties, timeout=timeout).metadata
            if "hdi_isfolder" in map(str.lower, metadata) and not self.list(path.rstrip("/"), timeout):
                sync(self._fs.loop, folder.delete_blob, timeout=timeout)
        elif self._cloud == "gcs":
            bucket, name, _ = self._fs.split_path(path.rstrip("/"))
            request_once = inspect.unwrap(type(self._fs)._request)
            sync(
                self._fs.loop, request_once, self._fs, "DELETE", "b/{}/folders/{}", bucket, f"{name}/", timeout=timeout
            )

    def copy(self, source: str, version: str, path: str, size: int, timeout: float) -> str | None:
        self._call("cp_file", source, timeout, self._fs._strip_protocol(path))
        if self._cloud == "azure" and not self._await_copy(path, timeout):
            return None
        original = self._call("info", source, timeout)
        copy = self._call("info", path, timeout)
        return self._version(copy) if self._version(original) == version and int(copy["size"]) == size else None

    def _blob(self, path: str) -> Any:
        container, name, _ = self._fs.split_path(self._fs._strip_protocol(path))
        return self._fs.service_client.get_blob_client(container, name)

    def _version(self, reply: object) -> str | None:
        version = reply.get(_VERSION_FIELDS[self._cloud]) if isinstance(reply, Mapping) else None
        return str(version).strip('"') if version else None

    def _await_copy(self, path: str, timeout: float) -> bool:
        """Azure only starts a copy. One that is given up must be aborted, or the blob cannot be written."""
        blob = self._blob(path)
        deadline = time.monotonic() + _PENDING_COPY_SECONDS
        while (copy := sync(self._fs.loop, blob.get_blob_properties, timeout=timeout).copy).status == "pending":
            if time.monotonic() > deadline:
                sync(self._fs.loop, blob.abort_copy, copy.id, timeout=timeout)
                break
            time.sleep(0.1)
        return bool(copy.status == "success")

    def _require_container(self, path: str, timeout: float) -> None:
        """adlfs lists a missing container as an empty one. A read tells them apart."""
        try:
            self.get(f"{path}/_absent", timeout)
        except FileNotFoundError as error:
            if getattr(error.__cause__, "error_code", None) == "ContainerNotFound":
                raise

    def _call(self, method: str, path: str, timeout: float, *args: object, **kwargs: object) -> Any:
        coroutine = getattr(self._fs, f"_{method}")
        return sync(self._fs.loop, coroutine, self._fs._strip_protocol(path), *args, timeout=timeout, **kwargs)
