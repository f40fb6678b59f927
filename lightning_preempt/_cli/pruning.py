"""What `prune` deletes."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning_preempt._cli.survey import Entry, Survey, find_damage, find_jobs
from lightning_preempt._durations import parse_duration
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, IncompatibleCheckpointError
from lightning_preempt._store import checkpoint, urls
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import Store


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


def parse_age(text: str) -> float:
    """Stricter than the callback, because a misread age deletes too much."""
    if re.search(r"^[\s\d.]*$|M(?![A-Za-z])", text):
        raise ConfigurationError(f'--older-than {text!r} needs a clear unit. Write it like "30d", "12h" or "5min".')
    return parse_duration(text, "--older-than")


def jobs_within(store: Store) -> list[Job]:
    """Without those that only a link leads to."""

    def is_linked(path: str, job: Job) -> bool:
        return os.path.realpath(job.store.url) != os.path.normpath(os.path.join(os.path.realpath(store.url), path))

    return [job for path, job in find_jobs(store).items() if urls.scheme_of(store.url) or not is_linked(path, job)]


def delete_job(survey: Survey) -> Plan:
    if _has_newer_format(survey):
        raise IncompatibleCheckpointError(f"{survey.job.store} holds a newer format. Upgrade lightning-preempt.")
    return Plan(survey, sorted(survey.history.files), is_whole_job=True)


def delete_finished(surveys: Iterable[Survey], older_than: float | None) -> list[Plan]:
    """A job's named trainings go together or not at all, since a retry of its script would repeat a missing one."""
    families: dict[str, list[Survey]] = defaultdict(list)
    for survey in surveys:
        url = survey.job.store.url
        is_named = any(start.get("name") for start, _ in survey.job.records().values())
        families[url.rpartition("/")[0] if is_named else url].append(survey)

    def is_over(survey: Survey) -> bool:
        return survey.is_finished and not _has_newer_format(survey) and _is_old(survey.candidates()[0], older_than)

    return [delete_job(survey) for family in families.values() if all(map(is_over, family)) for survey in family]


def thin_out(survey: Survey, keep: int | None, older_than: float | None) -> Plan:
    if _has_newer_format(survey):
        return Plan(survey, [])
    counted = [entry for entry in survey.entries if not entry.problem][: keep or 0]
    chosen = {entry.name for entry in survey.entries if entry not in counted and _is_old(entry, older_than)}
    committed = survey.history.committed
    if chosen:
        line = committed[0].attempt.line  # The newest line may have no commit yet.
        fits = {name.fit for name in survey.history.candidates(line=line)}
        valid = [_newest_valid(survey.candidates(fit, line)) for fit in fits]
        # Where nothing is whole, someone may yet mend what is there.
        chosen = set() if None in valid else chosen.difference(valid)
    leftovers = {name for name in survey.history.files.keys() - committed if committed and name < committed[0]}
    return Plan(survey, sorted(chosen | leftovers))


def _has_newer_format(survey: Survey) -> bool:
    return any(entry.is_newer_format for entry in survey.entries)


def _is_old(entry: Entry, older_than: float | None) -> bool:
    return older_than is None or time.time() - entry.summary.get("time", time.time()) > older_than


def _newest_valid(candidates: Sequence[Entry]) -> CheckpointName | None:
    for entry in candidates:
        try:
            if not find_damage(entry.folder, None):
                return entry.name
        except CheckpointNotFoundError:
            return None
    return None
