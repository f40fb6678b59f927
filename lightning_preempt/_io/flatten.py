"""Splits a state tree into JSON and a flat table of dense tensors. `rebuild` is the inverse.

In the JSON, scalars and lists stand for themselves, and anything else is an object with one key that names its kind.
"""

import argparse
import base64
import collections
import datetime
import enum
import io
import math
import pathlib
import pickle
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._io import dtensors, fragments, objects
from lightning_preempt._log import printable
from lightning_preempt._store.manifest import MAX_DIMENSIONS

Json = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
Path = tuple[object, ...]  # The keys and indices that lead to a value.

COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
DEFAULT_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
SPARSE_PARTS = {
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
    "sparse_coo": ("_indices", "_values"),
}

_COLLECTION_KINDS = {kind: name for name, kind in COLLECTIONS.items()}
_MAX_INLINE_BYTES = 16 << 10
_MAX_DEPTH = 100
_RESOLVER = re.compile(r"\$\{(?=[^}]*:)")
_MAX_OBJECTS = 10_000  # Within one of the script's own.
_UNSAFE_IN_NAME = re.compile(r"[^A-Za-z0-9_./-]")


@dataclass
class FlatState:
    """A state tree as JSON, with names in place of its tensors."""

    tree: Json = None
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    parts: dict[str, fragments.Part] = field(default_factory=dict)  # For the tensors that are part of a whole.
    needs_code: dict[str, str] = field(default_factory=dict)  # Place -> type, of what a safe load would refuse.
    needs_class: dict[str, str] = field(default_factory=dict)  # Likewise, unless the script has that class.


def flatten(state: object, optional: Collection[str] = ()) -> FlatState:
    """The tensors are those of the live state, not copies.

    Below the top-level keys in `optional`, an object that cannot be saved or safely loaded is no obstacle: it
    comes back as a placeholder.
    """
    flattener = _Flattener(optional)
    flattener.flat.tree = flattener.encode(state, ())
    return flattener.flat


def omegaconf_as_data(config: Any) -> object:
    """Fills in what a part of a config takes from the rest. No resolver is run, as one may read a secret."""
    omegaconf = sys.modules["omegaconf"]
    as_data, root = omegaconf.OmegaConf.to_container, config._get_root()
    if root is not config:
        with suppress(omegaconf.errors.OmegaConfBaseException):
            escaped = tree_map_only(str, lambda text: _RESOLVER.sub(r"\\${", text), as_data(root, resolve=False))
            whole = omegaconf.OmegaConf.create(escaped, flags={"allow_objects": True})
            if omegaconf.OmegaConf.is_config(part := omegaconf.OmegaConf.select(whole, config._get_full_key(None))):
                return as_data(part, resolve=True)
    return as_data(config, resolve=False)


def torch_name(value: torch.dtype | torch.layout) -> str:
    return str(value).removeprefix("torch.")


def is_plain_data(value: Any) -> bool:
    """Whether `value` holds only tensors, arrays, numbers and text, and so is cheap to save and safe to load."""
    if type(value) in (list, tuple, dict):
        return all(map(is_plain_data, value.values() if type(value) is dict else value))
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return value is None or type(value) in (bool, int, float, str, bytes, torch.Tensor)


def tensor_name(*path: object) -> str:
    return _UNSAFE_IN_NAME.sub("_", "/".join(map(str, path)))[:200]


def place(path: Path) -> str:
    return "checkpoint" + printable("".join(f"[{key!r}]" for key in path))


