"""What a kind of local file must say about itself to be kept."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping

from lightning_preempt._artifacts.arrival import Arrival
from lightning_preempt._io.keys import StateTree
from lightning_preempt._log import log, printable
from lightning_preempt._store.chunks import CHUNK_BYTES
from lightning_preempt._store.manifest import SyncedFile, checksum
from lightning_preempt._store.store import PARALLEL_REQUESTS
from lightning_preempt._store.threads import in_parallel

ASIDE_SUFFIX = ".before-resume"
_MAX_NAME_BYTES = 255


class ArtifactSource:
    """A local folder, and the files in it that belong to the run. `key` finds it again in a later attempt."""

    only_grows = False  # Then a file's state at a boundary is its first bytes.
    is_rewritten_at_will = False  # Then its bytes must be taken at the boundary.
    is_listed_in_background = False  # Otherwise `files` is called at a boundary.
    arrives_late = False  # Then its files come back behind the training.

    def __init__(self, key: str, folder: str) -> None:
        self.key = key
        self.folder = os.path.abspath(folder)
        self.writes = 0  # Odd while a write is under way.
        self.expected: set[str] = set()  # The paths that arrive late.
        self.arrival: Arrival | None = None  # Of those, until `settle`.

    def is_expected(self, path: str) -> bool:
        """A file or a folder."""
        return holds_any(path, self.expected)

    def entry_of(self, path: str) -> str:
        """The name of the file or folder, just below this source's, that holds it."""
        return os.path.relpath(path, self.folder).split(os.sep)[0]

    def expected_entries(self) -> set[str]:
        """Those that are still on their way."""
        if self.arrival and self.arrival.is_complete:
            return set()
        return set(map(self.entry_of, self.expected))

    def settle(self) -> None:
        """Waits for the files that are arriving. Every rank must call this at the same point."""
        if self.arrival:
            lost = self.expected.intersection(self.arrival.wait())
            self.arrival = None
            self.expected = set()
            if lost:
                self.forget(lost)

    def forget(self, lost: Collection[str]) -> None:
        """Called on every rank, with files that were expected and have turned out to be damaged."""

    def files(self) -> Iterable[str]:
        """Absolute paths, without those that are on their way."""
        raise NotImplementedError

    def owns(self, path: str) -> bool:
        """Then a folder in `sync_dirs` leaves that file alone. Any thread may ask."""
        return False

    def leaves_alone(self, path: str) -> bool:
        return False

    def making_way(self, held: dict[str, SyncedFile]) -> dict[str, SyncedFile]:
        """The stored files, under the names that they are to have in this attempt."""
        return held

    def is_users(self, path: str, file: SyncedFile) -> bool:
        """Then the stored copy never replaces a local file."""
        return file.is_given

    def scores(self) -> dict[str, str]:
        """By path, for files that are ranked."""
        return {}

    def note_start(self, written: Collection[str]) -> None:
        """Called on rank 0 before training, with the files that earlier attempts have `written`."""

    def is_given(self, path: str) -> bool:
        """Whether that file was there before the training, which has not written it."""
        return False

    def install(self, fetched: str, path: str) -> None:
        """Puts a restored file in its place."""
        os.replace(fetched, path)

    def restored(self, paths: Collection[str]) -> None:
        """Called on rank 0, once the files are in place or expected."""

    def own_files(self) -> list[str]:
        """The names of the files that only this attempt writes."""
        return []

    def hide_lost(self, of_earlier_attempts: Callable[[], Collection[str]], restored: Collection[str]) -> None:
        """Called on rank 0, where such files may hold steps that were lost."""

    def reconcile(self, checkpoint: StateTree, restored: Mapping[str, SyncedFile]) -> object:
        """Called on rank 0. Returns what the checkpoint should say of the files, now that it is known which exist.

        It may drop some from `expected`.
        """
        return None

    def adapt(self, checkpoint: StateTree, reconciled: object) -> None:
        """Called on every rank, before Lightning loads the checkpoint."""


def holds_any(path: str, files: Collection[str]) -> bool:
    """Whether `path`, which may be relative or empty, is one of these absolute ones, or a folder above one."""
    path = path and os.path.abspath(path)
    return bool(path) and (path in files or any(file.startswith(path + os.sep) for file in files))


def for_each_file(function: Callable[[str], None], sizes: Mapping[str, float]) -> None:
    """The small ones first, and side by side. A large one has the requests to itself, which bounds the memory."""
    ordered = sorted(sizes, key=sizes.__getitem__)
    small = [path for path in ordered if sizes[path] <= CHUNK_BYTES]
    in_parallel(function, small, PARALLEL_REQUESTS, ramp_seconds=0.005)
    for path in ordered[len(small) :]:
        function(path)


def aside_name(path: str, number: int) -> str:
    folder, name = os.path.split(path)
    suffix = ASIDE_SUFFIX + (f"-{number}" if number > 1 else "")
    if len(os.fsencode(name + suffix)) > _MAX_NAME_BYTES:
        name = f"{name[:40]}-{checksum(os.fsencode(name))[:8]}"
    return os.path.join(folder, name + suffix)


def set_aside(path: str, aside: str, move: Callable[[str, str], object]) -> None:
    if os.path.lexists(path):
        move(path, aside)
        log.warning(printable(f"{path} is not the checkpoint's copy, and has been moved to {aside}."))
