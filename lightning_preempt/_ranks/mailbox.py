"""Values of any size under keys of the rendezvous store. No call waits for another rank."""

import pickle
import zlib
from collections.abc import Sequence
from typing import Any

CHUNK_BYTES = 4 << 20  # The store refuses 8 MiB at once.
_COUNT_BYTES = 4


class Mailbox:
    """Any thread may use it. A call raises `RuntimeError` once the store has gone, as it does with rank 0."""

    def __init__(self, store: Any) -> None:
        self._store = store  # Torch's stubs deny that it takes bytes.

    def put(self, key: str, value: object) -> None:
        """The first chunk goes last and says how many follow, so a reader that finds it finds them all."""
        data = zlib.compress(pickle.dumps(value), 1)
        starts = range(CHUNK_BYTES, len(data), CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{key}+{number}", data[start : start + CHUNK_BYTES])
        self._store.set(key, len(starts).to_bytes(_COUNT_BYTES, "big") + data[:CHUNK_BYTES])

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def get(self, keys: Sequence[str]) -> list[Any]:
        """All of them must be there."""
        return [self._join(key, first) for key, first in zip(keys, self._store.multi_get(keys), strict=True)]

    def take(self, key: str) -> Any:
        first = self._store.get(key)
        value = self._join(key, first)
        for each in (key, *_further_chunks(key, first)):
            self._store.delete_key(each)
        return value

    def add(self, counter: str, amount: int = 0) -> int:
        """Returns the new count. A counter begins at 0."""
        return int(self._store.add(counter, amount))

    def replace_count(self, counter: str, expected: int, wanted: int) -> int:
        """Sets it only if it still is what was `expected`. Returns what it is afterwards."""
        return int(self._store.compare_set(counter, b"%d" % expected if expected else b"", b"%d" % wanted))

    def delete_counter(self, counter: str) -> None:
        self._store.delete_key(counter)

    def _join(self, key: str, first: bytes) -> Any:
        chunks = [first[_COUNT_BYTES:], *map(self._store.get, _further_chunks(key, first))]
        return pickle.loads(zlib.decompress(b"".join(chunks)))


def _further_chunks(key: str, first: bytes) -> list[str]:
    return [f"{key}+{number}" for number in range(int.from_bytes(first[:_COUNT_BYTES], "big"))]