class _Flattener:
    """One walk over a state tree."""

    def __init__(self, optional: Collection[str]) -> None:
        self.flat = FlatState()
        self._optional = optional
        self._names: dict[object, str] = {}
        self._within: list[int] = []  # The ids of the objects that are being described.
        self._objects_left = 0

    def encode(self, value: Any, path: Path) -> Json:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value  # type: ignore[no-any-return]
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is torch.Tensor and _is_ordinary(value):
            return self._dense(value, path)
        if len(path) > _MAX_DEPTH:
            raise ConfigurationError(f"{place(path[:6])} contains itself, or is nested too deep. Save a flat copy.")
        if kind is list:
            return self._each(value, path)
        if kind in (torch.Tensor, torch.nn.Parameter):
            part = fragments.part_of(value)
            node = self._part(value, part, path, (id(value), part)) if part else self._tensor(value, path)
        elif dtensors.is_distributed(value):
            node = self._part(dtensors.local(value), dtensors.part_of(value), path, (path,))
        else:
            node = self._container(value, path) or self._array(value, path) or self._plain_value(value, path)
        return node or self._pickled(value, path)

    def _each(self, values: Iterable[object], path: Path) -> list[Json]:
        return [self.encode(value, (*path, index)) for index, value in enumerate(values)]

    def _items(self, mapping: Mapping[Any, Any], path: Path) -> list[Json]:
        return [[self.encode(key, path), self.encode(value, (*path, key))] for key, value in mapping.items()]

    def _container(self, value: Any, path: Path) -> Json:
        kind = type(value)
        if kind is dict:
            return {"dict": self._items(value, path)}
        if kind is collections.OrderedDict:  # A state_dict keeps `_metadata` in an attribute.
            return {"ordered_dict": [self._items(value, path), self._items(vars(value), path)]}
        if kind is collections.Counter:
            return {"counter": self._items(value, path)}
        if kind is collections.defaultdict and value.default_factory in DEFAULT_FACTORIES.values():
            return {"default_dict": [value.default_factory.__name__, self._items(value, path)]}
        if kind is collections.deque:
            return {"deque": [self._each(value, path), value.maxlen]}
        if kind is argparse.Namespace:
            return {"namespace": self._items(vars(value), path)}
        if kind in _COLLECTION_KINDS:
            return {_COLLECTION_KINDS[kind]: self._each(value, path)}
        omegaconf = sys.modules.get("omegaconf")
        if omegaconf and kind in (omegaconf.DictConfig, omegaconf.ListConfig):
            return {"omegaconf": self.encode(omegaconf_as_data(value), path)}
        if omegaconf and (value is omegaconf.DictConfig or value is omegaconf.ListConfig):
            return {"omegaconf_type": value.__name__}
        return None

    def _plain_value(self, value: Any, path: Path) -> Json:
        kind = type(value)
        if kind in (bytes, bytearray):
            return {kind.__name__: self._bytes(value, path)}
        if kind is complex:
            return {"complex": self._each((value.real, value.imag), path)}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind is datetime.timedelta:
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        if kind is datetime.date or (kind is datetime.datetime and value.tzinfo in (None, datetime.timezone.utc)):
            return {kind.__name__: value.isoformat()}
        if kind in (pathlib.PosixPath, pathlib.WindowsPath):
            return {"path": str(value)}
        if kind is torch.dtype:
            return {"dtype": torch_name(value)}
        if kind is torch.device:
            return {"device": str(value)}
        return None

    def _array(self, value: object, path: Path) -> Json:
        if isinstance(value, np.dtype) and value.kind not in "OVT":
            return {"numpy_dtype": value.str}
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": [value.dtype.str, shape, self._bytes(value.tobytes(), path)]}
        return None

    def _bytes(self, data: bytes | bytearray, path: Path) -> Json:
        if len(data) <= _MAX_INLINE_BYTES:
            return base64.b64encode(data).decode()
        return self._dense(torch.frombuffer(bytearray(data), dtype=torch.uint8), path)

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Json:
        if tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.dim() > MAX_DIMENSIONS:
            return None
        layout = torch_name(tensor.layout)
        if layout == "strided":
            node = self._dense(tensor.detach().resolve_conj().resolve_neg(), path)
        elif layout in SPARSE_PARTS:
            dense = {part: getattr(tensor.detach(), part)() for part in SPARSE_PARTS[layout]}
            parts = [self._dense(each.resolve_conj().resolve_neg(), (*path, part)) for part, each in dense.items()]
            node = {"sparse": [layout, list(tensor.shape), parts, tensor.is_sparse and tensor.is_coalesced()]}
        else:
            return None
        if type(tensor) is torch.nn.Parameter:
            return {"parameter": [node, tensor.requires_grad]}
        return {"requires_grad": node} if tensor.requires_grad else node

    def _part(self, tensor: torch.Tensor, part: fragments.Part, path: Path, identity: object) -> Json:
        # Never tied by memory: all ranks must agree on the names, and some may hold an empty part.
        name = self._name(tensor, path, identity)
        self.flat.parts[name] = part
        return {"distributed": name}

    def _dense(self, tensor: torch.Tensor, path: Path) -> Json:
        # Tied weights are separate objects that view the same memory. Empty tensors all have address 0.
        identity: object = tensor.data_ptr() or (id(tensor),)
        if identity in self._names and _view(self.flat.tensors[self._names[identity]]) != _view(tensor):
            identity = identity, _view(tensor)
        return {"tensor": [self._name(tensor, path, identity), _memory_order(tensor)]}

    def _name(self, tensor: torch.Tensor, path: Path, identity: object) -> str:
        if identity not in self._names:
            name = tensor_name(*path)
            if name in self.flat.tensors or name in ("", "__metadata__"):
                name += f"#{len(self.flat.tensors)}"
            self._names[identity] = name
            self.flat.tensors[name] = tensor
        return self._names[identity]

    def _pickled(self, value: object, path: Path) -> Json:
        kind, optional = objects.class_name(type(value)), bool(path) and path[0] in self._optional
        if optional and isinstance(value, torch.nn.Module):
            return placeholder(kind)  # Its weights are in the state_dict, and would be serialised in one piece.
        if self._within and (described := self._described(value, path)):
            return {"object": [kind, place(path), None, *described]}
        pickled, problem = io.BytesIO(), None
        try:
            torch.save(value, pickled, pickle_module=_PICKLE)
        except Exception as error:
            problem = error
        data = None if problem else self._bytes(pickled.getvalue(), path)
        if self._within:
            return {"member": [data, kind, place(path)]}
        if optional:
            return placeholder(kind) if problem else {"pickle": [data, kind, place(path), True]}
        if problem or not _loads_safely(pickled):
            self._objects_left = _MAX_OBJECTS
            if described := self._described(value, path):
                self.flat.needs_class[place(path)] = kind
                return {"object": [kind, place(path), data, *described]}
            self.flat.needs_code[place(path)] = kind
        if problem:
            raise ConfigurationError(
                f"{place(path)} is a {kind}, which cannot be saved ({problem}). "
                "Store tensors, numbers, strings and containers of them instead."
            ) from problem
        return {"pickle": [data, kind, place(path), False]}

    def _described(self, value: object, path: Path) -> list[Json] | None:
        """An enum's name, or an object's contents and attributes, for a script that has its class to fill in."""
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            return [value.name, None, []]
        self._objects_left -= 1
        is_tangled = id(value) in self._within or self._objects_left < 0 or len(path) > _MAX_DEPTH // 2
        if is_tangled or not objects.plain_base(type(value)) or _is_ours(value):
            return None
        self._within.append(id(value))
        described = [
            None,
            self.encode(objects.contents_of(value), path),
            self._items(objects.attributes_of(value), path),
        ]
        self._within.pop()
        return described


