"""Reads which trainings a job holds, and finds the one that a `fit` is."""

import json
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from lightning_preempt import _visits
from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._io.flatten import Json
from lightning_preempt._io.keys import KEY
from lightning_preempt._io.rebuild import items_of, rebuild
from lightning_preempt._manager import liveness
from lightning_preempt._session.choice import Choice, Kind, choose
from lightning_preempt._session.identity import Identity, shortened
from lightning_preempt._settings import Settings
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Summary, has_diverged
from lightning_preempt._store.names import Attempt
from lightning_preempt._store.records import AttemptStart
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_parallel

_UNREADABLE = (CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError)  # The load will say so.

last_modules: "weakref.WeakValueDictionary[str, object]" = weakref.WeakValueDictionary()  # By the job's URL.
_records: dict[tuple[str, Attempt], AttemptStart] = {}  # They never change, and a long sweep asks before each trial.


class StoredTraining:
    """One training of a job's newest line."""

    def __init__(self, job: Job, history: History, number: int, attempts: list[Attempt]) -> None:
        self.number = number
        self._job = job
        self._glance = history
        self._latest = attempts[-1]
        self._claimed = next((each for each in reversed(attempts) if each in history.recorded_attempts), None)
        self.record = self._read_record(self._claimed) if self._claimed else AttemptStart()
        self.identity: Identity = dict(self.record.get("identity") or shortened(self._identity_in_checkpoint()))  # type: ignore[assignment]

    def finished_at(self) -> Mapping[str, float] | None:
        summary = self._newest_summary
        if not summary.get("finished") or has_diverged(summary):
            return None
        return {"max_epochs": summary["epoch"], "max_steps": summary["step"]}

    def is_running(self) -> bool:
        return self._is_running

    @cached_property
    def _history(self) -> History:
        return self._job.look_further(self._glance, self.number)

    @cached_property
    def _is_running(self) -> bool:
        return self._claimed is not None and liveness.is_running(self._job, self._claimed)

    @cached_property
    def _newest_summary(self) -> Summary:
        """Nothing where a rewind or another attempt has come since."""
        for name in self._history.candidates(self.number)[:1]:
            with suppress(*_UNREADABLE):
                if name.attempt == self._latest:
                    return checkpoint.read_manifest(self._job.folder(name), self._history.files[name]).summary
        return {}

    def _read_record(self, attempt: Attempt) -> AttemptStart:
        key = self._job.store.url, attempt
        _records[key] = _records.get(key) or self._job.start(attempt)
        return _records[key]

    def _identity_in_checkpoint(self) -> Identity:
        """For formats 1 and 2, and where the record is lost."""
        for name in self._history.candidates(self.number):
            with suppress(*_UNREADABLE, KeyError, ValueError):
                folder = self._job.folder(name)
                manifest = checkpoint.read_manifest(folder, self._history.files[name], check_sizes=False)
                file = names.state_file(0)
                checkpoint.check_size(folder, self._history.files[name], file, manifest.files[file])
                tree = json.loads(checkpoint.read_file(folder, file, manifest.files[file]))
                found: Identity = rebuild(_member(_member(tree, KEY), "identity"), {}, weights_only=True)
                return found
        return {}


def stored_trainings(job: Job) -> list[StoredTraining]:
    """The latest first."""
    history = job.glance()
    numbered = list(history.trainings().items())
    found = in_parallel(lambda each: StoredTraining(job, history, *each), numbered, PARALLEL_REQUESTS)
    # Formats 1 and 2 numbered the trainings in the order of the script.
    after = None
    for training in sorted(found, key=lambda each: each.number):
        training.identity.setdefault("place", {"after": after, "checkpoint": None})
        after = training.number
    return found


def find_training(settings: Settings, identity: Identity, module: object) -> tuple[Settings, Choice, AttemptStart]:
    """For rank 0. Also returns the job to use, and the training's latest record."""

    def look_in(job: Settings) -> tuple[list[StoredTraining], list[_visits.Visit]]:
        store = Store.open(job.job_url, job.storage_options).with_patience(job.max_outage_seconds)
        return stored_trainings(Job(store)) if job.auto_resume else [], _visits.earlier(job.job_url, job.origin)

    def choose_in(
        job: Settings, stored: list[StoredTraining], visits: list[_visits.Visit]
    ) -> tuple[Settings, Choice, AttemptStart]:
        is_same_module = last_modules.get(job.job_url) is module
        choice = choose(shortened(identity), stored, visits, job.job_id.named_by, is_same_module=is_same_module)
        return job, choice, next((each.record for each in stored if each.number == choice.number), AttemptStart())

    stored, visits = look_in(settings)
    if settings.job_id.formerly and not (stored or visits):
        # The first run that matches a job which an earlier version shared between commands goes on with it.
        former = replace(settings, job_id=settings.job_id._replace(value=settings.job_id.formerly))
        theirs, visits_there = look_in(former)
        owners = {each.identity.get("job") for each in theirs} - {None}
        if visits_there or identity["job"] in owners:
            return choose_in(former, theirs, visits_there)
        if theirs and not owners:
            found = choose_in(former, theirs, [])
            if found[1].kind is Kind.SAME:
                return found
    return choose_in(settings, stored, visits)


def _member(node: Json, key: str) -> Json:
    return {name: held for name, held in items_of(node) if isinstance(name, str)}[key]
