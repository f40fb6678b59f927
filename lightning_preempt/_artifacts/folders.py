"""The folders that the user names in `sync_dirs`."""

import itertools
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress

from lightning_preempt._artifacts.reading import Signature, signature_of
from lightning_preempt._artifacts.source import ASIDE_SUFFIX, ArtifactSource, aside_name, set_aside
from lightning_preempt._log import counted, log, printable
from lightning_preempt._platforms import command
from lightning_preempt._store import names
from lightning_preempt._store.chunks import PARTIAL_SUFFIX
from lightning_preempt._store.manifest import SyncedFile

MAX_FOLDER_BYTES = 10 << 30
MAX_FOLDER_FILES = 10_000
_CODE = (".py", ".ipynb", ".sh")
_NEVER_SYNCED = (".git", "__pycache__")


class UserFolder(ArtifactSource):
    """One of `sync_dirs`. It may be large, so it is walked in the background and not at the boundary."""

    PREFIX = "folder:"
    is_listed_in_background = True

    def __init__(
        self,
        typed: str,
        folder: str,
        not_below: Collection[str],
        others: Collection[ArtifactSource],
        *,
        is_for_bucket: bool,
    ) -> None:
        super().__init__(self.PREFIX + typed, folder)
        self._not_below = {os.path.realpath(each) for each in not_below}
        self._others = others
        self._is_for_bucket = is_for_bucket
        self._has_warned = False
        self._given: dict[str, Signature] = {}

    def files(self) -> list[str]:
        found = sorted(each for each in self._walk(self.folder) if not self._stays_on_machine(each[1]))
        room = MAX_FOLDER_BYTES
        kept = [path for size, path in found[:MAX_FOLDER_FILES] if (room := room - size) >= 0]
        if len(kept) < len(found) and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{printable(self.folder)} is over the limit of sync_dirs ({MAX_FOLDER_BYTES >> 30} GiB, "
                f"{MAX_FOLDER_FILES} files). Left out: the largest {counted(len(found) - len(kept), 'file')}."
            )
        return kept

    def note_start(self, written: Collection[str]) -> None:
        for _, path in self._walk(self.folder):
            with suppress(FileNotFoundError):
                if path not in written:
                    self._given[path] = signature_of(os.stat(path))

    def is_given(self, path: str) -> bool:
        with suppress(KeyError, FileNotFoundError):
            return self._given[path] == signature_of(os.stat(path))
        return False

    def leaves_alone(self, path: str) -> bool:
        return self._belongs_elsewhere(path) or self._is_in_store(os.path.dirname(path))

    def making_way(self, held: dict[str, SyncedFile]) -> dict[str, SyncedFile]:
        """On an empty machine, a logger may take the `version_N` of an earlier run. Those files then go beside it."""
        for logger in self._others:
            given = (os.path.join(self.folder, name) for name, file in held.items() if file.is_given)
            if logger.folder.startswith(self.folder + os.sep) and any(map(logger.owns, given)):
                held = self._moved_aside(held, os.path.relpath(logger.folder, self.folder))
        return held

    def is_users(self, path: str, file: SyncedFile) -> bool:
        """Code and the command's config count even if they changed during training, since the user did that."""
        return file.is_given or path.endswith(_CODE) or os.path.realpath(path) in command.named_files()

    def install(self, fetched: str, path: str) -> None:
        """The local file may hold something that was never stored."""
        spare = (aside_name(path, number) for number in itertools.count(1))
        aside = next(name for name in spare if not os.path.lexists(name))
        is_plain_file = os.path.isfile(path) and not os.path.islink(path) and os.stat(path).st_nlink == 1
        if is_plain_file and os.access(path, os.W_OK):
            # In place, because the script may have it open already, as it does a log.
            set_aside(path, aside, shutil.copy2)
            shutil.copyfile(fetched, path)
        else:
            set_aside(path, aside, os.rename)
            os.replace(fetched, path)

    def _moved_aside(self, held: dict[str, SyncedFile], taken: str) -> dict[str, SyncedFile]:
        spare = (aside_name(taken, number) for number in itertools.count(1))
        aside = next(each for each in spare if not any(name.startswith(each + os.sep) for name in held))
        log.warning(printable(f"This attempt logs to {taken} of {self.folder}, so the earlier files go to {aside}."))
        foreign = {name for name, file in held.items() if file.is_given and name.startswith(taken + os.sep)}
        return {aside + name.removeprefix(taken) if name in foreign else name: file for name, file in held.items()}

    def _stays_on_machine(self, path: str) -> bool:
        """Of those that training has not written: a hidden one such as `.env`, and one that would not stay private."""
        if path not in self._given:
            return False
        is_hidden = any(part.startswith(".") for part in os.path.relpath(path, self.folder).split(os.sep))
        is_private = self._is_for_bucket and not self._given[path][-1] & 0o044
        return (is_hidden or is_private) and self.is_given(path)

    def _belongs_elsewhere(self, path: str) -> bool:
        is_ours = ASIDE_SUFFIX in os.path.basename(path) or path.endswith(PARTIAL_SUFFIX)
        return is_ours or any(source.owns(path) for source in self._others)

    def _is_in_store(self, folder: str) -> bool:
        """By where links lead, and by what a job's folder holds, since a bind mount shows it under another path."""
        while folder != self.folder and folder.startswith(self.folder):
            parent, name = os.path.split(folder)
            is_of_job = name in names.JOB_FOLDERS and os.path.isdir(os.path.join(parent, names.ATTEMPTS))
            if is_of_job or name in _NEVER_SYNCED or os.path.realpath(folder) in self._not_below:
                return True
            folder = parent
        return False

    def _walk(self, top: str) -> Iterator[tuple[int, str]]:
        for folder, below, files in os.walk(top):
            below[:] = [name for name in below if not self._is_in_store(os.path.join(folder, name))]
            for path in (os.path.join(folder, name) for name in files):
                if os.path.isfile(path) and not os.path.islink(path) and not self._belongs_elsewhere(path):
                    try:
                        yield os.path.getsize(path), path
                    except FileNotFoundError:
                        continue
