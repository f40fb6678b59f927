"""Finds out what a URL holds: jobs, their checkpoints, and whether those are whole. Imports no torch."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from lightning_preempt._errors import (
    CheckpointNotFoundError,
    ConfigurationError,
    DamagedCheckpointError,
    IncompatibleCheckpointError,
)
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.chunks import ChunkStore
from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Summary, SyncedFolders, chunks_in, has_diverged
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_parallel
from lightning_preempt._waits import Wait

T = TypeVar("T")

_RAMP_SECONDS = 0.01

_IN_JOB = re.compile(
    f"(?:(.*)/)?({names.CHECKPOINTS}|{names.ATTEMPTS}|{names.FILES})/((?:fit[0-9]+/|all/)?line[0-9]+-attempt.*|launch-.*|failure-.*)",
    re.DOTALL,
)
_RANKING = re.compile(r"^checkpoints:.*'monitor': '(?P<monitor>.*?)', 'mode': '(?P<mode>min|max)'")  # In its state_key.


class ListedJob(NamedTuple):
    """A job, as the one listing of the URL found it."""

    job: Job
    history: History
    chunks: dict[str, int]  # The sizes of those in `_files`.


class ListedCheckpoint(NamedTuple):
    """A committed checkpoint, with its job unless it was copied out of that."""

    folder: Store
    sizes: dict[str, int]
    job: Job | None = None
    chunks: Mapping[str, int] = {}  # Of that job, if it was listed.


@dataclass
class Entry:
    """A committed checkpoint, as far as its manifest tells."""

    name: CheckpointName
    folder: Store
    size: int  # Of its own folder.
    summary: Summary
    synced: SyncedFolders = field(default_factory=dict)
    problem: str | None = None
    is_newer_format: bool = False
    is_set_aside: bool = False  # By a rewind or a fresh start, so that no resume uses it.

    @property
    def state(self) -> str:
        if self.problem:
            return "newer format" if self.is_newer_format else "damaged"
        if has_diverged(self.summary):
            return "not finite"
        return "finished" if self.summary.get("finished") else "committed"

    @property
    def is_milestone(self) -> bool:
        return bool(self.summary.get("milestone"))

    @property
    def synced_size(self) -> int:
        return sum(file.size for files in self.synced.values() for file in files.values())

    @property
    def best(self) -> dict[str, object] | None:
        """Of the first ModelCheckpoint that has a metric."""
        for key, files in self.synced.items():
            ranking = _RANKING.search(key)
            scores = {name: float(file.score) for name, file in files.items() if file.score is not None}
            if ranking and scores:
                name = (min if ranking["mode"] == "min" else max)(scores, key=scores.__getitem__)
                score = scores[name] if math.isfinite(scores[name]) else None
                return {"file": name, "monitor": ranking["monitor"], "score": score, "source": key}
        return None

    def as_json(self) -> dict[str, object]:
        found = {key: self.summary.get(key) for key in ("epoch", "time")}
        marks = {"state": self.state, "milestone": self.is_milestone, "set_aside": self.is_set_aside}
        sizes = {"bytes": self.size + self.synced_size, "synced_bytes": self.synced_size}
        return {"url": self.folder.url, "step": self.name.step, **found, **sizes, **marks, "best": self.best}


@dataclass
class Inventory:
    """A job, with what its checkpoints' manifests say."""

    job: Job
    history: History
    entries: list[Entry]  # Newest first.
    chunks: dict[str, int]

    @property
    def size(self) -> int:
        """A synced file that several checkpoints name is stored once."""
        return sum(sum(files.values()) for files in self.history.files.values()) + sum(self.chunks.values())

    def candidates(self, fit: int | None = None, line: int | None = None) -> list[Entry]:
        """In the order in which a resume would try them."""
        usable = set(self.history.candidates(fit, line))
        entries = [entry for entry in self.entries if entry.name in usable and entry.state != "damaged"]
        return sorted(entries, key=lambda entry: entry.state == "not finite")

    def passed_over(self) -> set[CheckpointName]:
        """Those that a resume is known not to use."""
        has_finite = any(entry.state in ("committed", "finished") for entry in self.candidates())
        return {
            each.name for each in self.entries if each.state == "damaged" or (each.state == "not finite" and has_finite)
        }

    @property
    def latest_training(self) -> int | None:
        return next(iter(self.history.trainings()), None)

    @cached_property
    def is_finished(self) -> bool:
        """Each of its trainings is, or its script has gone on to another, as after a trial that was pruned."""
        trainings = self.history.trainings()
        unfinished = self.unfinished_attempts()
        newest = max(self.history.attempts, default=None)
        if not trainings or newest in unfinished or newest not in self.history.fits:
            return False
        latest = [attempts[-1] for attempts in trainings.values()] if unfinished else []
        places = [
            start["identity"]["place"] if "identity" in start else None
            for start, _ in self.job.records(latest).values()
        ]
        left = {place["after"] for place in places if place}
        # Formats 1 and 2 ran their trainings one after another.
        return all(self.history.fits[each] in left or not places[latest.index(each)] for each in unfinished)

    def unfinished_attempts(self) -> list[Attempt]:
        """The latest of each training that has not finished."""
        trainings = self.history.trainings().items()
        return [attempts[-1] for fit, attempts in trainings if not self._has_finished(fit, attempts[-1])]

    def _has_finished(self, fit: int, latest: Attempt) -> bool:
        newest = self.candidates(fit)[:1]
        return bool(newest and newest[0].state == "finished" and newest[0].name.attempt == latest)


