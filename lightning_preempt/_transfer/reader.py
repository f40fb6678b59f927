"""A load: fetch one rank's part of a checkpoint in parallel, verifying each file as it arrives."""

import json
from dataclasses import dataclass
from typing import Any

from lightning_preempt._errors import DamagedCheckpointError
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.manifest import Manifest
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_parallel
from lightning_preempt._tensors.assembly import Assembly
from lightning_preempt._tensors.rebuild import rebuild
from lightning_preempt._transfer.ranks import Ranks

_MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError)


@dataclass
class Loaded:
    folder: Store
    state: Any
    summary: dict[str, Any]


def read(folder: Store, manifest: Manifest, ranks: Ranks, *, weights_only: bool) -> Loaded:
    """Every rank must call this. Damage that one of them finds is raised on all."""
    return ranks.on_all(lambda: _read(folder, manifest, ranks.rank, weights_only))


def _read(folder: Store, manifest: Manifest, rank: int, weights_only: bool) -> Loaded:
    rank %= len(manifest.private)
    state_file = names.state_file(rank)
    try:
        assembly = Assembly({**manifest.shared, **manifest.private[rank]})

        def fetch(file: str) -> None:
            assembly.place(file, checkpoint.read_file(folder, file, manifest.files[file]))

        tree = json.loads(checkpoint.read_file(folder, state_file, manifest.files[state_file]))
        in_parallel(fetch, assembly.files, PARALLEL_REQUESTS)
        return Loaded(folder, rebuild(tree, assembly.tensors, weights_only=weights_only), manifest.summary)
    except _MALFORMED as error:
        raise DamagedCheckpointError(f"its contents are malformed ({ascii(error)[:200]})") from None
