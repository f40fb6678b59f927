"""Checks the store before training. Only then does an empty listing mean that there is no checkpoint."""

import os
import secrets
import time

from lightning_preempt._errors import StoreError
from lightning_preempt._log import log, printable
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store import names
from lightning_preempt._store.store import Store
from lightning_preempt._store.urls import scheme_of

VISIBILITY_SECONDS = 10.0  # Network filesystems cache what a folder holds.


def check_access(job: Store, dirpath: str, ranks: Ranks) -> None:
    """Every rank writes a file and reads it back, and must then see those of all the others."""
    if not scheme_of(dirpath) and any(ranks.gather(not os.path.isdir(dirpath))) and ranks.rank == 0:
        log.warning(
            f"Creating {printable(dirpath)}, which did not exist. If it should be a mount, the mount is missing, "
            "and checkpoints will not outlive this machine."
        )
    probes = (job / names.PROBES).with_few_retries()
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
            _clean_up(probes, token)
    if ranks.size > 1:
        ranks.gather(None)
    if ranks.rank == 0:
        probes.delete_if_empty()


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
