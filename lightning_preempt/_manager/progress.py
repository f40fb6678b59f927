"""Notices a job whose attempts come and go without moving it on. Imports no torch, since `status` asks too."""

from collections.abc import Collection

from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import Attempt, CheckpointName

WARN_AFTER_ATTEMPTS = 3


def lack_of_progress(job: Job, history: History, passed_over: Collection[CheckpointName]) -> str | None:
    """The warning, with its likely cause."""
    newest = next((name for name in history.candidates() if name not in passed_over), None)
    in_vain = sorted(
        each for each in history.attempts if each.line == history.line and (not newest or each > newest.attempt)
    )
    if (count := len(in_vain) + len(history.launches)) < WARN_AFTER_ATTEMPTS:
        return None
    since = f" since step {newest.step}" if newest else ""
    return (
        f"This job makes no progress: {count} attempts{since} have committed nothing that a resume would use. "
        + _likely_cause(job, history, in_vain)
    )


def _likely_cause(job: Job, history: History, in_vain: list[Attempt]) -> str:
    if len(history.launches) > len(in_vain):
        return (
            "They ended before their first step, in the restore or in the script's start. See their logs. The machine "
            "may be short of memory, or the restore may take longer than the time between two preemptions."
        )
    if any(name.attempt in in_vain for name in history.committed):
        return "Their checkpoints are damaged, or their weights are not finite. `lightning-preempt ls` tells which."
    _, end = job.records(in_vain[-1:])[in_vain[-1]]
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
