"""The table of types: what each is taken for, how it comes apart into simpler values, and how it is put together.

`None`, flags, numbers, text, lists and dense tensors are the simplest values, and have no row.
"""

import abc
import argparse
import base64
import collections
import datetime
import enum
import functools
import math
import pathlib
import random
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from lightning_preempt._errors import IncompatibleCheckpointError
from lightning_preempt._values import generators, omegaconfs
from lightning_preempt._values.arrays import (
    SPARSE_PARTS,
    dense_parts,
    is_array,
    is_labelled_tensor,
    is_plain_dtype,
    torch_name,
)
from lightning_preempt._values.objects import class_name, per_class, plain_base

MAX_INTEGER_BITS = 4096  # Python refuses to write a much longer one in decimal.
_MAX_INLINE_BYTES = 16 << 10
_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float)}
# Whatever their attributes are, these stand for the world outside or for a framework's own machinery.
_MODULES_OF_HANDLES = re.compile(
    r"(logging|threading|queue|_?io|socket|multiprocessing|concurrent|asyncio|subprocess|tempfile|weakref|tqdm|rich"
    r"|deepspeed|lightning_preempt|optuna|sqlalchemy|torch\.(distributed|_dynamo|utils\.(hooks|tensorboard))"
    r"|(lightning\.\w+|pytorch_lightning|lightning_fabric)\.(trainer|loggers|loops|plugins|profilers|strategies|core\.optimizer)"
    r")\b"
)


class Kind(enum.Enum):
    """What a value is taken for."""

    ATOM = enum.auto()  # Immutable, and compared by value.
    GENERATOR = enum.auto()
    ARRAY = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()  # Or a set.
    OBJECT = enum.auto()  # All that it is lies in its attributes.
    HANDLE = enum.auto()  # Anything else. It is known only by its identity.


class ValueType(NamedTuple):
    """One row. `join` gets the parts of a tuple that `split` gave as a list, and a dict's items as pairs."""

    tag: str
    kind: Kind
    classes: tuple[type | str, ...]  # Exactly these. A library that may be missing has its classes by name.
    split: Callable[[Any], object]
    join: Callable[[Any], object]
    applies: Callable[[Any], bool] = lambda value: True


def split_bytes(data: bytes | bytearray) -> str | torch.Tensor:
    if len(data) <= _MAX_INLINE_BYTES:
        return base64.b64encode(data).decode()
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def join_bytes(data: str | torch.Tensor) -> bytes:
    return base64.b64decode(data) if isinstance(data, str) else bytes(data.numpy())


def _split_numpy(array: Any) -> object:
    shape = list(array.shape) if isinstance(array, np.ndarray) else None
    return dtype_to_descr(array.dtype), shape, split_bytes(array.tobytes())


def _join_numpy(parts: list[Any]) -> object:
    dtype, shape, data = parts
    array = np.ndarray(shape or (), _join_numpy_dtype(dtype), buffer=bytearray(join_bytes(data)))
    return array[()] if shape is None else array


def _join_numpy_dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of objects would read pointers from the store")
    return dtype


def _split_sparse(tensor: torch.Tensor) -> object:
    is_coalesced = tensor.is_sparse and tensor.is_coalesced()
    return torch_name(tensor.layout), list(tensor.shape), dense_parts(tensor), is_coalesced


def _join_sparse(parts: list[Any]) -> torch.Tensor:
    layout, shape, dense, is_coalesced = parts
    if layout == "sparse_coo":
        indices, values = dense
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
    compressed, plain, values = dense
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=getattr(torch, layout), check_invariants=True
    )


def _join_ordered_dict(parts: list[Any]) -> object:
    """A state_dict keeps `_metadata` in an attribute."""
    result = collections.OrderedDict(parts[0])
    vars(result).update(parts[1])
    return result


def _join_generator(parts: list[Any]) -> object:
    generator = generators.make(parts[0])
    generators.set_state(generator, parts[1])
    return generator


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise IncompatibleCheckpointError(f"The checkpoint has a dtype that this torch lacks: {name!r}. Upgrade torch.")
    return dtype


