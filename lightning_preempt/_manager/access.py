"""Checks the store before training. Only then does an empty listing mean that there is no checkpoint."""

import os
import secrets
import time
from dataclasses import replace

from lightning_preempt._checks.plan import current_plan
from lightning_preempt._errors import ConfigurationError, StoreError
from lightning_preempt._log import log, printable
from lightning_preempt._platforms import job_ids, schedulers
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._settings import Settings
from lightning_preempt._store import names
from lightning_preempt._store.store import Store
from lightning_preempt._store.unexpanded import NO_VALUE, VARIABLE
from lightning_preempt._store.urls import scheme_of

VISIBILITY_SECONDS = 10.0  # Network filesystems cache what a folder holds.


def check_access(job: Store, dirpath: str, patience_seconds: float | None, ranks: Ranks) -> None:
    """Every rank writes a file and reads it back, and must then see those of all the others."""
    if not scheme_of(dirpath) and any(ranks.gather(not os.path.isdir(dirpath))) and ranks.rank == 0:
        log.warning(
            f"Creating {printable(dirpath)}, which did not exist. If it should be a mount, the mount is missing, "
            "and checkpoints will not outlive this machine."
        )
    probes = (job / names.PROBES).with_few_retries().with_patience(patience_seconds)
    token = secrets.token_hex(8)
    tokens = ranks.gather(token)
    written = False

    def write() -> None:
        nonlocal written
        probes.put(token, token.encode())
        written = True
        if probes.get(token) != token.encode():
            raise StoreError(f"{job} does not give back what was written to it. Use another store.")

    try:
        ranks.on_all(write)
        ranks.on_all(lambda: _await_all(probes, tokens, job, ranks.rank))
    finally:
        if written:
            _clean_up(probes.with_few_retries(), token)
    if ranks.size > 1:
        ranks.gather(None)
    if ranks.rank == 0:
        probes.delete_if_empty()


def check_new_job(job: Store, settings: Settings) -> None:
    """For a job of which the store has no trace."""
    for argument, text in [("The job ID", settings.job_id.value), ("name", settings.name or "")]:
        if NO_VALUE.fullmatch(text):
            raise ConfigurationError(
                f"{argument} is the text {text!r}, which every job that lacks one would share. Leave it out, or in a "
                "YAML file write null, without quotes."
            )
        if text != text.strip():
            raise ConfigurationError(f"{argument} is {text!r}. Remove the space at its start or end.")
    if variable := VARIABLE.search(settings.label):
        problem = f"{variable[0]} in the job ID or name is not expanded, so other jobs may share this folder."
        if job_ids.VARIABLE in settings.job_id.source and variable[0] in settings.job_id.value:
            raise ConfigurationError(
                f"{problem} Correct {job_ids.VARIABLE}, or pass job_id= if you mean just that text."
            )
        log.warning(problem)
    _check_persistence(job, settings)


def _check_persistence(job: Store, settings: Settings) -> None:
    """One earlier try may have ended before it came this far."""
    retries, variable = schedulers.retries()
    if retries < 1 or current_plan() or (settings.name and _has_other_names(settings)):
        return
    problem = f"{variable} says that this job has run before, but {job} holds no trace of it"
    if retries > 1 and not scheme_of(job.url):
        raise ConfigurationError(
            f"{problem}. So it lies on a disk that vanishes with its machine, and every retry would start over. No "
            "training was done. Give a bucket or a shared mount as dirpath. If the earlier tries only ended too early, "
            "submit the job again."
        )
    log.warning(
        f"{problem}. Check that dirpath outlives the machine, that its mount is there, and that the job ID is stable."
    )


def _has_other_names(settings: Settings) -> bool:
    whole_job = Store.open(replace(settings, name=None).job_url, settings.storage_options)
    within = whole_job.folders()
    return names.ATTEMPTS in within or any(names.ATTEMPTS in (whole_job / name).folders() for name in within)


def _await_all(probes: Store, tokens: list[str], job: Store, rank: int) -> None:
    deadline = time.monotonic() + VISIBILITY_SECONDS
    while unseen := set(tokens) - probes.list().keys():
        if time.monotonic() > deadline:
            raise StoreError(
                f"Rank {rank} cannot see what rank {min(map(tokens.index, unseen))} wrote to {job}. All ranks need "
                "the same job ID and the same folder: use a bucket, or a mount that every node shares."
            )
        time.sleep(0.2)


def _clean_up(probes: Store, token: str) -> None:
    try:
        probes.delete(token)
    except StoreError as error:
        log.warning(f"{error} Until then, old checkpoints will pile up.")
