"""The small files that say what came just after each checkpoint. One that is missing or torn is no damage."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Literal

from lightning_preempt._errors import StoreError
from lightning_preempt._store import names
from lightning_preempt._store.manifest import checksum
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import PARALLEL_REQUESTS, MissingObjectError, Store
from lightning_preempt._store.threads import in_parallel

Part = Literal["batch", "step"]  # Apart, because the step may never run.

_FILE = re.compile(r"(.+)-rank[0-9]+-(?:batch|step|files|failure[0-9]+)\.json")


class FingerprintStore:
    """One job's fingerprints."""

    def __init__(self, job: Store) -> None:
        self._folder = job / names.FINGERPRINTS

    def put(self, name: CheckpointName, rank: int, part: str, values: Mapping[str, object]) -> None:
        sealed = {"checksum": _checksum(values), "fingerprint": values}
        self._folder.put(_file(name, rank, part), json.dumps(sealed, separators=(",", ":")).encode())

    def get(self, name: CheckpointName, rank: int, part: Part) -> dict[str, object]:
        return self._read(_file(name, rank, part))

    def late_files(self, name: CheckpointName) -> dict[str, object]:
        """A store that cannot be read is an error here, or their chunks would pass for garbage."""
        return self._read(_file(name, 0, "files"), ignored=MissingObjectError)

    def failures(self, name: CheckpointName) -> list[dict[str, object]]:
        """The records of launches that failed while `name` was the newest checkpoint."""
        files = [file for file in self._folder.list() if file.startswith(f"{name}-rank") and "-failure" in file]
        return list(filter(None, in_parallel(self._read, files, PARALLEL_REQUESTS)))

    def _read(self, file: str, ignored: type[StoreError] = StoreError) -> dict[str, object]:
        """Empty unless the file can be read, and is whole."""
        with suppress(ignored, ValueError, KeyError, TypeError, RecursionError):
            sealed = json.loads(self._folder.get(file))
            if sealed["checksum"] == _checksum(sealed["fingerprint"]):
                return dict(sealed["fingerprint"])
        return {}

    def delete(self, is_gone: Callable[[CheckpointName], bool]) -> None:
        """Deletes those of the checkpoints that are gone, or were never committed."""
        self.delete_files([file for name, files in self.by_checkpoint().items() if is_gone(name) for file in files])

    def by_checkpoint(self) -> dict[CheckpointName, list[str]]:
        found: dict[CheckpointName, list[str]] = {}
        for match in filter(None, map(_FILE.fullmatch, self._folder.list())):
            if name := CheckpointName.parse(match[1]):
                found.setdefault(name, []).append(match[0])
        return found

    def usual_files(self, name: CheckpointName, ranks: int) -> list[str]:
        """Those that the attempt which saved it writes."""
        return [
            _file(name, 0, "files"),
            *(_file(name, rank, part) for rank in range(ranks) for part in ("batch", "step")),
        ]

    def delete_files(self, files: Collection[str]) -> None:
        in_parallel(self._folder.delete, list(files), PARALLEL_REQUESTS, ramp_seconds=0.05)


def _file(name: CheckpointName, rank: int, part: str) -> str:
    return f"{name}-rank{rank}-{part}.json"


def _checksum(values: object) -> str:
    return checksum(json.dumps(values, separators=(",", ":")).encode())
