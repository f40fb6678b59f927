"""The manifest: what a checkpoint holds, and the checksum of every byte of it. See docs/format.md."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import xxhash

from lightning_preempt._collector import gc_paused
from lightning_preempt._errors import DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._store import names
from lightning_preempt._store.backends import Bytes

FORMAT_VERSION = 3
MAX_MANIFEST_BYTES = 256 << 20
MAX_DIMENSIONS = 31

# The same in every format version, so that a newer format can be told from a flipped bit in the version.
_ENVELOPE = re.compile(rb'\{"checksum":"([0-9a-f]{32})","manifest":(.*)\}', re.DOTALL)


class File(NamedTuple):
    """A shard or a state file."""

    size: int
    checksum: str


class Piece(NamedTuple):
    """A box cut from a tensor, stored row-major from byte `start` of `file`."""

    file: str
    start: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]


class StoredTensor(NamedTuple):
    """A whole tensor, and where its pieces lie."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    pieces: list[Piece]

    @property
    def is_filled(self) -> bool:
        return sum(math.prod(piece.shape) for piece in self.pieces) == math.prod(self.shape)


class SyncedFile(NamedTuple):
    """One version of a local file, as names in `_files`."""

    size: int
    chunks: list[str]
    mode: int | None = None  # Its permission bits.
    is_given: bool = False  # It was there before the training, which has not written it.


class AttemptTotals(TypedDict, total=False):
    """What an attempt has spent so far, for `status`."""

    seconds: float
    saving_seconds: float
    saves: int


class Summary(TypedDict, total=False):
    """What can be known of a checkpoint without loading it. The plugin writes only `step`, `finite` and `time`."""

    step: int
    epoch: int
    finished: bool
    milestone: bool
    trained_seconds: float
    attempt: AttemptTotals
    finite: bool  # Weights that training has gone on from count as finite, even if some are infinite.
    infinite: bool  # Some weight is, and none is NaN. A script may want that.
    bad_buffers: int  # How many hold NaN or infinity. Some may be meant to.
    descends_from: str  # The last checkpoint that a scheduler of trials took from another trial.
    time: float


TensorTable = dict[str, StoredTensor]
SyncedFolders = dict[str, dict[str, SyncedFile]]  # By local folder, and by path within it.


@dataclass
class Manifest:
    """The contents of `manifest.json`."""

    summary: Summary
    files: dict[str, File]
    shared: TensorTable
    private: list[TensorTable]  # One table a rank.
    synced: SyncedFolders = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)  # What a bucket calls each large file as it was stored.

    @property
    def chunks(self) -> set[str]:
        return {chunk for files in self.synced.values() for file in files.values() for chunk in file.chunks}

    @property
    def is_finite(self) -> bool:
        return self.summary.get("finite") is not False

    @gc_paused()
    def encode(self) -> bytes:
        content = {
            "format": FORMAT_VERSION,
            "summary": self.summary,
            "files": self.files,
            "shared": self.shared,
            "private": self.private,
            "versions": self.versions,
            "synced": {root: {path: file[:2] for path, file in files.items()} for root, files in self.synced.items()},
            # Apart, so that a release which does not know of them still reads the rest.
            "modes": {root: {path: file.mode for path, file in files.items()} for root, files in self.synced.items()},
            "given": {root: [path for path in files if files[path].is_given] for root, files in self.synced.items()},
        }
        return seal(json.dumps(content, separators=(",", ":")).encode())

    @classmethod
    @gc_paused()
    def decode(cls, data: bytes) -> "Manifest":
        """What matches its checksum is as it was written, and so is no damage even if we cannot use it."""
        envelope = _ENVELOPE.fullmatch(data)
        if not envelope or checksum(envelope[2]) != envelope[1].decode():
            raise DamagedCheckpointError(f"{names.MANIFEST} does not match its checksum")
        try:
            return _parse(json.loads(envelope[2]))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise IncompatibleCheckpointError(f"{names.MANIFEST} is malformed ({ascii(error)[:200]})") from None

    def tensors(self) -> Iterator[StoredTensor]:
        for table in (self.shared, *self.private):
            yield from table.values()


