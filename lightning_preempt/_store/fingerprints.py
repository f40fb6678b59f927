"""The small files that say what came just after each checkpoint. One that is missing or torn is no damage."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal

from lightning_preempt._errors import StoreError
from lightning_preempt._store import names
from lightning_preempt._store.manifest import checksum
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_parallel

Part = Literal["batch", "step"]  # Apart, because the step may never run.

_FILE = re.compile(r"(.+)-rank[0-9]+-(?:batch|step|failure[0-9]+)\.json")


class FingerprintStore:
    """One job's fingerprints."""

    def __init__(self, job: Store) -> None:
        self._folder = job / names.FINGERPRINTS

    def put(self, name: CheckpointName, rank: int, part: str, values: Mapping[str, object]) -> None:
        sealed = {"checksum": _checksum(values), "fingerprint": values}
        self._folder.put(_file(name, rank, part), json.dumps(sealed, separators=(",", ":")).encode())

    def get(self, name: CheckpointName, rank: int, part: Part) -> dict[str, object]:
        return self._read(_file(name, rank, part))

    def failures(self, name: CheckpointName) -> list[dict[str, object]]:
        """The records of launches that failed while `name` was the newest checkpoint."""
        files = [file for file in self._folder.list() if file.startswith(f"{name}-rank") and "-failure" in file]
        return list(filter(None, in_parallel(self._read, files, PARALLEL_REQUESTS)))

    def _read(self, file: str) -> dict[str, object]:
        """Empty unless the file can be read, and is whole."""
        with suppress(StoreError, ValueError, KeyError, TypeError, RecursionError):
            sealed = json.loads(self._folder.get(file))
            if sealed["checksum"] == _checksum(sealed["fingerprint"]):
                return dict(sealed["fingerprint"])
        return {}

    def delete(self, is_gone: Callable[[CheckpointName], bool]) -> None:
        """Deletes those of the checkpoints that are gone, or were never committed."""
        matches = filter(None, map(_FILE.fullmatch, self._folder.list()))
        doomed = [match[0] for match in matches if (name := CheckpointName.parse(match[1])) and is_gone(name)]
        in_parallel(self._folder.delete, doomed, PARALLEL_REQUESTS)


def _file(name: CheckpointName, rank: int, part: str) -> str:
    return f"{name}-rank{rank}-{part}.json"


def _checksum(values: object) -> str:
    return checksum(json.dumps(values, separators=(",", ":")).encode())
