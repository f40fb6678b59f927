"""Where the search goes: its bounds, the user's patterns, and what is saved in another way."""

import enum
import fnmatch
import functools
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from lightning_preempt._state.code import is_scripts
from lightning_preempt._state.module import WRAPPED, is_flat_parameter
from lightning_preempt._values import dtensors
from lightning_preempt._values.arrays import is_array
from lightning_preempt._values.objects import attributes_of

Key = str | int
Path = tuple[Key, ...]  # A root's name, and the attributes, keys and indices that lead on from there.
SavedElsewhere = Mapping[int, Collection[str] | None]  # By an object's id: some of its attributes, or all of it.


class Bounds(NamedTuple):
    """What keeps the search cheap, whatever the script holds. docs/exact-resume.md gives these to users."""

    depth: int = 12  # Submodules do not count.
    values: int = 200_000  # Looked at, below one root.
    width: int = 64  # A longer list or dict is one value, and is not searched.
    items: int = 100_000  # Of one such value: more are compared by a sample. Also all that is kept.
    array_bytes: int = 4 << 20  # A larger array is large.
    read_bytes: int = 32 << 20  # Of the others below one root. Any further one is compared by a sample.
    kept_bytes: int = 64 << 20  # As much is read of the large ones, so that any which could be kept is seen whole.
    reads_large_arrays: bool = True  # And those on an accelerator, which a forked worker must not touch.


# A worker reports its state with every batch.
WORKER_BOUNDS = Bounds(
    depth=8,
    values=1000,
    width=16,
    items=10_000,
    array_bytes=64 << 10,
    read_bytes=256 << 10,
    kept_bytes=256 << 10,
    reads_large_arrays=False,
)


class _Absent(enum.Enum):
    """The value of an attribute or a key that is not there."""

    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT
TABLES_OF_MODULE = ("_modules", "_parameters", "_buffers")
# What an `nn.Module` is made of. These come back whatever else does not, since the weights need their places.
STRUCTURE = (*TABLES_OF_MODULE, "_non_persistent_buffers_set", "_forward_pre_hooks", "_forward_hooks")

_MACHINERY = {
    torch.nn.Module: {*vars(torch.nn.Module()), "_compiled_call_impl"} - set(STRUCTURE),
    DataLoader: {"_iterator", "_get_iterator", "next_iter_state", "_initial_iter_for_state_dict"},
    torch.optim.Optimizer: {"step", "_opt_called", "_warned_capturable_if_run_uncaptured"},
}


@dataclass
class Scope:
    """The same for all searches in one process. The two functions are asked anew before each search."""

    exclude: Sequence[str] = ()
    include: Sequence[str] = ()
    bounds: Bounds = field(default_factory=Bounds)
    ignored: frozenset[str] = frozenset()  # A framework's own attributes on the script's modules.
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    find_weights: Callable[[], Collection[torch.Tensor]] = tuple
    find_saved_elsewhere: Callable[[], SavedElsewhere] = dict
    restores_attributes: bool = True  # Otherwise only layers and generators come back.
    restores_precision: bool = True  # Of a buffer. An edited script may compute in another.
    fence: Collection[int] = ()  # The ids of the module and its like, which no path from a loader leads into.

    def __post_init__(self) -> None:
        self.refresh()

    def refresh(self) -> None:
        self._weights: set[int] | None = None
        self._saved_elsewhere: SavedElsewhere | None = None

    def is_excluded(self, path: Sequence[Key]) -> bool:
        return _is_named(path, self.exclude)

    def is_included(self, path: Sequence[Key]) -> bool:
        return _is_named(path, self.include)

    def is_weight(self, value: Any) -> bool:
        """Or a view of one."""
        if not issubclass(type(value), torch.Tensor):
            return False
        if self._weights is None:
            weights = self.find_weights()
            self._weights = {*map(id, weights), *map(_storage_address, weights)} - {0}
        return id(value) in self._weights or _storage_address(value) in self._weights

    def is_saved_elsewhere(self, value: object) -> bool:
        return self.attributes_saved_elsewhere(value) is None

    def attributes_saved_elsewhere(self, thing: object) -> Collection[str] | None:
        if self._saved_elsewhere is None:
            self._saved_elsewhere = self.find_saved_elsewhere()
        return self._saved_elsewhere.get(id(thing), ())


def searched_attributes(thing: object, ignored: frozenset[str] = frozenset()) -> dict[Key, Any]:
    """Without torch's machinery, and without what is computed from other attributes."""
    cls: type = type(thing)
    if isinstance(thing, types.MethodType):
        return {"__self__": thing.__self__}
    skipped = _skipped_names(cls, ignored)
    found: dict[Key, Any] = {name: held for name, held in list(attributes_of(thing).items()) if name not in skipped}
    forward = found.get("forward")
    if type(forward) is types.MethodType and forward.__func__ is getattr(cls, "forward", None):
        del found["forward"]  # Wrappers such as DDP's swap it, and put the class's own back as an attribute.
    if not issubclass(cls, torch.nn.Module):
        return found
    if found.get("_forward_pre_hooks"):
        for name in found["_parameters"]:  # Pruning and weight norm compute `weight` from `weight_...` each time.
            found.pop(name.rpartition("_")[0], None)
    return {name: held for name, held in found.items() if not _is_view_of_gathered_weights(held)}


def unwrapped(value: Any) -> Any:
    """A module is the same whether or not it has been compiled, sharded or checkpointed."""
    while issubclass(type(value), torch.nn.Module):
        name = next(filter(value._modules.__contains__, WRAPPED), None)
        if name is None:
            break
        value = value._modules[name]
    return value


def spelled(path: Sequence[Key]) -> str:
    """As the log and the user's patterns have it."""
    return ".".join(str(key) for key in path if key not in (*TABLES_OF_MODULE, "__self__"))


def _is_named(path: Sequence[Key], patterns: Sequence[str]) -> bool:
    lengths = range(1, len(path) + 1)
    return any(fnmatch.fnmatchcase(spelled(path[:length]), pattern) for pattern in patterns for length in lengths)


def _is_view_of_gathered_weights(value: object) -> bool:
    """FSDP has freed the memory behind such a tensor."""
    return type(value) is torch.Tensor and is_flat_parameter(value._base)


def _storage_address(tensor: torch.Tensor) -> int:
    if not is_array(tensor):
        return 0
    local = dtensors.local(tensor)
    return local.data_ptr() and local.data_ptr() - int(local.storage_offset()) * local.itemsize


@functools.lru_cache(maxsize=4096)
def _skipped_names(cls: type, ignored: frozenset[str]) -> set[str]:
    defined = (item for base in cls.__mro__ for item in vars(base).items())
    cached = {name: value.func for name, value in defined if type(value) is functools.cached_property}
    # A script's module makes its random tensors and generators in this way, once it knows its device.
    names = {name for name, make in cached.items() if not (issubclass(cls, torch.nn.Module) and is_scripts(make))}
    for base, machinery in _MACHINERY.items():
        if issubclass(cls, base):
            names |= machinery
    return names | ignored if issubclass(cls, torch.nn.Module) else names
