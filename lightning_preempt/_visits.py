"""The trainings that this run of the script has come to in each job, in their order. Imports no torch."""

import atexit
import json
import os
import secrets
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from lightning_preempt._checks import plan


class Visit(TypedDict):
    """One `fit`."""

    number: int  # Of its training.
    stored_as: int  # That of its checkpoints, which is an earlier training's if it had nothing to add to those.
    callback: str
    identity: Any
    began_with: Any  # What that short form leaves out.
    ended: str | None  # With "finished" or "interrupted". Otherwise it has failed, or is under way.
    final_checkpoint: str | None
    final_weights: list[float] | None


_origins: dict[int, str] = defaultdict(lambda: secrets.token_hex(8))  # By process ID, which another launch may reuse.
_visits: dict[tuple[str, str], list[Visit]] = {}  # By origin and by the job's URL.


def this_origin() -> str:
    """Names the script's process. The ranks that it spawns get that name with the callback."""
    return _origins[os.getpid()]


def earlier(job_url: str, origin: str) -> list[Visit]:
    with suppress(FileNotFoundError):
        _visits.update({(origin, url): found for url, found in json.loads(_file_of(origin).read_text()).items()})
    return _visits.get((origin, job_url), [])


def note(job_url: str, origin: str, visit: Visit, *, is_first_rank: bool) -> None:
    others = [each for each in earlier(job_url, origin) if each["number"] != visit["number"]]
    _visits[origin, job_url] = [*others, visit]
    # Spawned ranks are new for each fit, so what they learn goes through a file.
    if is_first_rank and (origin != this_origin() or _file_of(origin).exists()):
        with tempfile.NamedTemporaryFile("w", dir=_file_of(origin).parent, delete=False) as file:
            json.dump({url: found for (of, url), found in _visits.items() if of == origin}, file)
        os.replace(file.name, _file_of(origin))


def training_meant_by(job_url: str, origin: str | None = None, callback: str | None = None) -> int | None:
    """The last that this callback has run, or else that the script has."""
    found = earlier(job_url, origin or this_origin())
    own = [each for each in found if each["callback"] == callback] or found
    return own[-1]["stored_as"] if own else None


def _file_of(origin: str) -> Path:
    folder = os.environ.get(plan.VARIABLE) or tempfile.gettempdir()  # A rehearsal kills, and must leave nothing.
    return Path(folder, f"lightning-preempt-{origin}.json")


@atexit.register
def _remove_file() -> None:
    with suppress(OSError):
        os.remove(_file_of(this_origin()))
