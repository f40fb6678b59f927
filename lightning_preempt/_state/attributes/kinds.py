"""What the search takes a value for, and its bounds."""

import datetime
import enum
import functools
import io
import pathlib
import random
import re
import threading
import types
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_preempt._io.objects import attributes_of, per_class, plain_base
from lightning_preempt._state.digest import is_array
from lightning_preempt._state.module import WRAPPED, is_flat_parameter

Key = str | int
Path = tuple[Key, ...]  # A root's name, and the attributes, keys and indices that lead on from there.


class Bounds(NamedTuple):
    """What keeps the search cheap, whatever the script holds. docs/exact-resume.md gives these to users."""

    depth: int = 12  # Submodules do not count.
    values: int = 200_000  # Looked at, below one root.
    width: int = 64  # A longer list or dict is one value, and is not searched.
    items: int = 100_000  # Of one such value: more are compared by a sample. Also all that is kept.
    array_bytes: int = 4 << 20  # A larger array is compared by a sample.
    copied_bytes: int = 32 << 20  # As is any array, once this much has been copied below one root.
    kept_bytes: int = 64 << 20
    reads_large_arrays: bool = True  # And those on an accelerator, which a forked worker must not touch.


# A worker reports its state with every batch.
WORKER_BOUNDS = Bounds(
    depth=8,
    values=1000,
    width=16,
    items=10_000,
    array_bytes=64 << 10,
    copied_bytes=256 << 10,
    kept_bytes=256 << 10,
    reads_large_arrays=False,
)


class Kind(enum.Enum):
    """How a value is compared and stored."""

    ATOM = enum.auto()  # Immutable, and compared by value.
    GENERATOR = enum.auto()
    ARRAY = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    OBJECT = enum.auto()  # Searched by its attributes.
    OPAQUE = enum.auto()  # Compared by identity, and never stored.


class _Absent:
    """The value of an attribute or a key that is not there."""


ABSENT = _Absent()
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
PLAIN_ATOMS = frozenset(
    [
        type(None),
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        range,
        torch.dtype,
        torch.device,
        torch.Size,
        pathlib.PosixPath,
        pathlib.WindowsPath,
        datetime.date,
        datetime.timedelta,
    ]
)
# What an `nn.Module` is made of. These are restored whatever else is not, since the weights need their places.
STRUCTURE = (
    "_modules",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_forward_pre_hooks",
    "_forward_hooks",
)

# Handles on the world outside, and machinery whose state is saved in another way.
_NOT_SEARCHED = re.compile(
    r"(logging|threading|queue|_?io|socket|multiprocessing|concurrent|asyncio|subprocess|tempfile|weakref|tqdm|rich"
    r"|deepspeed|lightning_preempt|torch\.(distributed|optim\.lr_scheduler|amp|_dynamo|utils\.(hooks|tensorboard))"
    r"|(lightning\.\w+|pytorch_lightning|lightning_fabric)\.(trainer|loggers|loops|plugins|profilers|strategies|core\.optimizer)"
    r")\b"
)
_MODULE_MACHINERY = {*vars(torch.nn.Module()), "_compiled_call_impl"} - set(STRUCTURE)
_LOADER_MACHINERY = {"_iterator", "_get_iterator", "next_iter_state", "_initial_iter_for_state_dict"}
_OPTIMIZER_MACHINERY = {
    "state",
    "param_groups",
    "defaults",
    "step",
    "_opt_called",
    "_warned_capturable_if_run_uncaptured",
}


def kind_of(value: object) -> Kind:
    kind = _kind_of_class(type(value))
    return Kind.OPAQUE if kind is Kind.ARRAY and not is_array(value) else kind


