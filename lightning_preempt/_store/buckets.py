"""The backend for Azure Blob, GCS and S3."""

import hashlib
import io
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fsspec.asyn import AsyncFileSystem, sync

from lightning_preempt._store.backends import PAGE_ENTRIES, Backend, Bytes, Page

_VERSION_FIELDS = {"azure": "etag", "gcs": "generation", "s3": "ETag"}
_PENDING_COPY_SECONDS = 5
_SLICE_BYTES = 1 << 20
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


async def _slices(chunks: Sequence[Bytes]) -> AsyncIterator[memoryview]:
    for chunk in chunks:
        for start in range(0, len(chunk), _SLICE_BYTES):
            yield memoryview(chunk)[start : start + _SLICE_BYTES]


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
            reply = self._put_azure_block(path, chunks, timeout)
        elif self._cloud == "azure":
            reply = self._call("pipe_file", path, timeout, b"".join(chunks), validate_content=True)
        elif len(body) <= _SHARD_BYTES[0]:
            reply = self._call("pipe_file", path, timeout, b"".join(chunks))
        elif self._copying_uploads.acquire(timeout=timeout):
            try:
                reply = self._call("pipe_file", path, timeout, b"".join(chunks))
            finally:
                self._copying_uploads.release()
        else:
            raise TimeoutError
        return self._version(reply)

    def get(self, path: str, timeout: float) -> bytes:
        data: bytes = self._call("cat_file", path, timeout)
        return data

    def list(self, path: str, token: Any, only_folders: bool, timeout: float) -> Page:
        """The clients' own listings fetch all pages in one call, and start over if one is refused."""
        bucket, prefix = self._split(path)
        prefix += "/" * bool(prefix)
        page = sync(self._fs.loop, _PAGES[self._cloud], self._fs, bucket, prefix, token, only_folders, timeout=timeout)
        wanted = ((name, size) for name, size in page.entries.items() if name.endswith("/") == only_folders)
        return Page({name.removeprefix(prefix).rstrip("/"): size for name, size in wanted if name != prefix}, page.next)

    def is_object(self, path: str, timeout: float) -> bool:
        bucket, name = self._split(path)
        return (
            name
            in sync(self._fs.loop, _PAGES[self._cloud], self._fs, bucket, name, None, True, timeout=timeout).entries
        )

    def delete(self, path: str, timeout: float) -> None:
        """Under a hierarchical namespace a folder outlives its files. Elsewhere there is none, and that call fails."""
        if not path.endswith("/") and self._cloud == "azure":
            sync(self._fs.loop, self._blob(path).delete_blob, timeout=timeout)  # Older adlfs has no `rm_file`.
        elif not path.endswith("/"):
            self._call("rm_file", path, timeout)
        elif self._cloud == "azure":
            folder = self._blob(path.rstrip("/"))
            metadata = sync(self._fs.loop, folder.get_blob_properties, timeout=timeout).metadata
            if (
                "hdi_isfolder" in map(str.lower, metadata)
                and not self.list(path.rstrip("/"), None, False, timeout).entries
            ):
                sync(self._fs.loop, folder.delete_blob, timeout=timeout)
        elif self._cloud == "gcs":
            bucket, name, _ = self._fs.split_path(path.rstrip("/"))
            sync(self._fs.loop, self._fs._request, "DELETE", "b/{}/folders/{}", bucket, f"{name}/", timeout=timeout)

    def copy(self, source: str, version: str, path: str, size: int, timeout: float) -> str | None:
        self._call("cp_file", source, timeout, self._fs._strip_protocol(path))
        if self._cloud == "azure" and not self._await_copy(path, timeout):
            return None
        original = self._call("info", source, timeout)
        copy = self._call("info", path, timeout)
        return self._version(copy) if self._version(original) == version and int(copy["size"]) == size else None

    def _put_azure_block(self, path: str, chunks: Sequence[Bytes], timeout: float) -> Any:
        """Its client streams only a block. The blob appears, whole, with the second request."""
        md5 = hashlib.md5(usedforsecurity=False)  # The client would hold the GIL for this, 4 KiB at a time.
        for chunk in chunks:
            md5.update(chunk)
        blob = self._blob(path)
        stage = partial(blob.stage_block, transactional_content_md5=md5.digest())
        sync(self._fs.loop, stage, "0", _slices(chunks), sum(map(len, chunks)), timeout=timeout)
        return sync(self._fs.loop, blob.commit_block_list, ["0"], timeout=timeout)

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

    def _split(self, path: str) -> tuple[str, str]:
        bucket, _, name = self._fs._strip_protocol(path).partition("/")
        return bucket, name.rstrip("/")

    def _call(self, method: str, path: str, timeout: float, *args: object, **kwargs: object) -> Any:
        coroutine = getattr(self._fs, f"_{method}")
        return sync(self._fs.loop, coroutine, self._fs._strip_protocol(path), *args, timeout=timeout, **kwargs)


# One page of the names that begin with `prefix`. With `by_folder`, a folder stands for all in it, and ends in a slash.


async def _azure_page(fs: Any, container: str, prefix: str, token: str | None, by_folder: bool) -> Page:
    client = fs.service_client.get_container_client(container)
    listing = client.walk_blobs if by_folder else client.list_blobs
    pages = listing(prefix, include=["metadata"], results_per_page=PAGE_ENTRIES).by_page(token)
    blobs = [blob async for blob in await anext(pages)]
    files = (blob for blob in blobs if "hdi_isfolder" not in map(str.lower, blob.get("metadata") or ()))
    return Page({blob.name: blob.get("size") or 0 for blob in files}, pages.continuation_token)


async def _gcs_page(fs: Any, bucket: str, prefix: str, token: str | None, by_folder: bool) -> Page:
    options = {
        "prefix": prefix,
        "pageToken": token,
        "delimiter": "/" if by_folder else None,
        "maxResults": PAGE_ENTRIES,
    }
    reply = await fs._call("GET", "b/{}/o", bucket, json_out=True, **options)
    sizes = {each["name"]: int(each["size"]) for each in reply.get("items", ())}
    return Page({**sizes, **dict.fromkeys(reply.get("prefixes", ()), 0)}, reply.get("nextPageToken"))


async def _s3_page(fs: Any, bucket: str, prefix: str, token: str | None, by_folder: bool) -> Page:
    options = {"ContinuationToken": token, "Delimiter": "/" if by_folder else None, "MaxKeys": PAGE_ENTRIES}
    given = {name: value for name, value in options.items() if value}
    reply = await fs._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **given, **fs.req_kw)
    sizes = {each["Key"]: each["Size"] for each in reply.get("Contents", ())}
    folders = {each["Prefix"]: 0 for each in reply.get("CommonPrefixes", ())}
    return Page({**sizes, **folders}, reply.get("NextContinuationToken"))


_PAGES = {"azure": _azure_page, "gcs": _gcs_page, "s3": _s3_page}