def _is_sparse(tensor: torch.Tensor) -> bool:
    return torch_name(tensor.layout) in SPARSE_PARTS


def _has_plain_dtype(array: Any) -> bool:
    return is_plain_dtype(array.dtype)


_ATOM = Kind.ATOM
_ARRAY = Kind.ARRAY
_MAPPING = Kind.MAPPING
_SEQUENCE = Kind.SEQUENCE
_NUMPY_SCALARS = tuple(set(np.sctypeDict.values()))
_NUMPY_DTYPES = tuple({type(np.dtype(cls)) for cls in _NUMPY_SCALARS})
_LAZY: tuple[Any, ...] = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_CONFIGS = ("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig")

# The first row that applies counts. A stored tag keeps its meaning for good.
# fmt: off
TYPES = [
    ValueType("int", _ATOM, (int,), hex, lambda text: int(text, 16), lambda n: n.bit_length() > MAX_INTEGER_BITS),
    ValueType("float", _ATOM, (float,), repr, float, lambda number: not math.isfinite(number)),
    ValueType("complex", _ATOM, (complex,), lambda z: (z.real, z.imag), lambda parts: complex(*parts)),
    ValueType("range", _ATOM, (range,), lambda r: (r.start, r.stop, r.step), lambda parts: range(*parts)),
    ValueType("bytes", _ATOM, (bytes,), split_bytes, join_bytes),
    ValueType("path", _ATOM, (pathlib.PosixPath, pathlib.WindowsPath), str, pathlib.Path),
    ValueType("date", _ATOM, (datetime.date,), datetime.date.isoformat, datetime.date.fromisoformat),
    ValueType("datetime", _ATOM, (datetime.datetime,), datetime.datetime.isoformat, datetime.datetime.fromisoformat,
              lambda moment: moment.tzinfo in (None, datetime.timezone.utc)),
    ValueType("timedelta", _ATOM, (datetime.timedelta,), lambda t: (t.days, t.seconds, t.microseconds),
              lambda parts: datetime.timedelta(*parts)),
    ValueType("dtype", _ATOM, (torch.dtype,), torch_name, dtype_named),
    ValueType("device", _ATOM, (torch.device,), str, torch.device),
    ValueType("size", _ATOM, (torch.Size,), list, torch.Size),
    ValueType("numpy_dtype", _ATOM, _NUMPY_DTYPES, dtype_to_descr, _join_numpy_dtype, is_plain_dtype),
    ValueType("numpy", _ATOM, _NUMPY_SCALARS, _split_numpy, _join_numpy, _has_plain_dtype),

    ValueType("numpy", _ARRAY, (np.ndarray,), _split_numpy, _join_numpy, _has_plain_dtype),
    ValueType("bytearray", _ARRAY, (bytearray,), split_bytes, lambda data: bytearray(join_bytes(data))),
    ValueType("parameter", _ARRAY, (torch.nn.Parameter,), lambda p: (p.detach(), p.requires_grad),
              lambda parts: torch.nn.Parameter(*parts), lambda p: is_array(p) or _is_sparse(p)),
    ValueType("requires_grad", _ARRAY, (torch.Tensor,), torch.Tensor.detach, lambda t: t.detach().requires_grad_(),
              lambda t: t.requires_grad and (is_array(t) or _is_sparse(t))),
    ValueType("sparse", _ARRAY, (torch.Tensor,), _split_sparse, _join_sparse, _is_sparse),

    ValueType("tuple", _SEQUENCE, (tuple,), list, tuple),
    ValueType("set", _SEQUENCE, (set,), list, set),
    ValueType("frozenset", _SEQUENCE, (frozenset,), list, frozenset),
    ValueType("deque", _SEQUENCE, (collections.deque,), lambda d: (list(d), d.maxlen),
              lambda parts: collections.deque(*parts)),

    ValueType("dict", _MAPPING, (dict,), dict.items, dict),
    ValueType("ordered_dict", _MAPPING, (collections.OrderedDict,), lambda d: (d.items(), vars(d).items()),
              _join_ordered_dict),
    ValueType("counter", _MAPPING, (collections.Counter,), dict.items, lambda items: collections.Counter(dict(items))),
    ValueType("default_dict", _MAPPING, (collections.defaultdict,), lambda d: (d.default_factory.__name__, d.items()),
              lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1]),
              lambda d: d.default_factory in _FACTORIES.values()),

    ValueType("generator", Kind.GENERATOR, generators.CLASSES,
              lambda g: (generators.describe(g), generators.get_state(g)), _join_generator),
    ValueType("namespace", Kind.OBJECT, (argparse.Namespace,), lambda space: vars(space).items(),
              lambda items: argparse.Namespace(**dict(items))),
    ValueType("omegaconf", Kind.OBJECT, _CONFIGS, omegaconfs.as_data, omegaconfs.from_data),
    ValueType("lazy", Kind.HANDLE, _LAZY, lambda t: (_LAZY.index(type(t)), t.requires_grad, t.dtype),
              lambda parts: _LAZY[parts[0]](requires_grad=parts[1], dtype=parts[2])),
    ValueType("omegaconf_type", Kind.HANDLE, (abc.ABCMeta,), lambda cls: cls.__name__, omegaconfs.config_class,
              omegaconfs.is_config_class),
]
# fmt: on
JOINS = {row.tag: row.join for row in TYPES}


