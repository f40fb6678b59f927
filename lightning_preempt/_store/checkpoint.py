"""One checkpoint's folder: the order of its commit and its deletion, and reads that verify."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._store import names
from lightning_preempt._store.manifest import MAX_MANIFEST_BYTES, File, Manifest, checksum
from lightning_preempt._store.store import PARALLEL_REQUESTS, MissingObjectError, Store
from lightning_preempt._store.threads import in_parallel

T = TypeVar("T")


def commit(folder: Store, manifest: Manifest) -> None:
    """Call once every file in the manifest is durable. The marker is empty because an empty write cannot tear."""
    folder.put(names.MANIFEST, manifest.encode())
    folder.put(names.MARKER)


def delete(folder: Store, files: Iterable[str]) -> None:
    """The marker goes first, so a kill halfway leaves an unfinished save and not a damaged checkpoint."""
    folder.delete(names.MARKER)
    ours = [name for name in files if name == names.MANIFEST or names.is_data_file(name)]
    in_parallel(folder.delete, ours, PARALLEL_REQUESTS)
    folder.delete_if_empty()


def read_manifest(folder: Store, sizes: Mapping[str, int] | None = None, *, check_sizes: bool = True) -> Manifest:
    """Also checks that every file is there at its size, which finds most damage before anything is fetched."""
    sizes = sizes or folder.list()
    if names.MARKER not in sizes:
        raise CheckpointNotFoundError(f"{folder} holds no committed checkpoint: it was deleted, or never finished.")
    if (size := sizes.get(names.MANIFEST, 0)) > MAX_MANIFEST_BYTES:
        raise DamagedCheckpointError(f"{names.MANIFEST} is larger than {MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        manifest = _verified(folder, names.MANIFEST, lambda: Manifest.decode(folder.get(names.MANIFEST, size)))
    except IncompatibleCheckpointError as error:
        raise IncompatibleCheckpointError(f"Cannot read {folder}: {error}.") from None
    for name, file in manifest.files.items() if check_sizes else ():
        if name not in sizes:
            raise _missing(folder, name)
        if sizes[name] != file.size:
            raise DamagedCheckpointError(f"{name} has {sizes[name]} bytes instead of {file.size}")
    return manifest


def read_file(folder: Store, name: str, file: File) -> bytearray:
    data = bytearray(file.size)
    read_file_into(folder, name, file, [memoryview(data)])
    return data


def read_file_into(folder: Store, name: str, file: File, buffers: Sequence[memoryview]) -> None:
    def read() -> None:
        if folder.get_into(name, buffers) != file.size or checksum(*buffers) != file.checksum:
            raise DamagedCheckpointError(f"{name} does not match its checksum")

    _verified(folder, name, read)


def _verified(folder: Store, name: str, read: Callable[[], T]) -> T:
    try:
        try:
            return read()
        except DamagedCheckpointError:
            return read()  # The bytes may have been corrupted in transit, which is no damage to the checkpoint.
    except MissingObjectError:
        raise _missing(folder, name) from None


def _missing(folder: Store, name: str) -> Exception:
    if names.MARKER in folder.list():
        return DamagedCheckpointError(f"{name} is missing")
    return CheckpointNotFoundError(f"{folder} was deleted while it was being read.")
