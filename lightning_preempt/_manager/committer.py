"""What rank 0 does around each commit: the synced files, the look for a newer attempt, and the pruning."""

import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Protocol

from lightning_preempt._errors import StoreError, SupersededError
from lightning_preempt._io.fallback import SearchResult
from lightning_preempt._io.pending import PendingSave
from lightning_preempt._log import log
from lightning_preempt._manager.pruner import Pruner
from lightning_preempt._settings import Settings
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Manifest, Summary, SyncedFolders, has_diverged
from lightning_preempt._store.names import Attempt, CheckpointName, is_launch
from lightning_preempt._store.records import AttemptStart
from lightning_preempt._store.threads import after

FILES_SECONDS = 0.2  # A preemption's commit waits this long for the synced files,
LATE_FILES_SECONDS = 60.0  # and without a grace_period, the job this long after that commit.
_LISTING_SECONDS = 10.0  # A routine save waits this long for the listing of a large job.
_POLL_SECONDS = 0.02


class FilesAtBoundary(Protocol):
    """The local files that go along with one save."""

    def upload(self, attempt: Attempt, pause: Callable[[], None], is_awaited: Callable[[], bool]) -> SyncedFolders:
        """It calls `pause` before each request."""

    def stored_so_far(self) -> SyncedFolders:
        """With an older version, or an older file, where the store lacks one."""


class SyncedFiles(Protocol):
    """The run's local files."""

    def capture(self) -> FilesAtBoundary | None: ...

    def note_commit(self, synced: SyncedFolders) -> Collection[str]:
        """Returns the chunks that were uploaded in vain."""


