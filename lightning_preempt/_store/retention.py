"""What to keep. No I/O."""

from collections.abc import Collection

from lightning_preempt._store.names import CheckpointName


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
    older = sorted(
        name for name in present if name < newest and (name.attempt.line, name.fit) == (newest.attempt.line, newest.fit)
    )
    kept = set([name for name in reversed(older) if name in usable][: keep_last - 1])
    return [name for name in older if name not in kept and name != healthy]
