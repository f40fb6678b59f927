"""Which checkpoints a job keeps."""

from collections.abc import Collection, Iterable

from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.store import PARALLEL_REQUESTS
from lightning_preempt._store.threads import in_parallel


def replaced(
    job: Job, history: History, newest: CheckpointName, keep_last: int, passed_over: Collection[CheckpointName]
) -> tuple[list[CheckpointName], set[CheckpointName]]:
    """What may go now that `newest` is committed, and the milestones that would otherwise have gone."""
    candidates = history.candidates(newest.fit, newest.attempt.line)
    usable = dict.fromkeys(name for name in candidates if name not in passed_over)
    present = [name for name in history.files if not history.is_rewound(name)]
    healthy = healthiest(job, history, [name for name in usable if name <= newest])
    old = expendable(present, usable, newest, keep_last, healthy)
    infos = in_parallel(lambda name: job.retention_info(name, history), old, PARALLEL_REQUESTS, ramp_seconds=0.05)
    milestones = {name for name, info in zip(old, infos, strict=True) if info.is_milestone and name in usable}
    return [name for name in old if name not in milestones], milestones


def left_behind(
    job: Job,
    history: History,
    attempt: Attempt,
    fit: int,
    resumed: CheckpointName | None,
    keep_last: int,
    passed_over: Collection[CheckpointName],
) -> list[CheckpointName]:
    """What may go once `attempt` has claimed that training."""
    ended = history.ended_before(attempt, fit)
    doomed = set(history.abandoned(attempt, fit))
    if resumed and resumed.fit == fit:
        doomed.update(replaced(job, history, resumed, keep_last, passed_over)[0])
    # A job that diverges in every attempt would otherwise pile these up.
    unusable = {*passed_over, *history.files.keys() - {*history.committed, *history.torn()}} & history.files.keys()
    doomed.update(name for name in sorted(unusable)[:-keep_last] if name.attempt in ended)
    return sorted(doomed)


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
