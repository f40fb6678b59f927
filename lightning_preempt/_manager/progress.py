"""Notices a job whose attempts come and go without moving it on. Imports no torch, since `status` asks too."""

from collections.abc import Collection

from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import Attempt, CheckpointName, is_launch

WARN_AFTER_ATTEMPTS = 3


def lack_of_progress(
    job: Job, history: History, fit: int | None, passed_over: Collection[CheckpointName]
) -> str | None:
    """The warning, with its likely cause."""
    newest = next((name for name in history.candidates(fit) if name not in passed_over), None)
    rewinds = [label.attempt for label in history.labels if label.rewinds_to is not None and label.fit in (None, fit)]
    fruitful = [*rewinds, *([newest.attempt] if newest else [])]
    attempts = (each for each in history.attempts_of(fit) if each.line == history.line)
    in_vain = [each for each in attempts if not fruitful or each > max(fruitful)]
    launches = sum(is_launch(name, fit) for name in history.launches)
    count = len(in_vain) + launches
    if count < WARN_AFTER_ATTEMPTS:
        return None
    since = f" since step {newest.step}" if newest else ""
    return (
        f"This job makes no progress: {count} attempts{since} have committed nothing that a resume would use. "
        + _likely_cause(job, history, in_vain, launches)
    )


def _likely_cause(job: Job, history: History, in_vain: list[Attempt], launches: int) -> str:
    if launches > len(in_vain):
        return (
            "They ended before their first step, in the restore or in the script's start. See their logs. The machine "
            "may be short of memory, or the restore may take longer than the time between two preemptions."
        )
    if any(name.attempt in in_vain for name in history.committed):
        return "Their checkpoints are damaged, or their weights are not finite. `lightning-preempt ls` tells which."
    end = job.end(in_vain[-1])
    if (outcome := str(end.get("outcome"))).startswith("failed"):
        return f"The last one {outcome} at step {end['step']}, so it may be a crash loop. See its log."
    if any(name.attempt in in_vain for name in history.files):
        return (
            "They began to save, and ended before the commit. The store is failing, or too slow for the time between "
            "two kills: use a faster one, or ask the platform for a longer notice."
        )
    return (
        "They ended before their first save, in a crash loop or by early preemptions. See their logs, or save more "
        "often."
    )
