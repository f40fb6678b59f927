"""The backend for Azure Blob, GCS and S3."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fsspec.asyn import sync

from lightning_preempt._store.backends import Backend, Bytes

_VERSION_FIELDS = {"azure": "etag", "gcs": "generation", "s3": "ETag"}
_PENDING_COPY_SECONDS = 5


@dataclass(frozen=True)
class Bucket(Backend):
    """Flat names, server-side copies, and calls that a timeout cancels."""

    _fs: Any
    _cloud: str

    def put(self, path: str, chunks: Sequence[Bytes], timeout: float) -> str | None:
        # Azure checks an upload only on request.
        options = {"validate_content": True} if self._cloud == "azure" else {}
        return self._version(self._call("pipe_file", path, timeout, b"".join(chunks), **options))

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
        if not path.endswith("/"):
            self._call("rm_file", path, timeout)

    def copy(self, source: str, version: str, path: str, size: int, timeout: float) -> str | None:
        self._call("cp_file", source, timeout, self._fs._strip_protocol(path))
        if self._cloud == "azure" and not self._await_copy(path, timeout):
            return None
        original, copy = self._call("info", source, timeout), self._call("info", path, timeout)
        return self._version(copy) if self._version(original) == version and int(copy["size"]) == size else None

    def _version(self, reply: object) -> str | None:
        version = reply.get(_VERSION_FIELDS[self._cloud]) if isinstance(reply, Mapping) else None
        return str(version).strip('"') if version else None

    def _await_copy(self, path: str, timeout: float) -> bool:
        """Azure only starts a copy. One that is given up must be aborted, or the blob cannot be written."""
        container, name, _ = self._fs.split_path(self._fs._strip_protocol(path))
        blob = self._fs.service_client.get_blob_client(container, name)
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

    def _call(self, method: str, path: str, timeout: float, *args: Any, **kwargs: Any) -> Any:
        coroutine = getattr(self._fs, f"_{method}")
        return sync(self._fs.loop, coroutine, self._fs._strip_protocol(path), *args, timeout=timeout, **kwargs)
