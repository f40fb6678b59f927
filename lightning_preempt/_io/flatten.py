"""Splits a state tree into JSON and a flat table of dense tensors. `rebuild` is the inverse.

In the JSON, scalars and lists stand for themselves. Anything else is an object with one key: a tag from the table in
`_values/types.py`, or one of "tensor", "distributed", "wrapper", "wrapper_part", "object", "member" and "pickle".
"""

import enum
import io
import math
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._io import fragments
from lightning_preempt._log import printable
from lightning_preempt._store.manifest import MAX_DIMENSIONS
from lightning_preempt._values import dtensors, objects
from lightning_preempt._values.arrays import is_freed, is_wrapper
from lightning_preempt._values.types import MAX_INTEGER_BITS, split_bytes, type_of
from lightning_preempt._values.walk import Path

Json = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None

_MAX_DEPTH = 100
_MAX_OBJECTS = 10_000  # Within one of the script's own.
_ITEMS = (type(dict[str, int]().items()), type(OrderedDict[str, int]().items()))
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
        cls = type(value)
        if cls is str or cls is bool or value is None:
            return value  # type: ignore[no-any-return]
        if (cls is int and value.bit_length() <= MAX_INTEGER_BITS) or (cls is float and math.isfinite(value)):
            return value  # type: ignore[no-any-return]
        if cls in (torch.Tensor, torch.nn.Parameter) and value.__dict__ and (part := fragments.part_of(value)):
            return self._part(value, part, path, (id(value), part))
        if cls is torch.Tensor and _is_dense(value):
            return self._dense(value.resolve_conj().resolve_neg() if value.is_conj() or value.is_neg() else value, path)
        if len(path) > _MAX_DEPTH:
            raise ConfigurationError(f"{place(path[:6])} contains itself, or is nested too deep. Save a flat copy.")
        if cls is list:
            return [self.encode(each, (*path, index)) for index, each in enumerate(value)]
        if row := type_of(value):
            parts: Any = row.split(value)
            is_several = type(parts) is tuple
            return {row.tag: [self._member(each, path) for each in parts] if is_several else self._member(parts, path)}
        if dtensors.is_distributed(value) and is_wrapper(local := dtensors.local(value)):
            # How its inner tensors divide is the subclass's secret, so only the same part of the whole can take it.
            box = [list(each) for each in dtensors.part_of(value)]
            return {"wrapper_part": [tensor_name(*path), box, self._wrapper(local, path)]}
        if dtensors.is_distributed(value):
            return self._part(dtensors.local(value), dtensors.part_of(value), path, (path,))
        return self._wrapper(value, path) if is_wrapper(value) else self._pickled(value, path)

    def _wrapper(self, tensor: Any, path: Path) -> Json:
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name).detach() for name in names}
        parts = self.encode([inner, context, tensor.shape, tensor.stride()], path)
        return {"wrapper": [objects.class_name(type(tensor)), place(path), parts]}

    def _member(self, part: Any, path: Path) -> Json:
        if type(part) in _ITEMS:
            return [[self.encode(key, path), self.encode(value, (*path, key))] for key, value in list(part)]
        return self.encode(part, path)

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
        kind = objects.class_name(type(value))
        optional = bool(path) and path[0] in self._optional
        if optional and isinstance(value, torch.nn.Module):
            return placeholder(kind)  # Its weights are in the state_dict, and would be serialised in one piece.
        if self._within and (described := self._described(value, path)):
            return {"object": [kind, place(path), None, *described]}
        pickled = io.BytesIO()
        problem = None
        try:
            torch.save(value, pickled, pickle_module=_PICKLE)
        except Exception as error:
            problem = error
        data = None if problem else self.encode(split_bytes(pickled.getvalue()), path)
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
            self._member(objects.attributes_of(value).items(), path),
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


def _is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout is torch.strided and not is_special and tensor.ndim <= MAX_DIMENSIONS and not is_freed(tensor)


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
