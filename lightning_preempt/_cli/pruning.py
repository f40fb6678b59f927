"""What `prune` deletes."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from lightning_preempt._cli.inventory import Entry, Inventory, ListedCheckpoint, ListedJob, find_damage, find_jobs
from lightning_preempt._durations import parse_duration
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, IncompatibleCheckpointError
from lightning_preempt._manager import liveness, retention
from lightning_preempt._store import checkpoint, urls
from lightning_preempt._store.fingerprints import FingerprintStore
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import Store


@dataclass
class Plan:
    """What is to go of one job."""

    inventory: Inventory
    checkpoints: list[CheckpointName]  # Oldest first.
    is_whole_job: bool = False

    def carry_out(self) -> None:
        job = self.inventory.job
        if self.is_whole_job:
            job.delete()
        elif self.checkpoints:
            for name in self.checkpoints:
                checkpoint.delete(job.folder(name), self.inventory.history.files[name])
            FingerprintStore(job.store).delete(self.checkpoints.__contains__)
            # A training's newest attempt may be alive, with files uploaded for a manifest that is yet to come.
            history = self.inventory.history
            newest = {*(attempts[-1] for attempts in history.trainings().values()), max(history.attempts)}
            ended = history.attempts - (set() if self.inventory.is_finished else newest)
            # Listed anew, since a live attempt may have replaced all checkpoints while we verified one.
            job.collect_garbage(job.history(), ended.__contains__)


def parse_age(text: str) -> float:
    """Stricter than the callback, because a misread age deletes too much."""
    if re.search(r"^[\s\d.]*$|M(?![A-Za-z])", text):
        raise ConfigurationError(f'--older-than {text!r} needs a clear unit. Write it like "30d", "12h" or "5min".')
    return parse_duration(text, "--older-than")


def jobs_within(store: Store) -> list[ListedJob]:
    """Without those that only a link leads to."""

    def is_linked(path: str, job: Job) -> bool:
        return os.path.realpath(job.store.url) != os.path.normpath(os.path.join(os.path.realpath(store.url), path))

    jobs = find_jobs(store).items()
    return [listed for path, listed in jobs if urls.scheme_of(store.url) or not is_linked(path, listed.job)]


def delete_job(inventory: Inventory) -> Plan:
    if _has_newer_format(inventory):
        raise IncompatibleCheckpointError(f"{inventory.job.store} holds a newer format. Upgrade lightning-preempt.")
    return Plan(inventory, sorted(inventory.history.files), is_whole_job=True)


def delete_finished(inventories: Iterable[Inventory], older_than: float | None, *, milestones: bool) -> list[Plan]:
    """A job's named trainings go together or not at all, since a retry of its script would repeat a missing one."""
    families: dict[str, list[Inventory]] = defaultdict(list)
    for inventory in inventories:
        url = inventory.job.store.url
        is_named = any(start.get("name") for start, _ in inventory.job.records().values())
        families[url.rpartition("/")[0] if is_named else url].append(inventory)

    def is_over(inventory: Inventory) -> bool:
        return (
            inventory.is_finished
            and not liveness.may_be_alive(inventory.job, max(inventory.history.attempts))
            and not _has_newer_format(inventory)
            and _is_old(inventory.candidates()[0], older_than)
            and (milestones or not any(entry.is_milestone for entry in inventory.entries))
        )

    return [delete_job(inventory) for family in families.values() if all(map(is_over, family)) for inventory in family]


def thin_out(inventory: Inventory, keep: int | None, older_than: float | None, *, milestones: bool) -> Plan:
    if _has_newer_format(inventory):
        return Plan(inventory, [])
    counted = [entry for entry in inventory.entries if not entry.problem][: keep or 0]
    spared = [*counted, *(entry for entry in inventory.entries if entry.is_milestone and not milestones)]
    chosen = {entry.name for entry in inventory.entries if entry not in spared and _is_old(entry, older_than)}
    committed = inventory.history.committed
    if chosen:
        line = committed[0].attempt.line  # The newest line may have no commit yet.
        fits = {name.fit for name in inventory.history.candidates(line=line)}
        valid = [_newest_valid(inventory, fit, line) for fit in fits]
        # Where nothing is whole, someone may yet mend what is there.
        chosen = set() if None in valid else chosen.difference(valid)
        for newest_valid in filter(None, valid):  # The last whose buffers are finite stays too.
            older = [name for name in inventory.history.candidates(newest_valid.fit, line) if name <= newest_valid]
            chosen -= retention.healthiest(inventory.job, inventory.history, older)
    newest = {name.fit: name for name in reversed(committed)}
    leftovers = {name for name in inventory.history.files.keys() - committed if name < newest.get(name.fit, name)}
    return Plan(inventory, sorted(chosen | leftovers))


def _has_newer_format(inventory: Inventory) -> bool:
    return any(entry.is_newer_format for entry in inventory.entries)


def _is_old(entry: Entry, older_than: float | None) -> bool:
    return older_than is None or time.time() - entry.summary.get("time", time.time()) > older_than


def _newest_valid(inventory: Inventory, fit: int, line: int) -> CheckpointName | None:
    for entry in inventory.candidates(fit, line):
        try:
            if not find_damage(ListedCheckpoint(entry.folder, inventory.history.files[entry.name])):
                return entry.name
        except CheckpointNotFoundError:
            return None
    return None