@per_class
def _kind_of_class(cls: type) -> Kind:
    if cls in PLAIN_ATOMS or issubclass(
        cls, enum.Enum | np.number | np.bool_ | datetime.datetime | str | int | float | _Absent
    ):
        return Kind.ATOM
    if issubclass(cls, GENERATORS):
        return Kind.OPAQUE if issubclass(cls, random.SystemRandom) else Kind.GENERATOR
    if issubclass(cls, torch.Tensor | np.ndarray):
        return Kind.ARRAY
    if issubclass(cls, dict | list | tuple | deque | set | frozenset) and plain_base(cls):
        return Kind.MAPPING if issubclass(cls, dict) else Kind.SEQUENCE
    if issubclass(cls, functools.partial | types.MethodType):
        return Kind.OBJECT
    modules = [base.__module__ for base in cls.__mro__]
    if issubclass(cls, torch.nn.Module):
        return Kind.OPAQUE if any(name.startswith("torchmetrics.") for name in modules) else Kind.OBJECT
    is_loader_iterator = issubclass(cls, torch.utils.data.dataloader._BaseDataLoaderIter)
    is_table = hasattr(cls, "__array__")  # A data frame's attributes are caches.
    is_code = issubclass(cls, type | types.ModuleType | types.FunctionType)
    has_attributes = any("__dict__" in vars(base) or "__slots__" in vars(base) for base in cls.__mro__)
    if is_loader_iterator or is_table or is_code or not has_attributes or any(map(_NOT_SEARCHED.match, modules)):
        return Kind.OPAQUE
    return Kind.OBJECT


def is_running_iterator(value: object) -> bool:
    """Such as a generator, whose place can be neither seen nor stored."""
    has_ended = isinstance(value, types.GeneratorType) and value.gi_frame is None
    return hasattr(type(value), "__next__") and not has_ended and not isinstance(value, io.IOBase)


def holds_nothing(value: object) -> bool:
    """Nothing that training could use, as with a closed file, an iterator that has ended, or a thread's own scratch."""
    has_ended = isinstance(value, types.GeneratorType) and not value.gi_frame
    return has_ended or (isinstance(value, io.IOBase) and value.closed) or isinstance(value, threading.local)


def searched_attributes(thing: object, ignored: frozenset[str]) -> dict[Key, Any]:
    """`ignored` names Lightning's own attributes of a module."""
    if isinstance(thing, types.MethodType):
        return {"__self__": thing.__self__}
    attributes = attributes_of(thing)
    cls: type = type(thing)
    skipped = _skipped_names(cls, ignored)
    found: dict[Key, Any] = {name: value for name, value in attributes.items() if name not in skipped}
    if type(forward := found.get("forward")) is types.MethodType and forward.__func__ is getattr(cls, "forward", None):
        del found["forward"]  # Wrappers such as DDP's swap it, and put the class's own back as an attribute.
    if isinstance(thing, torch.nn.Module) and attributes.get("_forward_pre_hooks"):
        for name in attributes["_parameters"]:  # Pruning and weight norm compute `weight` from `weight_...` each time.
            found.pop(name.rpartition("_")[0], None)
    if isinstance(thing, torch.nn.Module):  # FSDP's views of its gathered weights, whose memory it has freed.
        for name in [
            name for name, held in found.items() if type(held) is torch.Tensor and is_flat_parameter(held._base)
        ]:
            del found[name]
    return found


def unwrapped(value: Any) -> Any:
    """A module is the same whether or not it has been compiled, sharded or checkpointed."""
    while isinstance(value, torch.nn.Module) and (name := next(filter(value._modules.__contains__, WRAPPED), None)):
        value = value._modules[name]
    return value


def spelled(path: Path) -> str:
    """As the log and `exclude_state` have it."""
    return ".".join(str(key) for key in path if key not in ("_modules", "_parameters", "_buffers", "__self__"))


@functools.lru_cache(maxsize=4096)
def _skipped_names(cls: type, ignored: frozenset[str]) -> set[str]:
    names = {
        name for base in cls.__mro__ for name, value in vars(base).items() if type(value) is functools.cached_property
    }
    for base, machinery in [
        (torch.nn.Module, _MODULE_MACHINERY | ignored),
        (DataLoader, _LOADER_MACHINERY),
        (torch.optim.Optimizer, _OPTIMIZER_MACHINERY),
    ]:
        if issubclass(cls, base):
            names |= machinery
    return names
