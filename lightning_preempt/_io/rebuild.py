"""Puts a state tree together again from what `flatten` made. Runs no stored code unless asked to."""

import argparse
import base64
import collections
import datetime
import importlib
import io
import pathlib
import pickle
from collections.abc import Callable, Collection, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from lightning_preempt._errors import IncompatibleCheckpointError
from lightning_preempt._io.fingerprint import as_integers
from lightning_preempt._io.flatten import (
    COLLECTIONS,
    DEFAULT_FACTORIES,
    SPARSE_PARTS,
    Json,
    placeholder,
)
from lightning_preempt._io.objects import ScriptClasses, build, plain_base, set_attribute
from lightning_preempt._log import printable

_Items = list[tuple[Json, Json]]

SAFE_LOAD_FIX = (
    "Store plain values instead, allow the class with torch.serialization.add_safe_globals, "
    "or pass weights_only=False if you trust everyone who can write to the store."
)


def rebuild(
    tree: Json, tensors: Mapping[str, torch.Tensor], *, weights_only: bool, classes: ScriptClasses | None = None
) -> Any:
    """With `classes`, the script's own objects are filled in, and get a stand-in where it no longer has their class."""
    return _Rebuilder(tensors, weights_only, classes).decode(tree)


def tensor_names(node: Json, kinds: Collection[str] = ("tensor", "distributed")) -> set[str]:
    """Those that the tree refers to. The kind "distributed" is for the ones that were sharded."""
    if isinstance(node, dict):
        ((kind, content),) = node.items()
        if kind in kinds:
            return {content[0] if kind == "tensor" else content}
        return tensor_names(content, kinds)
    return set().union(*(tensor_names(each, kinds) for each in node)) if isinstance(node, list) else set()


def items_of(node: Json) -> _Items:
    """Those of a stored mapping, still undecoded. Anything else has none."""
    kinds: Mapping[str, Any] = node if isinstance(node, dict) else {}
    return list(kinds.get("dict") or kinds.get("ordered_dict", [[]])[0])


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise IncompatibleCheckpointError(f"The checkpoint has a dtype that this torch lacks: {name!r}. Upgrade torch.")
    return dtype


