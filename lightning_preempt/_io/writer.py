"""The background half of a save: each rank checksums and uploads its shards, and rank 0 commits."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from lightning_preempt._collector import gc_paused
from lightning_preempt._errors import PreemptError, StateChangedError, StoreError
from lightning_preempt._io.pending import PendingSave
from lightning_preempt._io.shards import RankShards
from lightning_preempt._ranks.ranks import LONG_WAIT_SECONDS, Ranks
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.manifest import File, Manifest, Piece, Summary, TensorTable, checksum
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_parallel
from lightning_preempt._waits import Wait

MIN_COPY_BYTES = 256 << 10  # Below this, an upload is quicker than a copy and its checks.


class _CopySource(NamedTuple):
    """A stored shard that a later save may copy within the store."""

    folder: Store
    file: str
    version: str
    needs_check: bool = False


_Sources = dict[File, _CopySource]  # By content.


@dataclass
class _UploadReport:
    """What one rank has stored, for rank 0 to put in the manifest."""

    private: TensorTable
    parts: TensorTable
    files: dict[str, File] = field(default_factory=dict)
    pieces: list[tuple[str, Piece]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    replicas: int = 0  # The digest of what the ranks took to be equal on all.
    finite: bool = True
    has_nan: bool = False
    bad_buffers: set[str] = field(default_factory=set)


class Writer:
    """Stores one rank's shards, save after save. Only the upload thread uses it."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sources = deque[Callable[[], _Sources]](maxlen=2)  # Of the last two commits.

    def continue_from(self, resumed: Store, manifest: Manifest, before_it: Store | None, *, is_trusted: bool) -> None:
        """Lets the first two saves copy from what an earlier attempt has stored.

        Damage in the checkpoint after `resumed` may have come from the one before it, which is then not trusted.
        """

        def two_back() -> _Sources:
            with suppress(PreemptError):
                if before_it:
                    return _sources_in(before_it, checkpoint.read_manifest(before_it), needs_check=not is_trusted)
            return _sources_in(resumed, manifest, needs_check=True)

        if manifest.versions:
            self._sources += [two_back, partial(dict, _sources_in(resumed, manifest))]

    @contextmanager
    def write(
        self, shards: RankShards, folder: Store, summary: Summary, save: PendingSave
    ) -> Iterator[Manifest | None]:
        """Commits once every rank has reported, or raises on all ranks alike.

        Only rank 0 gets the manifest. The body may add to it, or raise to prevent the commit.
        """
        ranks = self._ranks
        topic = folder.url.rpartition("/")[2]
        stored: _Sources = {}
        mine: _UploadReport | PreemptError
        try:
            mine = self._upload(shards, folder, save, stored, f"Saving step {summary['step']}")
        except Exception as error:
            mine = _as_ours(error)
        failure = None
        if ranks.rank > 0:
            ranks.send(topic, 0, mine)
            yield None
            failure = ranks.receive(topic, 0, LONG_WAIT_SECONDS)
        else:
            try:
                theirs = [ranks.receive(topic, rank, LONG_WAIT_SECONDS) for rank in range(1, ranks.size)]
                manifest = _manifest(shards.table(is_shared=True), list(map(_unwrap, [mine, *theirs])), summary)
                yield manifest
                manifest.summary["time"] = time.time()
                checkpoint.commit(folder, manifest)
            except Exception as error:
                failure = _as_ours(error)
            for rank in range(1, ranks.size):
                ranks.send(topic, rank, failure)
        if failure:
            raise failure
        self._sources.append(lambda: stored)
        save.note_commit()

    def _upload(
        self, shards: RankShards, folder: Store, save: PendingSave, stored: _Sources, what: str
    ) -> _UploadReport:
        replicas = shards.deferred.verify() if shards.deferred else 0
        shared = shards.table(is_shared=True)
        report = _UploadReport(
            shards.table(is_shared=False), {name: shared[name] for name in shards.parts}, replicas=replicas
        )
        total = max(1, sum(len(shard.data) for shard in shards.shards.values()))
        progress = Wait(what, total, is_awaited=lambda: save.status().is_awaited)
        # From two saves back, so that odd and even checkpoints descend from different uploads and damage cannot
        # spread to all.
        sources = self._sources[0]() if len(self._sources) == 2 else {}

        def in_turn(file: str) -> None:
            with save.turn():
                checksum_and_upload(file)

        def checksum_and_upload(file: str) -> None:
            if save.status().is_cancelled:
                raise StoreError(f"The save to {folder} was cancelled.")
            chunks: list[bytes | memoryview]
            if shard := shards.shards.get(file):
                with gc_paused():
                    chunks = [header := shard.header(), shard.data]
                    report.pieces.extend(shards.pieces(file, len(header)))
                if any(shard.not_finite(shards.weights)):
                    report.finite = False
                    if any(shard.not_finite(shards.weights, only_nan=True)):
                        report.has_nan = True
                report.bad_buffers.update(shard.not_finite(shards.buffers))
            else:
                chunks = [json.dumps(shards.tree, separators=(",", ":"), allow_nan=False).encode()]
            content = report.files[file] = File(sum(map(len, chunks)), checksum(*chunks))
            source = sources.get(content)
            version = (source and _copy(source, folder, file, content)) or folder.put(file, *chunks)
            if version and content.size >= MIN_COPY_BYTES:
                stored[content] = _CopySource(folder, file, version)
                report.versions[file] = version
            save.note_stored(content.size / total)
            progress.advance(content.size)

        with progress.shown(self._ranks.rank == 0):
            in_parallel(in_turn, [*shards.shards, names.state_file(self._ranks.rank)], PARALLEL_REQUESTS)
        return report


