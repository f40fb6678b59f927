"""Passes on the files that every rank needs, so that each is read from the store only once."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store.backends import scatter
from lightning_preempt._store.manifest import Manifest

TABLE_BYTES = 64 << 20  # The most that is in transit, also on the device.


def in_turns(files: Iterable[str], manifest: Manifest) -> list[str]:
    """The order in which the ranks take turns to read these. A round's files are of like size."""
    return sorted(files, key=lambda file: (-manifest.files[file].size, file))


class Relay:
    """In each round, every rank sends one file and receives those of all the others."""

    def __init__(self, ranks: Ranks, largest_file: int) -> None:
        self._ranks = ranks
        self._width = max(1, min(largest_file, TABLE_BYTES // ranks.size))
        self._memory = np.empty(ranks.size * self._width, np.uint8)

    def pass_on(self, files: Sequence[Sequence[memoryview]]) -> None:
        """Takes the buffers of each rank's file, in the order of the ranks. This rank's own are filled already."""
        ranks = self._ranks
        longest = max(sum(map(len, buffers)) for buffers in files)
        for start in range(0, longest, self._width):
            width = min(self._width, longest - start)
            table = self._memory[: ranks.size * width].reshape(ranks.size, width)
            stretches = [list(_stretch(buffers, start, width)) for buffers in files]
            if own := stretches[ranks.rank] if ranks.rank < len(files) else None:
                np.concatenate([np.asarray(each) for each in own], out=table[ranks.rank, : sum(map(len, own))])
            ranks.exchange(table)
            for rank, stretch in enumerate(stretches):
                if rank != ranks.rank:
                    scatter(table[rank].data, stretch)


def _stretch(buffers: Sequence[memoryview], start: int, length: int) -> Iterator[memoryview]:
    for buffer in buffers:
        if part := buffer[max(0, start) : max(0, start + length)]:
            yield part
        start -= len(buffer)
