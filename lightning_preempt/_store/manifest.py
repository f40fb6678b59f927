"""The manifest: what a checkpoint holds, and the checksum of every byte of it. See docs/format.md."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypedDict

import msgspec
import xxhash

from lightning_preempt._collector import gc_paused
from lightning_preempt._errors import DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._store import names
from lightning_preempt._store.backends import Bytes

FORMAT_VERSION = 3
MAX_MANIFEST_BYTES = 256 << 20
MAX_DIMENSIONS = 31
_BYTES_FOR_A_CONTAINER = 6  # No manifest of ours has more lists and objects, which cost memory beyond their size.

# The same in every format version, so that a newer format can be told from a flipped bit in the version.
_ENVELOPE = re.compile(rb'\{"checksum":"([0-9a-f]{32})","manifest":(.*)\}', re.DOTALL)


Score = Annotated[str, msgspec.Meta(pattern=r"^-?(inf|[0-9]+(\.[0-9]+)?(e[+-][0-9]+)?)$")]  # JSON has no infinity.
Natural = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Shape = Annotated[tuple[Natural, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class File(NamedTuple):
    """A shard or a state file."""

    size: Natural
    checksum: str


class Piece(NamedTuple):
    """A box cut from a tensor, stored row-major from byte `start` of `file`."""

    file: str
    start: Natural
    offset: Shape
    shape: Shape


class StoredTensor(NamedTuple):
    """A whole tensor, and where its pieces lie."""

    dtype: str
    itemsize: Natural
    shape: Shape
    pieces: list[Piece]

    @property
    def is_filled(self) -> bool:
        return sum(math.prod(piece.shape) for piece in self.pieces) == math.prod(self.shape)


class SyncedFile(NamedTuple):
    """One version of a local file, as names in `_files`."""

    size: Natural
    chunks: list[str]
    mode: Natural | None = None  # Its permission bits.
    is_given: bool = False  # Then it never replaces a local file: training has not written it, or has a newer one.
    score: Score | None = None  # Of a ModelCheckpoint's.
    sizes: list[Natural] | None = None  # Of its chunks, unless all but the last are full.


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
    has_late_files: bool  # Newer synced files may have followed the commit.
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
        return chunks_in(self.synced)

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
            **encode_synced(self.synced),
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
            return _parse(envelope[2])
        except (ValueError, KeyError, RecursionError, MemoryError, msgspec.MsgspecError) as error:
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


def chunks_in(synced: SyncedFolders) -> set[str]:
    return {chunk for files in synced.values() for file in files.values() for chunk in file.chunks}


def encode_synced(synced: SyncedFolders) -> dict[str, object]:
    return {"synced": synced}


def decode_synced(content: object) -> SyncedFolders:
    try:
        return _checked_synced(msgspec.convert(content, _Synced))
    except (ValueError, msgspec.MsgspecError) as error:
        raise IncompatibleCheckpointError(f"the list of synced files is malformed ({ascii(error)[:200]})") from None


class _Version(msgspec.Struct):
    """All that later formats are sure to have."""

    format: Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]


class _Synced(msgspec.Struct, kw_only=True):
    """Format 2 has the permission bits apart."""

    synced: SyncedFolders
    modes: dict[str, dict[str, Natural | None]] = {}


class _Body(_Synced):
    """The types of a manifest. The parser stops at the first value that has another."""

    summary: Summary
    files: dict[str, File]
    shared: TensorTable
    private: list[TensorTable]
    versions: dict[str, str] = {}


def _parse(text: bytes) -> Manifest:
    version = msgspec.json.decode(text, type=_Version).format
    if version > FORMAT_VERSION:
        raise IncompatibleCheckpointError(
            f"it has format version {version}, and this lightning-preempt reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-preempt"
        )
    _require(text.count(b"[") + text.count(b"{") < 1000 + len(text) / _BYTES_FOR_A_CONTAINER, "it is mostly brackets")
    # A file's name may not be Unicode, and msgspec's own parser refuses what then stands for its bytes.
    body = msgspec.convert(json.loads(text), _Body) if b"\\udc" in text else msgspec.json.decode(text, type=_Body)
    manifest = Manifest(body.summary, body.files, body.shared, body.private, _checked_synced(body), body.versions)
    _require(all(map(names.is_data_file, manifest.files)), "a file name is not one of ours")
    states = {names.state_file(rank) for rank in range(len(manifest.private))}
    _require(bool(states) and states <= manifest.files.keys(), "a rank's state is not listed")
    for tensor in manifest.tensors():
        _check_tensor(tensor)
    _check_pieces_fit_files(manifest)
    return manifest


def _checked_synced(body: _Synced) -> SyncedFolders:
    for root, files in body.synced.items():
        for path, file in files.items():
            _require(not {"", ".", ".."} & set(path.split("/")) and "\0" not in path, "a path leaves its folder")
            _require(all(map(names.chunk_owner, file.chunks)), "a chunk's name is not one of ours")
            _require(
                file.sizes is None or (len(file.sizes), sum(file.sizes)) == (len(file.chunks), file.size),
                "chunks do not fill their file",
            )
            mode = body.modes.get(root, {}).get(path, file.mode)
            files[path] = file._replace(mode=None if mode is None else mode & 0o777)
    return body.synced


def _check_tensor(tensor: StoredTensor) -> None:
    _require(tensor.itemsize in (1, 2, 4, 8, 16), "an item size is impossible")
    for box in tensor.pieces:
        extents = zip(box.offset, box.shape, tensor.shape, strict=True)
        _require(all(at + size <= whole for at, size, whole in extents), "a piece lies outside its tensor")
    _require(tensor.is_filled, "pieces do not fill their tensor")


def _check_pieces_fit_files(manifest: Manifest) -> None:
    """A load then never allocates more than the store really holds."""
    claimed = dict.fromkeys(manifest.files, 0)
    for tensor in manifest.tensors():
        for piece in tensor.pieces:
            size = math.prod(piece.shape) * tensor.itemsize
            claimed[piece.file] += size
            room = manifest.files[piece.file].size
            _require(piece.start + size <= room and claimed[piece.file] <= room, "a piece lies outside its file")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