def _sources_in(folder: Store, manifest: Manifest, *, needs_check: bool = False) -> _Sources:
    versions = manifest.versions
    files = manifest.files.items()
    return {file: _CopySource(folder, name, versions[name], needs_check) for name, file in files if name in versions}


def _copy(source: _CopySource, folder: Store, file: str, content: File) -> str | None:
    """A copy from the only other checkpoint is read back, since one damaged object would otherwise spoil both."""
    version = folder.copy(source.folder, source.file, source.version, file, content.size)
    is_spoilt = version and source.needs_check and checksum(folder.get(file, content.size)) != content.checksum
    return None if is_spoilt else version


def _as_ours(error: Exception) -> PreemptError:
    """The other ranks must hear of it, and can unpickle only our own."""
    return error if isinstance(error, PreemptError) else PreemptError(f"The save failed with {error!r}.")


def _unwrap(result: _UploadReport | PreemptError) -> _UploadReport:
    if isinstance(result, PreemptError):
        raise result
    return result


@gc_paused()
def _manifest(shared: TensorTable, reports: list[_UploadReport], summary: Summary) -> Manifest:
    manifest = Manifest({**summary, "finite": True}, {}, shared, [])
    for report in reports:
        manifest.versions.update(sorted(report.versions.items()))
        manifest.summary["finite"] &= report.finite
        manifest.files.update(sorted(report.files.items()))
        manifest.private.append(report.private)
        shared.update({name: tensor for name, tensor in report.parts.items() if name not in shared})
        for name, piece in sorted(report.pieces):
            (report.private if name in report.private else shared)[name].pieces.append(piece)
    if len({report.replicas for report in reports} - {0}) > 1:
        raise StateChangedError("the ranks' weights or optimizer states were no longer equal")
    if not manifest.is_finite and not any(report.has_nan for report in reports):
        manifest.summary["infinite"] = True
    bad_buffers = {name for report in reports for name in report.bad_buffers}
    if bad_buffers:
        manifest.summary["bad_buffers"] = len(bad_buffers)
    for name, tensor in shared.items():
        if not tensor.is_filled:
            raise PreemptError(f"The ranks' parts of {name} do not add up to the whole tensor, so it was not saved.")
    return manifest
