"""What `prune` deletes."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning_preempt._cli import health
from lightning_preempt._cli.inventory import Entry, Inventory, ListedCheckpoint, ListedJob, find_damage, find_jobs
from lightning_preempt._durations import parse_duration
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, IncompatibleCheckpointError
from lightning_preempt._manager import liveness, retention
from lightning_preempt._store import checkpoint, urls
from lightning_preempt._store.fingerprints import FingerprintStore
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import chunks_in
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import Store


@dataclass
class Plan:
    """What is to go of one job."""

    inventory: Inventory
    checkpoints: list[CheckpointName]  # Oldest first.
    is_whole_job: bool = False

    def sizes(self) -> dict[CheckpointName, int]:
        """What each frees. A synced file counts for the last that names it, unless one that stays does."""
        inventory = self.inventory
        named = {entry.name: chunks_in(entry.synced) for entry in inventory.entries}
        counted = set[str]().union(*(named[name] for name in named.keys() - self.checkpoints))
        sizes = {}
        for name in reversed(self.checkpoints):
            own = named.get(name, set()) - counted
            counted |= own
            sizes[name] = sum(inventory.history.files[name].values()) + sum(inventory.chunks.get(c, 0) for c in own)
        return dict(reversed(sizes.items()))

    @property
    def size(self) -> int:
        return self.inventory.size if self.is_whole_job else sum(self.sizes().values())


def carry_out(plans: Sequence[Plan]) -> None:
    """If this is interrupted, the next `prune` finishes it."""
    for plan in plans:
        if plan.is_whole_job:
            plan.inventory.job.begin_deletion(plan.inventory.history)
    for plan in plans:
        if plan.is_whole_job:
            plan.inventory.job.delete()
        elif not _has_newer_format(plan.inventory):
            _delete_checkpoints(plan)


def _delete_checkpoints(plan: Plan) -> None:
    """And whatever belongs to none of those that are left."""
    job = plan.inventory.job
    history = plan.inventory.history
    for name in plan.checkpoints:
        checkpoint.delete(job.folder(name), history.files[name])
    left = job.history()  # A live attempt may have replaced all checkpoints while we verified one.
    newest = {name.fit: name for name in reversed(left.committed)}
    FingerprintStore(job.store).delete(
        lambda name: name in plan.checkpoints or (name not in left.files and name < newest.get(name.fit, name))
    )
    # A training's newest attempt may be alive, with files uploaded for a manifest that is yet to come.
    latest = {*(attempts[-1] for attempts in history.trainings().values()), max(history.attempts, default=None)}
    ended = history.attempts - (set() if plan.inventory.is_finished else latest)
    job.collect_garbage(left, ended.__contains__)


def with_interrupted(plans: Sequence[Plan], inventories: Iterable[Inventory]) -> list[Plan]:
    """Adds the jobs that an earlier `prune` had begun to delete."""
    begun = [delete_job(each) for each in inventories if each.history.is_being_deleted]
    return [*begun, *(plan for plan in plans if not plan.inventory.history.is_being_deleted)]


def parse_age(text: str, option: str = "--older-than") -> float:
    """Stricter than the callback, because a misread age deletes too much."""
    if re.search(r"^[\s\d.]*$|M(?![A-Za-z])", text):
        raise ConfigurationError(f'{option} {text!r} needs a clear unit. Write it like "30d", "12h" or "5min".')
    return parse_duration(text, option)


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


def delete_abandoned(inventories: Iterable[Inventory], older_than: float, *, milestones: bool) -> list[Plan]:
    """Those that have not finished, and have given no sign of life for that long."""

    def is_left(inventory: Inventory) -> bool:
        found, _ = health.of_job(inventory)
        times = [found.last_sign or 0, *(entry.summary.get("time", 0) for entry in inventory.entries)]
        return (
            found.last_sign is not None  # A path of the plugin's has none.
            and not found.is_alive
            and time.time() - max(times) > older_than
            and _may_go_whole(inventory, milestones=milestones)
        )

    chosen = [family for family in _families(inventories) if not all(each.is_finished for each in family)]
    return [delete_job(inventory) for family in chosen if all(map(is_left, family)) for inventory in family]


def delete_finished(inventories: Iterable[Inventory], older_than: float | None, *, milestones: bool) -> list[Plan]:
    def has_launched(inventory: Inventory) -> bool:
        """Since its last commit, as for a higher limit or a further stage. It may be restoring, or await its retry."""
        last_commit = inventory.candidates()[0].summary["time"]
        since = max(last_commit, time.time() - older_than if older_than else 0)
        return any((inventory.job.launched_at(launch) or 0) > since for launch in inventory.history.launches)

    def is_over(inventory: Inventory) -> bool:
        return inventory.history.is_being_deleted or (
            inventory.is_finished
            and not has_launched(inventory)
            and not liveness.may_be_alive(inventory.job, max(inventory.history.attempts))
            and _is_old(inventory.candidates()[0], older_than)
            and _may_go_whole(inventory, milestones=milestones)
        )

    return [
        delete_job(inventory) for family in _families(inventories) if all(map(is_over, family)) for inventory in family
    ]


def thin_out(inventory: Inventory, keep: int | None, older_than: float | None, *, milestones: bool) -> Plan:
    if _has_newer_format(inventory):
        return Plan(inventory, [])
    useful_first = sorted(inventory.entries, key=lambda entry: inventory.history.is_rewound(entry.name))
    counted = [entry for entry in useful_first if not entry.problem][: keep or 0]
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


def _families(inventories: Iterable[Inventory]) -> list[list[Inventory]]:
    """A job's named trainings go together or not at all, since a retry of its script would repeat a missing one."""
    families: dict[str, list[Inventory]] = defaultdict(list)
    for inventory in sorted(inventories, key=lambda each: not each.history.recorded_attempts):
        store = inventory.job.store
        starts = [inventory.job.start(attempt) for attempt in inventory.history.recorded_attempts[-3:]]
        # One that has only launched has no record to tell.
        is_named = any(start.get("name") for start in starts) if any(starts) else store.parent.url in families
        families[store.parent.url if is_named else store.url].append(inventory)
    return list(families.values())


def _may_go_whole(inventory: Inventory, *, milestones: bool) -> bool:
    return not _has_newer_format(inventory) and (milestones or not any(each.is_milestone for each in inventory.entries))


def _has_newer_format(inventory: Inventory) -> bool:
    return any(entry.is_newer_format for entry in inventory.entries)


def _is_old(entry: Entry, older_than: float | None) -> bool:
    return older_than is None or time.time() - entry.summary.get("time", time.time()) > older_than


def _newest_valid(inventory: Inventory, fit: int, line: int) -> CheckpointName | None:
    for entry in inventory.candidates(fit, line):
        try:
            if not find_damage(ListedCheckpoint(entry.folder, inventory.history.files[entry.name], inventory.job)):
                return entry.name
        except CheckpointNotFoundError:
            return None
    return None