def check_manifest_size(size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise IncompatibleCheckpointError(f"{names.MANIFEST} is larger than {MAX_MANIFEST_BYTES >> 20} MiB")


def has_diverged(summary: Summary) -> bool:
    """Format 1 does not tell infinite weights from NaN."""
    return summary.get("finite") is False and not summary.get("infinite")


def checksum(*chunks: Bytes) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def seal(body: bytes) -> bytes:
    return b'{"checksum":"%s","manifest":%s}' % (checksum(body).encode(), body)


def _parse(content: Any) -> Manifest:
    if _natural(content["format"]) > FORMAT_VERSION:
        raise IncompatibleCheckpointError(
            f"it has format version {content['format']}, and this lightning-preempt reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-preempt"
        )
    _require(content["format"] >= 1 and isinstance(content["summary"], dict), "unknown layout")
    modes = content.get("modes", {})
    given = content.get("given", {})
    manifest = Manifest(
        summary=content["summary"],
        files={name: File(_natural(size), str(digest)) for name, (size, digest) in content["files"].items()},
        shared=_parse_tensors(content["shared"]),
        private=[_parse_tensors(table) for table in content["private"]],
        synced={
            root: _parse_synced(files, modes.get(root, {}), set(given.get(root, ())))
            for root, files in content["synced"].items()
        },
        versions={name: str(version) for name, version in content.get("versions", {}).items()},
    )
    _require(all(map(names.is_data_file, manifest.files)), "a file name is not one of ours")
    states = {names.state_file(rank) for rank in range(len(manifest.private))}
    _require(bool(states) and states <= manifest.files.keys(), "a rank's state is not listed")
    _check_pieces_fit_files(manifest)
    return manifest


def _parse_synced(
    files: dict[str, tuple[object, list[str]]], modes: dict[str, object], given: set[str]
) -> dict[str, SyncedFile]:
    bits = {path: _natural(mode) & 0o777 for path, mode in modes.items() if mode is not None}
    synced = {
        path: SyncedFile(_natural(size), list(chunks), bits.get(path), path in given)
        for path, (size, chunks) in files.items()
    }
    for path, file in synced.items():
        _require(not {"", ".", ".."} & set(path.split("/")) and "\0" not in path, "a path leaves its folder")
        _require(all(map(names.chunk_owner, file.chunks)), "a chunk's name is not one of ours")
    return synced


def _parse_tensors(table: dict[str, list[Any]]) -> TensorTable:
    return {name: _parse_tensor(*entry) for name, entry in table.items()}


def _parse_tensor(dtype: object, itemsize: object, shape: object, pieces: list[list[object]]) -> StoredTensor:
    boxes = [Piece(str(file), _natural(start), _shape(offset), _shape(size)) for file, start, offset, size in pieces]
    tensor = StoredTensor(str(dtype), _natural(itemsize), _shape(shape), boxes)
    _require(tensor.itemsize in (1, 2, 4, 8, 16), "an item size is impossible")
    for box in boxes:
        extents = zip(box.offset, box.shape, tensor.shape, strict=True)
        _require(all(at + size <= whole for at, size, whole in extents), "a piece lies outside its tensor")
    _require(tensor.is_filled, "pieces do not fill their tensor")
    return tensor


def _check_pieces_fit_files(manifest: Manifest) -> None:
    """A load then never allocates more than the store really holds."""
    claimed = dict.fromkeys(manifest.files, 0)
    for tensor in manifest.tensors():
        for piece in tensor.pieces:
            size = math.prod(piece.shape) * tensor.itemsize
            claimed[piece.file] += size
            room = manifest.files[piece.file].size
            _require(piece.start + size <= room and claimed[piece.file] <= room, "a piece lies outside its file")


def _shape(value: object) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) > MAX_DIMENSIONS:
        raise ValueError("a shape is impossible")
    return tuple(map(_natural, value))


def _natural(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError("a number is out of range")
    return value


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
