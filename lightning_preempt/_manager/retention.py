"""Which checkpoints a job keeps."""

from collections.abc import Collection, Iterable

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
        collect_garbage(job, history, kept, newest.attempt, newest.fit)
    FingerprintStore(job.store).delete(lambda name: newest.replaces(name) and name not in kept.files)


def tidy(
    job: Job,
    history: History,
    attempt: Attempt,
    fit: int,
    resumed: CheckpointName | None,
    keep_last: int,
    passed_over: Collection[CheckpointName],
) -> None:
    """Call once `attempt` has claimed the job. Does the pruning that earlier attempts did not live to do."""
    ended = history.ended_before(attempt, fit)
    doomed = set(history.abandoned(attempt, fit))
    if resumed and resumed.fit == fit:
        doomed.update(_replaced(job, history, resumed, keep_last, passed_over))
    # A job that diverges in every attempt would otherwise pile these up.
    unusable = {*passed_over, *history.files.keys() - {*history.committed, *history.torn()}} & history.files.keys()
    doomed.update(name for name in sorted(unusable)[:-keep_last] if name.attempt in ended)
    kept = job.prune(history, sorted(doomed))
    if ended:
        collect_garbage(job, history, kept, ended[-1], fit)
    if doomed or ended:
        FingerprintStore(job.store).delete(
            lambda name: name in doomed or (name.attempt in ended and name not in kept.files)
        )


def delete_failed_saves(job: Job, current: CheckpointName) -> None:
    """On a full disk, they would keep every later one from succeeding."""
    history = job.history()
    job.prune(history, [name for name in history.torn() if name.attempt == current.attempt and name < current])


def collect_garbage(job: Job, before: History, kept: History, last: Attempt, fit: int) -> None:
    """Later attempts, and those of other trainings, may have stored files for a manifest that is yet to come."""
    job.collect_garbage(kept, lambda owner: owner <= last and before.fits.get(owner, fit) == fit)


def _replaced(
    job: Job, history: History, newest: CheckpointName, keep_last: int, passed_over: Collection[CheckpointName]
) -> list[CheckpointName]:
    usable = dict.fromkeys(
        name for name in history.candidates(newest.fit, newest.attempt.line) if name not in passed_over
    )
    present = [name for name in history.files if not history.is_rewound(name)]
    old = expendable(present, usable, newest, keep_last, healthiest(job, history, [n for n in usable if n <= newest]))
    infos = in_parallel(lambda name: job.retention_info(name, history), old, PARALLEL_REQUESTS, ramp_seconds=0.05)
    return [name for name, info in zip(old, infos, strict=True) if not (info.is_milestone and name in usable)]


def healthiest(job: Job, history: History, newest_first: Iterable[CheckpointName]) -> set[CheckpointName]:
    """The newest with finite parameters, and of all with those, the newest with the fewest buffers that are not."""
    counts: dict[CheckpointName, int] = {}
    for name in newest_first:
        info = job.retention_info(name, history)
        if info.is_finite:
            counts[name] = info.bad_buffers
            if not info.bad_buffers:
                break
    return {next(iter(counts)), min(counts, key=counts.__getitem__)} if counts else set()


def expendable(
    present: Collection[CheckpointName],
    usable: Collection[CheckpointName],
    newest: CheckpointName,
    keep_last: int,
    healthy: Collection[CheckpointName] = (),
) -> list[CheckpointName]:
    """What may go now that `newest` is committed, oldest first.

    `usable` are the committed checkpoints that are not known to be damaged: only they count towards `keep_last`.
    The `healthy` ones stay in any case.
    Nothing later than `newest` is touched, since it is a newer attempt's work, and nothing of another line or fit.
    """
    older = sorted(filter(newest.replaces, present))
    kept = set([name for name in reversed(older) if name in usable][: keep_last - 1])
    return [name for name in older if name not in kept and name not in healthy]