def find_jobs(store: Store) -> dict[str, ListedJob]:
    """By their path below `store`. The empty path is `store` itself."""
    keys = store.list()
    if jobs := _jobs_among(keys, store):
        return jobs
    if _is_checkpoint(keys):
        raise ConfigurationError(f"{store} is one checkpoint. Give its job's folder, which holds {names.CHECKPOINTS}.")
    raise CheckpointNotFoundError(f"There is no job at or below {store}. Give a dirpath, or a job's folder in it.")


def only_job(store: Store) -> ListedJob:
    jobs = find_jobs(store)
    if "" not in jobs:
        raise ConfigurationError(
            f"{store} is not a job. Give one of those below it, such as {next(iter(jobs.values())).job.store}"
        )
    return jobs[""]


def find_checkpoints(store: Store) -> list[ListedCheckpoint]:
    """Every committed one at or below `store`."""
    keys = store.list()
    copies = defaultdict[str, dict[str, int]](dict)
    for key, size in sorted(keys.items()):
        if not _IN_JOB.fullmatch(key):
            path, _, file = key.rpartition("/")
            copies[path][file] = size
    found = [
        ListedCheckpoint(job.folder(name), history.files[name], job, chunks)
        for job, history, chunks in _jobs_among(keys, store).values()
        for name in history.committed
    ]
    found += [_alone(store / path if path else store, sizes) for path, sizes in copies.items() if _is_checkpoint(sizes)]
    if not found:
        raise CheckpointNotFoundError(f"There is no committed checkpoint at or below {store}.")
    return found


def _alone(folder: Store, sizes: dict[str, int]) -> ListedCheckpoint:
    """The listing did not reach its job, if it lies in one."""
    url = names.job_url_of(folder.url)
    return ListedCheckpoint(folder, sizes, Job(Store.open(url, folder.storage_options)) if url else None)


def _jobs_among(keys: Mapping[str, int], store: Store) -> dict[str, ListedJob]:
    jobs: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for key, size in keys.items():
        if match := _IN_JOB.fullmatch(key):
            jobs[match[1] or ""][match[2]][match[3]] = size
    paths = sorted(path for path, folders in jobs.items() if folders.keys() - {names.FILES})
    found = {path: Job(store / path if path else store) for path in paths}
    return {
        path: ListedJob(
            job, job.history_from(jobs[path][names.CHECKPOINTS], jobs[path][names.ATTEMPTS]), jobs[path][names.FILES]
        )
        for path, job in found.items()
    }


def _is_checkpoint(files: Mapping[str, int]) -> bool:
    return names.MARKER in files or {names.MANIFEST, names.state_file(0)} <= files.keys()


def take_inventory(job: Job, history: History, chunks: dict[str, int]) -> Inventory:
    def look(name: CheckpointName) -> Entry | None:
        entry = Entry(name, job.folder(name), sum(history.files[name].values()), {})
        entry.is_set_aside = name.attempt.line != history.line or history.is_rewound(name)
        try:
            manifest = checkpoint.read_manifest(entry.folder, history.files[name], check_sizes=False)
            entry.summary = manifest.summary
            entry.synced = job.synced_files(name, manifest)
            checkpoint.check_all_sizes(entry.folder, history.files[name], manifest)
        except CheckpointNotFoundError:
            return None  # The running job has pruned it.
        except (DamagedCheckpointError, IncompatibleCheckpointError) as error:
            entry.problem = str(error)
            entry.is_newer_format = isinstance(error, IncompatibleCheckpointError)
        return entry

    entries = in_parallel(look, history.committed, PARALLEL_REQUESTS, ramp_seconds=_RAMP_SECONDS)
    return Inventory(job, history, list(filter(None, entries)), chunks)


def for_each_job(function: Callable[[Inventory], T], jobs: Sequence[ListedJob]) -> list[T]:
    """Side by side, and with only a few inventories in memory unless the results hold them."""
    progress = Wait("Reading", len(jobs), unit="jobs")

    def look(listed: ListedJob) -> T:
        result = function(take_inventory(*listed))
        progress.advance()
        return result

    with progress.shown():
        return in_parallel(look, jobs, PARALLEL_REQUESTS)


def find_damage(
    target: ListedCheckpoint, advance: Callable[[int], None] = lambda size: None, whole: set[str] | None = None
) -> list[str]:
    """Reads every byte, a few files at a time. In a job, also the synced files that the checkpoint names.

    `whole` has the chunks of those that need no second reading, and gets more.
    """
    folder, sizes, job, _ = target
    whole = set() if whole is None else whole
    try:
        manifest = checkpoint.read_manifest(folder, sizes, check_sizes=False)
    except DamagedCheckpointError as error:
        return [str(error)]

    def check(name: str) -> str | None:
        try:
            if name in manifest.files:
                checkpoint.check_size(folder, sizes, name, manifest.files[name])
                advance(len(checkpoint.read_file(folder, name, manifest.files[name])))
            elif job and f"{job.store.url}/{name}" not in whole:
                advance(len(ChunkStore(job.store).read_chunk(name)))
                whole.add(f"{job.store.url}/{name}")
        except DamagedCheckpointError as error:
            checkpoint.require_not_pruned(folder)
            return str(error)
        return None

    chunks = chunks_in(job.synced_files(CheckpointName.parse(folder.name), manifest)) if job else ()
    return list(filter(None, in_parallel(check, [*manifest.files, *sorted(chunks)], PARALLEL_REQUESTS)))