def type_of(value: object) -> ValueType | None:
    for row in _rows_of(type(value)):
        if row.applies(value):
            return row
    return None


def kind_of(value: object) -> Kind:
    kind = _kind_of_class(type(value))
    return (
        kind
        if kind is not Kind.ARRAY or is_array(value) or is_labelled_tensor(value) or type_of(value)
        else Kind.HANDLE
    )


def is_plain_data(value: Any) -> bool:
    """Whether `value` holds only tensors, arrays, numbers and text, and so is cheap to save and safe to load."""
    if type(value) in (list, tuple, dict):
        return all(map(is_plain_data, value.values() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor) or _is_leaf_of_table(value)


def _is_leaf_of_table(value: object) -> bool:
    row = type_of(value)
    return row is not None and row.kind in (Kind.ATOM, Kind.ARRAY)


@per_class
def _rows_of(cls: type) -> list[ValueType]:
    return [row for row in TYPES if cls in row.classes or class_name(cls) in row.classes]


@per_class
def _kind_of_class(cls: type) -> Kind:
    if rows := _rows_of(cls):
        return rows[0].kind
    if cls is type(None) or issubclass(cls, enum.Enum | str | int | float):
        return Kind.ATOM
    if issubclass(cls, generators.CLASSES):
        return Kind.HANDLE if issubclass(cls, random.SystemRandom) else Kind.GENERATOR
    if issubclass(cls, torch.Tensor | np.ndarray):
        return Kind.ARRAY
    if issubclass(cls, dict | list | tuple | collections.deque | set | frozenset) and plain_base(cls):
        return Kind.MAPPING if issubclass(cls, dict) else Kind.SEQUENCE
    if issubclass(cls, functools.partial | types.MethodType | torch.nn.Module):
        return Kind.OBJECT
    is_loader_iterator = issubclass(cls, torch.utils.data.dataloader._BaseDataLoaderIter)
    is_table = hasattr(cls, "__array__")  # A data frame's attributes are caches.
    is_code = issubclass(cls, type | types.ModuleType | types.FunctionType)
    has_attributes = any("__dict__" in vars(base) or "__slots__" in vars(base) for base in cls.__mro__)
    is_listed = any(_MODULES_OF_HANDLES.match(base.__module__) for base in cls.__mro__)
    return Kind.HANDLE if is_loader_iterator or is_table or is_code or is_listed or not has_attributes else Kind.OBJECT
