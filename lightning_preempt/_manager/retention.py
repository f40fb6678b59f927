"""Which checkpoints a job keeps."""

from collections.abc import Collection

from lightning_preempt._store.fingerprints import FingerprintStore
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import CheckpointName


def prune(job: Job, newest: CheckpointName, keep_last: int, passed_over: Collection[CheckpointName]) -> None:
    """Call once `newest` is committed."""
    history = job.history()
    usable = dict.fromkeys(name for name in history.candidates(newest.fit) if name not in passed_over)
    healthy = next((name for name in usable if name <= newest and job.retention_info(name, history).is_finite), None)
    doomed = expendable(history.files, usable, newest, keep_last, healthy)
    job.prune(history, doomed, newest)
    kept = history.files.keys() - doomed
    FingerprintStore(job.store).delete(lambda name: newest.replaces(name) and name not in kept)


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
