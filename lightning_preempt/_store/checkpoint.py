"""One checkpoint's folder: the order of its commit and its deletion, and reads that verify."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._store import names
from lightning_preempt._store.manifest import File, Manifest, check_manifest_size, checksum
from lightning_preempt._store.store import PARALLEL_REQUESTS, MissingObjectError, Store
from lightning_preempt._store.threads import in_parallel

T = TypeVar("T")
_IF_PRUNED = "Take a newer one, or have the job keep more with keep_last or keep_every_n_steps."


def commit(folder: Store, manifest: Manifest) -> None:
    """Call once every file in the manifest is durable. The marker is empty because an empty write cannot tear."""
    data = manifest.encode()
    try:
        check_manifest_size(len(data))
        Manifest.decode(data)
    except IncompatibleCheckpointError as error:
        raise IncompatibleCheckpointError(
            f"{folder} is not committed, because a load would refuse it: {error}. Save fewer tensors or synced files."
        ) from None
    folder.put(names.MANIFEST, data)
    folder.put(names.MARKER)


def delete(folder: Store, files: Collection[str]) -> None:
    """In the reverse order of the commit, so a kill halfway leaves an unfinished save and not a damaged checkpoint."""
    folder.delete(names.MARKER)
    folder.delete(names.MANIFEST)
    in_parallel(folder.delete, list(filter(names.is_data_file, files)), PARALLEL_REQUESTS, ramp_seconds=0.25)
    folder.delete_if_empty()


def read_manifest(folder: Store, sizes: Mapping[str, int] | None = None, *, check_sizes: bool = True) -> Manifest:
    """Also checks that every file is there at its size, which finds most damage before anything is fetched.

    A whole manifest is enough without the marker, which a copy may have left out for being empty.
    """
    sizes = sizes or folder.list()
    absent = CheckpointNotFoundError(
        f"{folder} holds no committed checkpoint: it was pruned, or never finished. {_IF_PRUNED}"
    )
    if not _may_be_committed(sizes):
        raise absent
    try:
        check_manifest_size(size := sizes.get(names.MANIFEST, 0))
        manifest = _verified(folder, names.MANIFEST, lambda: Manifest.decode(folder.get(names.MANIFEST, size)))
    except IncompatibleCheckpointError as error:
        raise IncompatibleCheckpointError(f"Cannot read {folder}: {error}.") from None
    except DamagedCheckpointError as error:
        raise (error if names.MARKER in sizes else absent) from None
    if check_sizes:
        check_all_sizes(folder, sizes, manifest)
    return manifest


def check_all_sizes(folder: Store, sizes: Mapping[str, int], manifest: Manifest) -> None:
    for name, file in manifest.files.items():
        check_size(folder, sizes, name, file)


def check_size(folder: Store, sizes: Mapping[str, int], name: str, file: File) -> None:
    """Call before a read, which then allocates no more than the store really holds."""
    if name not in sizes:
        raise _missing(folder, name)
    if sizes[name] != file.size:
        raise DamagedCheckpointError(f"{name} has {sizes[name]} bytes instead of {file.size}")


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
    require_not_pruned(folder)
    return DamagedCheckpointError(f"{name} is missing")


def require_not_pruned(folder: Store) -> None:
    """Call before taking a missing file for damage."""
    if not _may_be_committed(folder.list()):
        raise CheckpointNotFoundError(f"{folder} was pruned while it was being read. {_IF_PRUNED}")


def _may_be_committed(files: Collection[str]) -> bool:
    return names.MARKER in files or names.MANIFEST in files
