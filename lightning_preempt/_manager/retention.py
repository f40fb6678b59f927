"""Which checkpoints a job keeps."""

from collections.abc import Collection

from lightning_preempt._store.fingerprints import FingerprintStore
from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.store import PARALLEL_REQUESTS
from lightning_preempt._store.threads import in_parallel


def prune(job: Job, newest: CheckpointName, keep_last: int, passed_over: Collection[CheckpointName]) -> None:
    """Call once `newest` is committed."""
    history = job.history()
    kept = job.prune(history, _replaced(job, history, newest, keep_last, passed_over))
    if len(kept.files) < len(history.files):
        job.collect_garbage(kept, newest.attempt)
    FingerprintStore(job.store).delete(lambda name: newest.replaces(name) and name not in kept.files)


def tidy(
    job: Job,
    history: History,
    attempt: Attempt,
    resumed: CheckpointName | None,
    keep_last: int,
    passed_over: Collection[CheckpointName],
) -> None:
    """Call once `attempt` has claimed the job. Does the pruning that earlier attempts did not live to do."""
    ended = history.ended_before(attempt)
    doomed = set(history.abandoned(attempt))
    if resumed:
        doomed.update(_replaced(job, history, resumed, keep_last, passed_over))
    # A job that diverges in every attempt would otherwise pile these up.
    unusable = {*passed_over, *history.files.keys() - {*history.committed, *history.torn()}} & history.files.keys()
    doomed.update(name for name in sorted(unusable)[:-keep_last] if name.attempt in ended)
    kept = job.prune(history, sorted(doomed))
    if ended:
        job.collect_garbage(kept, ended[-1])
    if doomed or ended:
        FingerprintStore(job.store).delete(
            lambda name: name in doomed or (name.attempt in ended and name not in kept.files)
        )


def delete_failed_saves(job: Job, current: CheckpointName) -> None:
    """On a full disk, they would keep every later one from succeeding."""
    history = job.history()
    job.prune(history, [name for name in history.torn() if name.attempt == current.attempt and name < current])


def _replaced(
    job: Job, history: History, newest: CheckpointName, keep_last: int, passed_over: Collection[CheckpointName]
) -> list[CheckpointName]:
    usable = dict.fromkeys(name for name in history.candidates(newest.fit) if name not in passed_over)
    healthy = next((name for name in usable if name <= newest and job.retention_info(name, history).is_finite), None)
    old = expendable(history.files, usable, newest, keep_last, healthy)
    infos = in_parallel(lambda name: job.retention_info(name, history), old, PARALLEL_REQUESTS, ramp_seconds=0.05)
    return [name for name, info in zip(old, infos, strict=True) if not (info.is_milestone and name in usable)]


def expendable(
    present: Collection[CheckpointName],
    usable: Collection[CheckpointName],
    newest: CheckpointName,
    keep_last: int,
    healthy: CheckpointName | None = None,
) -> list[CheckpointName]:
    """What may go now that `newest` is committed, oldest first.

    `usable` are the committed checkpoints that are not known to be damaged: only they count towards `keep_last`.
    `healthy` is the newest whose weights are finite, and stays in any case.
    Nothing later than `newest` is touched, since it is a newer attempt's work, and nothing of another line or fit.
    """
    older = sorted(filter(newest.replaces, present))
    kept = set([name for name in reversed(older) if name in usable][: keep_last - 1])
    return [name for name in older if name not in kept and name != healthy]