class Committer:
    """From the claim on. The upload thread calls the three steps of each save in their order."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        attempt: Attempt,
        fit: int,
        claim: AttemptStart,
        search: SearchResult,
        files: SyncedFiles | None,
    ) -> None:
        self.pruner = Pruner(job, attempt, fit, search, settings.keep_last, claim["ranks"])
        self.files = files
        self._job = job
        self._settings = settings
        self._attempt = attempt
        self._fit = fit
        self._claim = claim
        self._last_summary = claim["from_summary"]
        self._launches = [each for each in search.history.launches if is_launch(each, fit)] + [*search.history.failures]
        self._sending: Future[Any] | None = None  # The last in a chain of work on the files.
        self._upload: Future[SyncedFolders] | None = None  # Of the latest save's.
        self._storing_state: PendingSave | None = None
        self._late_since = -math.inf

    @property
    def is_sending_files(self) -> bool:
        is_in_time = self._settings.grace_seconds or time.monotonic() < self._late_since + LATE_FILES_SECONDS
        return bool(self._sending and not self._sending.done() and is_in_time)

    def before_upload(self, save: PendingSave, *, has_failed: bool) -> None:
        """A job that saves faster than it prunes must not fill the store. A preemption has no time for this."""
        self._storing_state = save
        if has_failed:
            self.pruner.make_room()
        deadline = time.monotonic() + _LISTING_SECONDS
        while not (save.status().is_pressed or save.status().is_cancelled or self.pruner.wait(_POLL_SECONDS)):
            if self.pruner.is_listing and time.monotonic() > deadline:
                return

    def before_commit(
        self, save: PendingSave, name: CheckpointName, manifest: Manifest, files: FilesAtBoundary | None
    ) -> None:
        """All shards are stored."""
        self._storing_state = None
        if files:
            self._add_files(save, manifest, files)
        self._check_claim(name, manifest)
        self._compare_with_last(manifest.summary)
        if manifest.summary.get("finished") and save.status().is_cancelled:
            raise StoreError("The final save was cancelled, so the training has not finished.")

    def after_commit(self, save: PendingSave, name: CheckpointName, manifest: Manifest) -> None:
        self._report_weights(name, manifest)
        self._last_summary = manifest.summary
        upload = self._upload
        if upload and manifest.summary.get("has_late_files"):
            self._late_since = time.monotonic()
            self._sending = after(self._sending, lambda: self._record_late_files(name, upload))
        elif upload and self.files:
            self.pruner.note_files(None, {}, self.files.note_commit(manifest.synced))
        self.pruner.note_commit(name, manifest, prunes=not save.status().is_urgent)  # Or the next attempt does.
        if self._launches:
            with suppress(StoreError):
                Job(self._job.store.with_short_timeouts()).forget_launches(self._launches)
                self._launches = []

    def after_failure(self, name: CheckpointName) -> None:
        self._storing_state = None
        self.pruner.note_failure(name)

    def _add_files(self, save: PendingSave, manifest: Manifest, files: FilesAtBoundary) -> None:
        def upload_files() -> SyncedFolders:
            self.pruner.note_upload()
            return files.upload(self._attempt, self._give_way, lambda: save.status().is_awaited)

        def can_come_late() -> bool:
            """No later attempt would write the files of a finished training again."""
            return save.status().is_pressed and not manifest.summary.get("finished")

        upload = after(self._sending, upload_files)
        self._sending = self._upload = upload
        began = time.monotonic()
        while not wait([upload], _POLL_SECONDS).done:
            if save.status().is_cancelled:
                raise StoreError("The save was cancelled.")
            if can_come_late() and time.monotonic() - began > FILES_SECONDS:
                break
        if upload.done() and not (upload.exception() and can_come_late()):
            manifest.synced = upload.result()
        else:
            manifest.synced = files.stored_so_far()
            manifest.summary["has_late_files"] = True

    def _give_way(self) -> None:
        """To the shards of a preemption's save."""
        while (save := self._storing_state) and save.status().is_pressed and save.status().is_running:
            time.sleep(_POLL_SECONDS)

    def _record_late_files(self, name: CheckpointName, upload: Future[SyncedFolders]) -> None:
        try:
            self._job.record_late_files(name, upload.result())
        except StoreError as error:
            log.warning(f"Step {name.step} is committed with older copies of its synced files. {error}")
        else:
            self.pruner.note_files(name, upload.result(), ())

    def _check_claim(self, name: CheckpointName, manifest: Manifest) -> None:
        attempts = self._job.attempts_of(self._fit)
        newest = max(attempts, default=self._attempt)
        if newest > self._attempt:
            raise SupersededError(
                f"Attempt {newest.number} of {self._settings.label} has taken over, so attempt {self._attempt.number} "
                "stops. If the two are different trainings, give each its own job_id= or name=."
            )
        if self._attempt not in attempts:
            self._job.claim(self._attempt, self._fit, self._claim)
            log.warning(
                f"This attempt's record has vanished from {self._job.store}, and earlier checkpoints may have too. If "
                "that is on a mount, the mount may be gone, and checkpoints will not outlive this machine."
            )
            if manifest.files.keys() - self._job.folder(name).list().keys():
                raise StoreError("Some of its files have vanished as well.")

    def _compare_with_last(self, summary: Summary) -> None:
        last = self._last_summary
        if descends_from := self._claim.get("descends_from"):
            summary["descends_from"] = descends_from
        every = self._settings.keep_every_n_steps
        if every and summary["step"] // every > last.get("step", self._claim.get("step", 0)) // every:
            summary["milestone"] = True
        if summary.get("infinite") and last.get("infinite"):
            # Steps with infinite weights that give no NaN show that those are meant.
            summary["finite"] = last["finite"] or summary["step"] > last["step"]

    def _report_weights(self, name: CheckpointName, manifest: Manifest) -> None:
        last = self._last_summary
        if has_diverged(manifest.summary) and not has_diverged(last):
            kept = "The last finite checkpoint is kept." if last else "There is no earlier checkpoint."
            log.warning(f"Weights at step {name.step} are NaN or infinite. {kept}")
        if last and manifest.is_finite and manifest.summary.get("bad_buffers", 0) > last.get("bad_buffers", 0):
            log.warning(
                f"More buffers, such as batch-norm statistics, are NaN or infinite at step {name.step}. The last "
                "checkpoint before that is kept, and `lightning-preempt rewind` goes back to it."
            )
