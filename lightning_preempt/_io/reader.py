"""A load: fetch one rank's part of a checkpoint in parallel, verifying each file as it arrives."""

import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_preempt._collector import gc_paused
from lightning_preempt._errors import IncompatibleCheckpointError, PreemptError, StoreError
from lightning_preempt._io.assembly import Assembly
from lightning_preempt._io.flatten import Json
from lightning_preempt._io.fragments import FlatPart, Part
from lightning_preempt._io.held import HeldShards
from lightning_preempt._io.keys import StateTree
from lightning_preempt._io.read_ahead import ReadAhead
from lightning_preempt._io.rebuild import rebuild, tensor_names
from lightning_preempt._io.relay import Relay, in_turns
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.manifest import Manifest, checksum
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_background, in_parallel
from lightning_preempt._values import dtensors
from lightning_preempt._values.objects import ScriptClasses
from lightning_preempt._waits import Wait

# Given a stored tensor's name, shape and whether it was sharded: the DTensor or the range that this rank has of it.
Templates = Callable[[str, tuple[int, ...], bool], "dtensors.DTensor | FlatPart | None"]


class LoadTarget(NamedTuple):
    """What the script that is loading has to say about the result."""

    templates: Templates | None = None
    classes: ScriptClasses | None = None
    held: Mapping[str, torch.Tensor] | None = None  # By their stored names: tensors that may be just what is stored.
    ahead: ReadAhead | None = None  # Shards that were read while the script was setting up.


@dataclass(frozen=True)
class LoadOptions:
    """How to load."""

    weights_only: bool
    ranks: Ranks = field(default_factory=Ranks)
    target: LoadTarget = field(default_factory=LoadTarget)
    select: Callable[[Json], Json] | None = None  # Cuts the stored tree down. Only what is left of it is fetched.


@dataclass
class Checkpoint:
    """A checkpoint that has been read and verified."""

    folder: Store
    state: StateTree
    manifest: Manifest


def read(folder: Store, manifest: Manifest, options: LoadOptions) -> Checkpoint:
    """Every rank must call this. Damage that one of them finds is raised on all.

    A file that every rank needs is read from the store by one, and passed on while the later ones are being read.
    """
    ranks = options.ranks
    load = ranks.on_all(lambda: _RankLoad(folder, manifest, options))
    in_place = {file for file in load.assembly.files if load.assembly.is_read_in_place(file)}
    common = ranks.combine(in_place, lambda each: set.intersection(*each)) if ranks.size > 1 else set()
    relayed = in_turns(common, manifest)
    fetched = {file: Future[None]() for file in relayed[ranks.rank :: ranks.size]}
    mine = [*fetched, *(file for file in load.assembly.files if file not in common)]

    progress = Wait(f"Loading step {manifest.summary.get('step', 0)}", sum(manifest.files[file].size for file in mine))

    def fetch(file: str) -> None:
        load.fetch(file, fetched.get(file))
        progress.advance(manifest.files[file].size)

    def fetch_mine() -> None:
        with progress.shown(ranks.rank == 0):
            in_parallel(fetch, mine, PARALLEL_REQUESTS)

    reading = in_background(fetch_mine)
    is_whole = True
    relay = Relay(ranks, manifest.files[relayed[0]].size if relayed else 0)
    for start in range(0, len(relayed), ranks.size):
        files = relayed[start : start + ranks.size]
        own = [fetched[file] for file in files if file in fetched]
        wait([reading, *own] if own else [], return_when=FIRST_COMPLETED)
        if ranks.maximum([not all(each.done() for each in own)])[0]:
            break
        is_whole &= load.pass_on(files, relay)
    ranks.on_all(reading.result)
    return Checkpoint(folder, ranks.on_all(lambda: load.finish(is_whole)), manifest)


class _RankLoad:
    """One rank's load of one checkpoint."""

    @gc_paused()
    def __init__(self, folder: Store, manifest: Manifest, options: LoadOptions) -> None:
        self._folder = folder
        self._files = manifest.files
        self._options = options
        self._kept: dict[str, list[memoryview]] = {}
        rank = options.ranks.rank % len(manifest.private)
        state_file = names.state_file(rank)
        stored = {**manifest.shared, **manifest.private[rank]}
        with _failure_is_no_damage(self._folder):
            self._tree = json.loads(checkpoint.read_file(folder, state_file, self._files[state_file]))
            if options.select:
                self._tree = options.select(self._tree)
                stored = {name: stored[name] for name in tensor_names(self._tree)}
            self._templates: dict[str, dtensors.DTensor] = {}
            parts: dict[str, Part] = {}
            templates = options.target.templates
            were = tensor_names(self._tree, ["distributed"]) if templates else set()
            for name, entry in stored.items() if templates else ():
                template = templates and templates(name, entry.shape, name in were)
                if isinstance(template, FlatPart):
                    parts[name] = template
                elif template is not None:
                    parts[name] = dtensors.part_of(template)
                    self._templates[name] = template
            self.assembly = Assembly(stored, parts)
            self._held = HeldShards(options.target.held or {}, stored, self.assembly)

    def fetch(self, file: str, to_pass_on: Future[None] | None) -> None:
        content = self._files[file]
        ahead = self._options.target.ahead
        with _failure_is_no_damage(self._folder), self.assembly.receiving(file, content.size) as buffers:
            is_held = self.assembly.is_read_in_place(file) and self._held.fill(file, content, buffers)
            if not (is_held or (ahead and ahead.fill(content, buffers))):
                checkpoint.read_file_into(self._folder, file, content, buffers)
        if to_pass_on:
            self._kept[file] = buffers
            to_pass_on.set_result(None)

    def pass_on(self, files: list[str], relay: Relay) -> bool:
        """Tells whether the other ranks' files arrived whole."""
        with ExitStack() as stack:
            theirs = {
                file: stack.enter_context(self.assembly.receiving(file, self._files[file].size))
                for file in files
                if file not in self._kept
            }
            relay.pass_on([theirs.get(file) or self._kept.pop(file) for file in files])
        return all(checksum(*buffers) == self._files[file].checksum for file, buffers in theirs.items())

    @gc_paused()
    def finish(self, is_whole: bool) -> Any:
        if not is_whole:
            raise StoreError(
                f"A shard of {self._folder} was corrupted between two ranks. Check their network and memory."
            )
        templates = self._options.target.templates
        tensors = self.assembly.tensors
        tensors.update({name: dtensors.like(template, tensors[name]) for name, template in self._templates.items()})
        with _failure_is_no_damage(self._folder):
            return rebuild(
                self._tree,
                tensors,
                weights_only=self._options.weights_only,
                classes=self._options.target.classes,
                template_for=lambda name, shape: templates and templates(name, shape, True),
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
