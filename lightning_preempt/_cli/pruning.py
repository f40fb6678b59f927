"""What `prune` deletes."""

import time
from dataclasses import dataclass

from lightning_preempt._cli.survey import Entry, Survey, find_damage
from lightning_preempt._errors import CheckpointNotFoundError, IncompatibleCheckpointError
from lightning_preempt._store import checkpoint
from lightning_preempt._store.names import CheckpointName


@dataclass
class Plan:
    survey: Survey
    checkpoints: list[CheckpointName]  # Oldest first.
    is_whole_job: bool = False

    def carry_out(self) -> None:
        job = self.survey.job
        if self.is_whole_job:
            job.delete()
        elif self.checkpoints:
            for name in self.checkpoints:
                checkpoint.delete(job.folder(name), self.survey.history.files[name])
            # The newest attempt may be alive, with files uploaded for a manifest that is yet to come.
            ended = sorted(self.survey.history.attempts)[: None if self.survey.is_finished else -1]
            if ended:
                job.collect_garbage(ended[-1])


def plan(survey: Survey, *, keep: int | None, older_than: float | None, finished: bool, delete_job: bool) -> Plan:
    def is_old(entry: Entry) -> bool:
        return older_than is None or time.time() - entry.summary.get("time", time.time()) > older_than

    has_newer_format = any(entry.is_newer_format for entry in survey.entries)
    if has_newer_format and delete_job:
        raise IncompatibleCheckpointError(f"{survey.job.store} holds a newer format. Upgrade lightning-preempt.")
    if has_newer_format or (finished and not survey.is_finished):
        return Plan(survey, [])
    if delete_job or (finished and keep is None and is_old(survey.candidates()[0])):
        return Plan(survey, sorted(survey.history.files), is_whole_job=True)
    if finished and keep is None:
        return Plan(survey, [])
    counted = [entry for entry in survey.entries if not entry.problem][: keep or 0]
    chosen = {entry.name for entry in survey.entries if entry not in counted and is_old(entry)}
    if chosen:
        valid = [_newest_valid(survey, fit) for fit in {name.fit for name in survey.history.candidates()}]
        # Where nothing is whole, someone may yet mend what is there.
        chosen = set() if None in valid else chosen.difference(valid)
    committed = survey.history.committed
    leftovers = {name for name in survey.history.files.keys() - committed if committed and name < committed[0]}
    return Plan(survey, sorted(chosen | leftovers))


def _newest_valid(survey: Survey, fit: int) -> CheckpointName | None:
    for entry in survey.candidates(fit):
        try:
            if not find_damage(entry.folder, None):
                return entry.name
        except CheckpointNotFoundError:
            return None
    return None
