"""The digest of a batch of any nesting or class: its arrays, numbers and texts. It holds no sample."""

import enum
import itertools
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from lightning_preempt._checks.fingerprint import BatchDigest
from lightning_preempt._state.attributes.scope import searched_attributes
from lightning_preempt._state.paths import PATH_VALUE
from lightning_preempt._values import dtensors
from lightning_preempt._values.types import Kind, kind_of

Leaf = NDArray[Any] | float | str | bytes

_MAX_DEPTH = 32
_MAX_VALUES = 100_000
_MAX_ITEMS = 1 << 28  # Of one array. A larger one is the whole dataset, which the batch only points to.
_MAX_FIELD_DEPTH = 3
_MAX_FIELD_WIDTH = 32
_MAX_TUPLE = 8  # A longer list holds samples, and not fields.
_COLUMNS = 1021  # A prime, so that the table lines up with no array's own rows.
_FEWEST_FLOATS = 4  # Fewer could be worked out from the sketch.


class _Field:
    """Takes in one field's values. Floats are kept apart, since only they can be rounded otherwise."""

    def __init__(self) -> None:
        self.floats = xxhash.xxh3_64()
        self.others = xxhash.xxh3_64()
        self.columns = np.zeros(_COLUMNS)
        self.count = 0

    def add(self, leaf: Leaf) -> None:
        if isinstance(leaf, str | bytes):
            self.others.update(ascii(leaf).encode())
            return
        array = np.ascontiguousarray(leaf)
        self.others.update(f"{array.dtype} {array.shape}".encode())
        flat = array.reshape(-1)
        (self.floats if array.dtype.kind == "f" else self.others).update(flat.view(np.uint8).data)
        if array.dtype.kind == "f":
            with np.errstate(all="ignore"):
                columns = _column_sums(flat)
                if not np.isfinite(columns).all():
                    columns = _column_sums(np.nan_to_num(flat, nan=-1, posinf=2, neginf=-2))
            self.columns += np.roll(columns, self.count)
            self.count += flat.size

    def sketch(self, phase: int) -> NDArray[np.float64]:
        """Scaled to the field's own size, so that large values in one field do not hide a change in another."""
        if not 0 < (size := math.hypot(*self.columns)) < math.inf:
            return np.zeros(2)
        weights = np.cos(np.outer((1.0, 1.7), np.arange(_COLUMNS + 1) ** 2 + phase))
        return np.asarray((weights * np.append(self.columns / size, math.log(size))).sum(1))


def digest_batch(batch: object, is_excluded: Callable[[str], bool] = lambda name: False) -> BatchDigest:
    fields: dict[str, _Field] = defaultdict(_Field)
    for name, leaf in itertools.islice(_leaves(batch, "batch", _MAX_FIELD_DEPTH, ()), _MAX_VALUES):
        fields[name].add(leaf)
    digest: BatchDigest = {"fields": {}, "names": {}, "sketch": []}
    sketch = np.zeros(2)
    count = 0
    for name, field in fields.items():
        key = xxhash.xxh32_hexdigest(ascii(name).encode())
        digest["names"][key] = name
        digest["fields"][key] = []
        if not is_excluded(name):
            digest["fields"][key] = [field.floats.hexdigest(), field.others.hexdigest()]
            sketch = sketch + field.sketch(int(key, 16) % 10_000)
            count = count + field.count
    digest["sketch"] = sketch.tolist() if count >= _FEWEST_FLOATS else []
    return digest


def _leaves(value: Any, name: str, levels: int, above: tuple[int, ...]) -> Iterator[tuple[str, Leaf]]:
    """`levels` more keys may join the field's name. What cannot be read, such as state in C code, is left out."""
    if isinstance(value, str | os.PathLike):
        text = str(value)
        yield name, os.path.basename(text) if PATH_VALUE.match(text) else text  # The mount may change.
    elif isinstance(value, bytes | bytearray):
        yield name, bytes(value)
    elif isinstance(value, float | np.floating):
        yield name, float(value)
    elif value is None or isinstance(value, int | complex | enum.Enum | np.generic):
        yield name, str(value)
    elif type(value) is np.ndarray and value.dtype.kind not in "OT" and not value.dtype.hasobject:
        yield name, value if value.size <= _MAX_ITEMS else str(value.shape)
    elif len(above) < _MAX_DEPTH and id(value) not in above:
        members: list[tuple[object, object]] = []
        with suppress(Exception):
            members = _members(value)
        has_fields = levels > 0 and len(members) <= _MAX_FIELD_WIDTH
        for key, member in members:
            if key is None:
                yield from _leaves(member, name, 0, (*above, id(value)))
            else:
                inner = f"{name}.{key}" if has_fields else name
                yield from _leaves(member, inner, (levels - 1) * has_fields, (*above, id(value)))


def _members(value: Any) -> list[tuple[object, object]]:
    """With the key `None` for those that are no fields of their own."""
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return [(None, part) for part in _tensor_parts(dtensors.local(value).detach())]
    if isinstance(value, dict):  # Sorted, since the keys may have come out of a set.
        return sorted(dict.items(value), key=_key)
    if isinstance(value, set | frozenset):
        return [(None, held) for held in sorted(value, key=ascii)]
    if isinstance(value, list | tuple | deque):
        has_fields = len(value) <= _MAX_TUPLE and not all(isinstance(held, str | int | float) for held in value)
        return list(itertools.zip_longest(getattr(value, "_fields", range(len(value) * has_fields)), value))
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):  # A data frame, an image.
        if math.prod(getattr(value, "shape", ())) > _MAX_ITEMS:
            return []
        array = np.asarray(value)
        return [(None, held) for held in array.flat] if array.dtype.kind in "OT" else [(None, array)]
    if kind_of(value) is not Kind.OBJECT:
        return []
    return sorted((item for item in searched_attributes(value).items() if _is_data(*item)), key=_key)


def _key(item: tuple[object, object]) -> str:
    return str(item[0])


def _is_data(name: object, value: object) -> bool:
    """A private number or text is more often a handle than data, and a batch may point back at where it came from."""
    is_private_atom = str(name).startswith("_") and kind_of(value) is Kind.ATOM
    return not is_private_atom and not isinstance(value, Dataset | DataLoader | torch.nn.Module)


def _tensor_parts(tensor: torch.Tensor) -> list[object]:
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    if tensor.is_meta or tensor.numel() > _MAX_ITEMS:
        return [str(tuple(tensor.shape))]
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    tensor = tensor.int_repr() if tensor.is_quantized else tensor.cpu().float() if is_narrow else tensor
    return [tensor.to("cpu", copy=True).numpy(force=True)]  # Or the script could never resize it again.


def _column_sums(flat: NDArray[Any]) -> NDArray[np.float64]:
    whole = flat.size - flat.size % _COLUMNS
    sums = flat[:whole].reshape(-1, _COLUMNS).sum(0, dtype=np.float64)
    sums[: flat.size - whole] += flat[whole:]
    return np.asarray(sums)
