"""Deletes what a training no longer keeps, on a thread of its own, so that no save has to wait for it.

It lists the job when the attempt begins and when the training ends. In between it knows what the attempt has written,
so a save costs the same however much the job holds.
"""

from collections.abc import Callable, Collection
from concurrent.futures import Future, wait

from lightning_preempt._errors import PreemptError, StoreError
from lightning_preempt._io.fallback import SearchResult
from lightning_preempt._log import log
from lightning_preempt._manager import retention
from lightning_preempt._store import names
from lightning_preempt._store.chunks import ChunkStore
from lightning_preempt._store.fingerprints import FingerprintStore
from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Manifest, SyncedFolders
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.threads import after


class Pruner:
    """For rank 0, from the claim on. Any thread may call any method."""

    def __init__(self, job: Job, attempt: Attempt, fit: int, search: SearchResult, keep_last: int, ranks: int) -> None:
        self._job = Job(job.store.reporting_retries(lambda: None))  # Its failures are no outage.
        self._attempt = attempt
        self._fit = fit
        self._resumed = search.name
        self._passed_over = search.passed_over
        self._keep_last = keep_last
        self._ranks = ranks
        self._work: Future[None] | None = None
        self._uploads = 0  # Of synced files.
        # These belong to the thread that does the work.
        self._job_as_listed: History | None = None
        self._own: dict[CheckpointName, dict[str, int]] = {}  # The checkpoints that may yet go, with their files.
        self._settled: list[CheckpointName] = []  # Milestones, and those of other trainings.
        self._settled_chunks: set[str] = set()  # Of those that have left that list.
        self._doubtful: set[CheckpointName] = set()  # Saves that had no marker when last seen, and may get one yet.
        # We have put its marker there. The attempt that saved it may do so again, after we have pruned it.
        self._marked_by_us = max(search.history.unmarked, default=None)
        self._spare_chunks: set[str] = set()  # They go unless a checkpoint names them.
        self._noted_uploads = 0
        self._fingerprints = FingerprintStore(self._job.store)
        self._earlier_fingerprints: dict[CheckpointName, list[str]] = {}
        self._enqueue(self._tidy)

    @property
    def is_listing(self) -> bool:
        return self._job_as_listed is None

    def wait(self, seconds: float | None = None) -> bool:
        """Tells whether all is done. It raises what no store has caused."""
        work = self._work
        if work and wait([work], seconds).done:
            work.result()
        return not work or work.done()

    def note_commit(self, name: CheckpointName, manifest: Manifest, *, prunes: bool) -> None:
        def prune() -> None:
            self._job.note_manifest(name, manifest)
            sizes = {file: content.size for file, content in manifest.files.items()}
            self._own[name] = {**sizes, names.MANIFEST: 0, names.MARKER: 0}
            if prunes and (self.is_listing or manifest.summary.get("finished")):
                self._resumed = None if self.is_listing else name
                self._tidy()
            if prunes:
                self._prune(name)

        self._enqueue(prune)

    def note_upload(self) -> None:
        """Until `note_files`, no chunk is deleted, since this upload may store a spare one again."""
        self._uploads += 1

    def note_files(self, name: CheckpointName | None, synced: SyncedFolders, spare_chunks: Collection[str]) -> None:
        """These files came late for that checkpoint. No later save will use the spare chunks."""

        uploads = self._uploads

        def note() -> None:
            self._noted_uploads = uploads
            if name:
                self._job.note_late_files(name, synced)
            self._spare_chunks.update(spare_chunks)

        self._enqueue(note)

    def note_failure(self, name: CheckpointName) -> None:
        self._enqueue(lambda: self._doubtful.add(name))

    def make_room(self) -> None:
        """On a full disk, the saves that have failed would keep every later one from succeeding."""

        def delete_torn() -> None:
            hasty = Job(self._job.store.with_short_timeouts())
            failed = sorted(name for name in self._doubtful if name.attempt == self._attempt)
            history = History({name: hasty.folder(name).list() for name in failed}, [], [], [])
            hasty.prune(history, sorted(history.torn()))
            self._doubtful -= set(failed[:-1]).intersection(history.torn())  # The latest may have requests in flight.

        self._enqueue(delete_torn, is_quiet=True)

    def _enqueue(self, task: Callable[[], None], *, is_quiet: bool = False) -> None:
        def run() -> None:
            try:
                task()
            except PreemptError as error:
                if not (is_quiet and isinstance(error, StoreError)):
                    log.warning(f"Could not delete old checkpoints, and will try again after the next save. {error}")

        self._work = after(self._work, run)

    def _tidy(self) -> None:
        """Does the pruning that earlier attempts did not live to do."""
        job = self._job
        listed = job.history()
        doomed = retention.left_behind(
            job, listed, self._attempt, self._fit, self._resumed, self._keep_last, self._passed_over
        )
        kept = job.prune(listed, doomed)
        ended = listed.ended_before(self._attempt, self._fit)
        training = self._attempt.line, self._fit
        own = {
            name: files for name, files in kept.files.items() if name.training == training and not kept.is_rewound(name)
        }
        # A save of this attempt's may be under way.
        self._own = {
            **{name: files for name, files in own.items() if name.attempt < self._attempt},
            **{name: files for name, files in self._own.items() if name in kept.files},
        }
        self._settled = [name for name in kept.committed if name not in own]
        self._settled_chunks = set()
        self._spare_chunks |= ChunkStore(job.store).stored_by(
            lambda owner: owner < self._attempt and listed.fits.get(owner, self._fit) == self._fit
        )
        self._earlier_fingerprints = self._fingerprints.by_checkpoint()
        self._job_as_listed = kept
        if ended:  # The previous attempt may still be at work.
            self._collect_chunks(
                {chunk for chunk in self._spare_chunks if (names.chunk_owner(chunk) or self._attempt) <= ended[-1]}
            )
        is_own_and_gone = self._resumed.replaces if self._resumed else lambda name: False

        def is_gone(name: CheckpointName) -> bool:
            return name not in kept.files and (name in listed.files or name.attempt in ended or is_own_and_gone(name))

        self._delete_fingerprints(list(filter(is_gone, self._earlier_fingerprints)))
        job.delete_empty_folders(is_gone)

    def _prune(self, newest: CheckpointName) -> None:
        job = self._job
        self._list_doubtful()
        history = self._own_history()
        doomed, milestones = retention.replaced(job, history, newest, self._keep_last, self._passed_over)
        for name in set(doomed).intersection(history.committed):
            self._spare_chunks.update(job.retention_info(name, history).chunks or ())
        kept = job.prune(history, doomed)
        self._doubtful.update(name for name in doomed if name == self._marked_by_us)
        self._own = {name: files for name, files in kept.files.items() if name not in milestones}
        assert self._job_as_listed is not None
        self._job_as_listed.files.update({name: kept.files[name] for name in milestones})
        self._settled += milestones
        self._collect_chunks(set(self._spare_chunks))
        # The fingerprints were listed after the job, so they may include those of this attempt's first saves.
        unlisted = [
            name
            for name in self._earlier_fingerprints
            if newest.replaces(name) and name not in self._job_as_listed.files
        ]
        self._delete_fingerprints({*doomed, *unlisted} - kept.files.keys())

    def _list_doubtful(self) -> None:
        """The answer to a commit may have been lost. The previous attempt may yet commit, even what we have pruned."""
        self._doubtful.update(name for name, files in self._own.items() if names.MARKER not in files)
        for name in list(self._doubtful):
            files = self._job.folder(name).list()
            is_ours = name.attempt == self._attempt
            if files or is_ours or name in self._own:
                self._own[name] = files
            if is_ours or names.MARKER in files:
                self._doubtful.remove(name)

    def _own_history(self) -> History:
        assert self._job_as_listed is not None
        return History(dict(self._own), [], [], [], self._job_as_listed.unmarked & self._own.keys())

    def _collect_chunks(self, chunks: set[str]) -> None:
        listed = self._job_as_listed
        assert listed is not None
        own = self._own_history()
        needed = self._job.chunks_of(own, own.committed) if chunks else None
        if needed is None or self._uploads != self._noted_uploads:
            return
        # Those of another training's attempt, from which this one has gone on, are that training's to delete.
        unused = {
            chunk
            for chunk in chunks - needed
            if listed.fits.get(names.chunk_owner(chunk) or self._attempt, self._fit) == self._fit
        }
        if unused:
            settled = self._job.chunks_of(listed, self._settled)
            if settled is None:
                return
            self._settled = []
            self._settled_chunks |= settled
            ChunkStore(self._job.store).delete(unused - self._settled_chunks)
        self._spare_chunks -= chunks

    def _delete_fingerprints(self, gone: Collection[CheckpointName]) -> None:
        files = [file for name in gone for file in self._earlier_fingerprints.get(name, ())]
        for name in gone:
            files += self._fingerprints.usual_files(name, self._ranks) if name.attempt == self._attempt else ()
        self._fingerprints.delete_files(set(files))
        for name in gone:
            self._earlier_fingerprints.pop(name, None)
