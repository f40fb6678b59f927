"""Reads a checkpoint's shards while the script is still making its data and its model."""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from lightning_preempt._errors import PreemptError
from lightning_preempt._io import host_memory
from lightning_preempt._io.relay import in_turns
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import File, Manifest, checksum
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_background, in_parallel

_Shard = NDArray[np.uint8]


class ReadAhead:
    """A guess at what this rank will load. The load chooses and verifies as ever, so a wrong one costs only traffic."""

    def __init__(self) -> None:
        self._shards: dict[File, Future[_Shard | None]] = {}  # By content.
        self._is_over = False
        self._lock = threading.Lock()

    def start(self, job_url: str, storage_options: Mapping[str, object], rank: int, ranks: int) -> None:
        """The client is imported before this returns, since a fork in the middle of an import can hang the child."""
        with suppress(PreemptError):  # The load will say what is wrong.
            job = Job(Store.open(job_url, storage_options).with_few_retries())
            in_background(lambda: self._read_newest(job, rank, ranks))

    def fill(self, content: File, buffers: list[memoryview]) -> bool:
        """Whether `buffers`, which span a file, now hold that content. From here on, the load does the reading."""
        with self._lock:
            self._is_over = True
            reading = self._shards.pop(content, None)
        shard = reading.result() if reading else None
        if shard is None:
            return False
        start = 0
        for buffer in buffers:
            np.copyto(np.frombuffer(buffer, np.uint8), shard[start : start + len(buffer)])
            start += len(buffer)
        return checksum(*buffers) == content.checksum

    def close(self) -> None:
        with self._lock:
            self._is_over = True
            self._shards.clear()

    def _read_newest(self, job: Job, rank: int, ranks: int) -> None:
        history = job.look_further(job.glance(), None)
        name = next(iter(history.candidates()), None)
        if name is None or self._is_over:
            return
        folder = job.folder(name)
        manifest = checkpoint.read_manifest(folder, history.files[name])
        if not manifest.summary.get("finished"):  # As a rule, that is an earlier training of the script.
            files = list(_files_to_read(manifest, rank, ranks))
            in_parallel(lambda file: self._read(folder, file, manifest.files[file]), files, PARALLEL_REQUESTS)

    def _read(self, folder: Store, file: str, content: File) -> None:
        with self._lock:
            if self._is_over or content in self._shards:
                return
            reading = self._shards[content] = Future()
        result = None
        try:
            shard = host_memory.allocate(content.size)
            folder.get_into(file, [shard.data])
            host_memory.make_reclaimable(shard)  # Or a script whose set-up needs all memory could no longer resume.
            result = shard
        finally:
            reading.set_result(result)


def _files_to_read(manifest: Manifest, rank: int, ranks: int) -> Iterable[str]:
    """In the load's order. The script may hold the frozen weights already."""
    shards = {piece.file: names.parse_shard_file(piece.file) for each in manifest.tensors() for piece in each.pieces}
    shared = [file for file, (_, kind) in shards.items() if kind in ("shared", "frozen")]
    turns = in_turns(shared, manifest)[rank::ranks] if ranks > 1 else shared
    yield from (file for file in turns if shards[file].kind == "shared")
    yield from (file for file, (writer, kind) in shards.items() if kind in ("private", "part") and writer == rank)