class _Rebuilder:
    """One walk over a stored tree. A node of the wrong shape raises."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], weights_only: bool, classes: ScriptClasses | None) -> None:
        self._tensors = dict(tensors)
        self._weights_only, self._classes = weights_only, classes
        self._kinds: dict[str, Callable[..., object]] = {
            "float": float,
            "complex": lambda parts: complex(*self.decode(parts)),
            "bytes": self._bytes,
            "bytearray": lambda node: bytearray(self._bytes(node)),
            "range": lambda bounds: range(*bounds),
            "timedelta": lambda parts: datetime.timedelta(*parts),
            "date": datetime.date.fromisoformat,
            "datetime": datetime.datetime.fromisoformat,
            "path": pathlib.Path,
            "dict": self._dict,
            "ordered_dict": lambda parts: self._ordered_dict(*parts),
            "counter": lambda items: collections.Counter(self._dict(items)),
            "default_dict": lambda parts: collections.defaultdict(DEFAULT_FACTORIES[parts[0]], self._dict(parts[1])),
            "deque": lambda parts: collections.deque(self.decode(parts[0]), parts[1]),
            "namespace": lambda items: argparse.Namespace(**self._dict(items)),
            "omegaconf": self._omegaconf,
            "omegaconf_type": self._omegaconf_type,
            "numpy_dtype": _numpy_dtype,
            "numpy": lambda parts: self._numpy(*parts),
            "dtype": dtype_named,
            "device": torch.device,
            "tensor": lambda parts: self._dense(*parts),
            "distributed": self._tensors.__getitem__,
            "sparse": lambda parts: self._sparse(*parts),
            "parameter": lambda parts: torch.nn.Parameter(self.decode(parts[0]), requires_grad=parts[1]),
            "requires_grad": lambda node: self.decode(node).detach().requires_grad_(),
            "pickle": lambda parts: self._unpickle(*parts),
            "member": lambda parts: self._member(*parts),
            "object": lambda parts: self._object(*parts),
        }

    def decode(self, node: Json) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        return COLLECTIONS[kind](self.decode(content)) if kind in COLLECTIONS else self._kinds[kind](content)

    def _dict(self, items: _Items) -> dict[Any, Any]:
        return {self.decode(key): self.decode(value) for key, value in items}

    def _ordered_dict(self, items: _Items, attributes: _Items) -> object:
        result = collections.OrderedDict(self._dict(items))
        vars(result).update(self._dict(attributes))
        return result

    def _bytes(self, node: Json) -> bytes:
        return base64.b64decode(node) if isinstance(node, str) else bytes(self.decode(node).numpy())

    def _numpy(self, dtype: str, shape: list[int] | None, data: Json) -> object:
        array = np.ndarray(shape or (), _numpy_dtype(dtype), buffer=bytearray(self._bytes(data)))
        return array[()] if shape is None else array

    def _omegaconf(self, node: Json) -> object:
        omegaconf, content = _omegaconf_module(), self.decode(node)
        return omegaconf.OmegaConf.create(content, flags={"allow_objects": True}) if omegaconf else content

    def _omegaconf_type(self, name: str) -> object:
        omegaconf = _omegaconf_module()
        if name == "ListConfig":
            return omegaconf.ListConfig if omegaconf else list
        return omegaconf.DictConfig if omegaconf else dict

    def _dense(self, name: str, order: list[int] | None) -> torch.Tensor:
        if order is not None and type(self._tensors[name]) is torch.Tensor:
            inverse, tensor = sorted(range(len(order)), key=order.__getitem__), self._tensors[name]
            if not tensor.permute(order).is_contiguous():
                self._tensors[name] = (
                    as_integers(tensor).permute(order).contiguous().view(tensor.dtype).permute(inverse)
                )
        return self._tensors[name]

    def _sparse(self, layout: str, shape: list[int], nodes: Json, coalesced: bool) -> torch.Tensor:
        parts = dict(zip(SPARSE_PARTS[layout], self.decode(nodes), strict=True)).values()
        if layout == "sparse_coo":
            indices, values = parts
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
        compressed, plain, values = parts
        return torch.sparse_compressed_tensor(
            compressed, plain, values, shape, layout=getattr(torch, layout), check_invariants=True
        )

    def _object(self, kind: str, place: str, data: Json, member: str | None, contents: Json, items: _Items) -> object:
        if data is not None:
            try:
                return self._unpickle(data, kind, place, optional=False)
            except IncompatibleCheckpointError:
                if self._classes is None:
                    raise
        if self._classes is None:
            return placeholder(kind)  # Not even pickle could hold it.
        cls, missing = self._classes.find(kind), self._classes.missing
        attributes, whole, missing_before = {}, {}, len(missing)
        for key, node in items:
            name, count = self.decode(key), len(missing)
            attributes[name] = self.decode(node)
            if len(missing) == count:
                whole[name] = attributes[name]
        if member is not None and member in getattr(cls, "__members__", ()):
            return getattr(cls, member)
        if cls is None or member is not None or not plain_base(cls):
            missing[place] = kind
            return member or (SimpleNamespace(**attributes) if contents is None else self.decode(contents))
        # Only the script's own instance has what cannot be stored, such as a lock or a function.
        if (
            len(whole) < len(attributes)
            and contents is None
            and (live := self._classes.take_instance(cls, whole)) is not None
        ):
            for name, value in whole.items():
                set_attribute(live, name, value)
            while len(missing) > missing_before:
                missing.popitem()
            return live
        return build(cls, self.decode(contents), attributes)

    def _member(self, data: Json, kind: str, place: str) -> object:
        value = self._unpickle(data, kind, place, optional=True)
        if type(value) is str and self._classes is not None:
            self._classes.missing[place] = kind
        return value

    def _unpickle(self, data: Json, kind: str, place: str, optional: bool) -> object:
        try:
            return torch.load(io.BytesIO(self._bytes(data)), map_location="cpu", weights_only=self._weights_only)
        except MemoryError:
            raise
        except Exception as error:
            if optional:
                return placeholder(kind)
            if self._weights_only and isinstance(error, pickle.UnpicklingError):
                problem = f"and loading it would run code from the store. {SAFE_LOAD_FIX}"
            else:
                problem = f"which failed to load ({error!r}). Make its class importable."
            raise IncompatibleCheckpointError(printable(f"{place} is a {kind}, {problem}")) from None


def _numpy_dtype(name: str) -> np.dtype[np.generic]:
    dtype = np.dtype(name)
    if dtype.hasobject:
        raise ValueError("an array of objects would read pointers from the store")
    return dtype


def _omegaconf_module() -> ModuleType | None:
    try:
        return importlib.import_module("omegaconf")
    except ImportError:
        return None
