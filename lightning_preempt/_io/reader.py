"""A load: fetch one rank's part of a checkpoint in parallel, verifying each file as it arrives."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_preempt._errors import IncompatibleCheckpointError, PreemptError, StoreError
from lightning_preempt._io import dtensors
from lightning_preempt._io.assembly import Assembly
from lightning_preempt._io.flatten import gc_paused
from lightning_preempt._io.fragments import FlatPart, Part
from lightning_preempt._io.keys import StateTree
from lightning_preempt._io.objects import ScriptClasses
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._io.rebuild import distributed_names, rebuild
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.backends import scatter
from lightning_preempt._store.manifest import Manifest, checksum
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_parallel

# Given a stored tensor's name, shape and whether it was sharded: the DTensor or the range that this rank has of it.
Templates = Callable[[str, tuple[int, ...], bool], "dtensors.DTensor | FlatPart | None"]


class LoadTarget(NamedTuple):
    """What the script that is loading has to say about the result."""

    templates: Templates | None = None
    classes: ScriptClasses | None = None


@dataclass(frozen=True)
class LoadOptions:
    """How to load."""

    weights_only: bool
    ranks: Ranks = field(default_factory=Ranks)
    target: LoadTarget = field(default_factory=LoadTarget)
    on_progress: Callable[[int], None] = lambda size: None  # Gets the size of each file that has arrived.


@dataclass
class Checkpoint:
    """A checkpoint that has been read and verified."""

    folder: Store
    state: StateTree
    manifest: Manifest


def read(folder: Store, manifest: Manifest, options: LoadOptions) -> Checkpoint:
    """Every rank must call this. Damage that one of them finds is raised on all.

    A file that every rank needs is read from the store by one, and passed on.
    """
    ranks = options.ranks
    load = ranks.on_all(lambda: _RankLoad(folder, manifest, options))
    in_place = {file for file in load.assembly.files if load.assembly.is_read_in_place(file)}
    common = ranks.combine(in_place, lambda each: sorted(set.intersection(*each))) if ranks.size > 1 else []
    readers = {file: index % ranks.size for index, file in enumerate(common)}
    mine = [file for file in load.assembly.files if readers.get(file, ranks.rank) == ranks.rank]
    ranks.on_all(lambda: in_parallel(lambda file: load.fetch(file, keep=file in readers), mine, PARALLEL_REQUESTS))
    arrived = [load.pass_on(file, reader) for file, reader in readers.items()]
    return Checkpoint(folder, ranks.on_all(lambda: load.finish(all(arrived))), manifest)


class _RankLoad:
    """One rank's load of one checkpoint."""

    @gc_paused()
    def __init__(self, folder: Store, manifest: Manifest, options: LoadOptions) -> None:
        self._folder, self._files, self._options = folder, manifest.files, options
        self._kept: dict[str, list[memoryview]] = {}
        rank = options.ranks.rank % len(manifest.private)
        state_file, stored = names.state_file(rank), {**manifest.shared, **manifest.private[rank]}
        with _failure_is_no_damage(self._folder):
            self._tree = json.loads(checkpoint.read_file(folder, state_file, self._files[state_file]))
            self._templates: dict[str, dtensors.DTensor] = {}
            parts: dict[str, Part] = {}
            templates = options.target.templates
            were = distributed_names(self._tree) if templates else set()
            for name, entry in stored.items() if templates else ():
                template = templates and templates(name, entry.shape, name in were)
                if isinstance(template, FlatPart):
                    parts[name] = template
                elif template is not None:
                    parts[name], self._templates[name] = dtensors.part_of(template), template
            self.assembly = Assembly(stored, parts)

    def fetch(self, file: str, *, keep: bool) -> None:
        with _failure_is_no_damage(self._folder), self.assembly.receiving(file, self._files[file].size) as buffers:
            checkpoint.read_file_into(self._folder, file, self._files[file], buffers)
        self._options.on_progress(self._files[file].size)
        if keep:
            self._kept[file] = buffers

    def pass_on(self, file: str, reader: int) -> bool:
        """Tells whether the file arrived whole."""
        ranks, size = self._options.ranks, self._files[file].size
        if ranks.rank == reader:
            ranks.broadcast(np.concatenate([np.asarray(buffer) for buffer in self._kept.pop(file)]), reader)
            return True
        data = np.empty(size, np.uint8)
        ranks.broadcast(data, reader)
        with self.assembly.receiving(file, size) as buffers:
            scatter(data.data, buffers)
        return checksum(data.data) == self._files[file].checksum

    @gc_paused()
    def finish(self, is_whole: bool) -> Any:
        if not is_whole:
            raise StoreError(
                f"A shard of {self._folder} was corrupted between two ranks. Check their network and memory."
            )
        tensors = self.assembly.tensors
        tensors.update({name: dtensors.like(template, tensors[name]) for name, template in self._templates.items()})
        with _failure_is_no_damage(self._folder):
            return rebuild(
                self._tree, tensors, weights_only=self._options.weights_only, classes=self._options.target.classes
            )


@contextmanager
def _failure_is_no_damage(folder: Store) -> Iterator[None]:
    """Bytes that match their checksum are as they were saved. To pass over them would get them pruned."""
    try:
        yield
    except PreemptError:
        raise
    except Exception as error:
        raise IncompatibleCheckpointError(
            f"{folder} is not damaged, but cannot be loaded here ({ascii(error)[:200]}). Nothing was deleted. Check "
            "the free memory, and that the packages are those of the attempt that saved it."
        ) from None