class _Pickler(pickle.Pickler):
    """Some libraries keep the callbacks among the hyperparameters, and ours holds the store's credentials."""

    def reducer_override(self, value: object) -> Any:
        if _is_ours(value):
            raise pickle.PicklingError("it holds storage_options")
        return NotImplemented


_PICKLE: Any = SimpleNamespace(**{**vars(pickle), "Pickler": _Pickler})


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Nearly all are, and there may be a hundred thousand."""
    return (
        tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.__dict__)
        and not (tensor.is_conj() or tensor.is_neg() or tensor.ndim > MAX_DIMENSIONS)
    )


def _view(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _is_ours(value: object) -> bool:
    return any(base.__module__.startswith("lightning_preempt.") for base in type(value).__mro__)


def placeholder(kind: str) -> str:
    return f"<{kind}, not loaded>"


def is_placeholder(text: str) -> bool:
    return text == placeholder(text[1:].rpartition(",")[0])


def _loads_safely(pickled: io.BytesIO) -> bool:
    pickled.seek(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.load(pickled, map_location="cpu", weights_only=True)
    except Exception:
        return False
    return True


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, for a layout such as channels_last that kernels depend on."""
    if tensor.is_contiguous():
        return None
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    return order if tensor.permute(order).is_contiguous() else None
