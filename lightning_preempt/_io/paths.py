"""A path that stands for one checkpoint, as a `.ckpt` file does. It is a job's folder that keeps only its newest."""

import io
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, StoreError
from lightning_preempt._log import printable
from lightning_preempt._store import names, urls
from lightning_preempt._store.checkpoint import read_manifest
from lightning_preempt._store.job import Job
from lightning_preempt._store.store import MissingObjectError, Store

_NEXT = ".next"  # Holds a checkpoint while the file or the link at its path gives way.
_ORDINARY_FILE_BYTES = 4 << 30  # Only to set the time limit of a read.

Upload = Callable[[Store], None]  # Commits the state to that folder.


def replace(path: Store, step: int, upload: Upload) -> None:
    """At every instant, what was there or its successor is whole."""
    spare = path.beside(path.name + _NEXT)
    is_new = _is_link(path) or not Job(path).history().committed
    if is_new and (_is_link(path) or path.is_object()):
        _save_into(Job(spare), step, upload)
        path.parent.delete(path.name)
    _save_into(Job(path), step, upload)
    if is_new and Job(spare).has_checkpoints():
        Job(spare).delete()


def remove(path: Store) -> None:
    job = Job(path)
    if not _is_link(path) and job.has_checkpoints():
        _refuse_real_job(job, bool(job.recorded_attempts()))
        job.delete()
    elif _is_link(path) or path.is_object():
        path.parent.delete(path.name)


def link(target: Store, path: Store) -> None:
    fresh = path.url + _NEXT
    try:
        with suppress(FileNotFoundError):
            os.remove(fresh)
        os.symlink(os.path.relpath(target.url, path.parent.url), fresh)
        if not _is_link(path):
            remove(path)
        os.replace(fresh, path.url)
    except OSError as error:
        raise StoreError(f"Cannot make the link {path}: {error.strerror}. Use save_last=True.") from None


def holds_checkpoint(path: Store) -> bool:
    return bool(Job(path).history().committed) or path.is_object()


def newest_last(places: Iterable[tuple[Store, str]]) -> str | None:
    """The newest committed checkpoint in these folders whose name matches that folder's pattern."""
    found = []
    for folder, pattern in places:
        present = folder.folders()
        matching = [name for name in present if re.fullmatch(f"{pattern}({re.escape(_NEXT)})?", name)]
        local = os.listdir(folder.url) if os.path.isdir(folder.url) else []
        # A kill may have come between the removal of a link's target and the new link.
        has_lost_link = any(
            re.fullmatch(pattern, name) and _is_link(folder / name) and not holds_checkpoint(folder / name)
            for name in local
        )
        for name in present if has_lost_link else matching:
            job = Job(folder / name)
            for newest in job.history().committed[:1]:
                with suppress(CheckpointNotFoundError):
                    found.append((read_manifest(job.folder(newest)).summary["time"], job.store.url))
    return max(found)[1] if found else None


def ordinary_file(path: Store) -> str | io.BytesIO:
    if os.path.isfile(path.url):
        return path.url
    if urls.scheme_of(path.url) and path.is_object():
        with suppress(MissingObjectError):
            return io.BytesIO(path.parent.get(path.name, _ORDINARY_FILE_BYTES))
    refuse_folder_of_jobs(path, "The path")
    raise CheckpointNotFoundError(f"There is no checkpoint at {path}.")


def refuse_folder_of_jobs(path: Store, argument: str) -> None:
    """For a path that holds no checkpoint itself."""
    within = path.folders()
    if names.ATTEMPTS in within:
        raise CheckpointNotFoundError(f"{argument} is the job {path}, which has no checkpoint yet.")
    level = [path / name for name in within[:20]]
    for _ in range(2):  # A job's `name` lies one deeper.
        below = [(each, each.folders()) for each in level]
        if job := next((each for each, inner in below if names.CHECKPOINTS in inner), None):
            raise CheckpointNotFoundError(
                f"{argument} is {path}, which holds jobs and is no checkpoint. Give one of them, such as "
                f"{printable(repr(job.url))}. `lightning-preempt ls` lists them."
            )
        level = [each / name for each, inner in below for name in inner][:20]


def _save_into(job: Job, step: int, upload: Upload) -> None:
    history = job.history()
    _refuse_real_job(job, bool(history.recorded_attempts))
    history = job.prune(history, history.abandoned(history.next_attempt(), fit=1))
    name = names.CheckpointName(history.next_attempt(), history.next_sequence(), fit=1, step=step)
    upload(job.folder(name))
    job.prune(history, sorted(filter(name.replaces, history.files)))


def _refuse_real_job(job: Job, is_real: bool) -> None:
    if is_real:
        raise ConfigurationError(f"{job.store} is the folder of a PreemptCheckpoint job. Choose another path.")


def _is_link(path: Store) -> bool:
    return os.path.islink(path.url)
