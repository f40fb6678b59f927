"""Short digests of any value, which are the same in another process. They store nothing of the value."""

import enum
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from lightning_preempt._io import dtensors
from lightning_preempt._io.fingerprint import as_integers, memory_of
from lightning_preempt._io.objects import attributes_of, contents_of, plain_base

SAMPLES = 256  # Of an array that is not read whole.
_MAX_DEPTH = 8
_MAX_VALUES = 20_000


def digest(value: object, *, sampled: bool = False) -> int:
    """An object whose state lies in C code counts only by its class."""
    result = xxhash.xxh3_64()
    for part in itertools.islice(_parts(value, sampled, 0), _MAX_VALUES):
        result.update(part)
    return result.intdigest()


def is_array(value: object) -> bool:
    """Whether `value` is a dense tensor or array of numbers."""
    if isinstance(value, torch.Tensor):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) or dtensors.is_distributed(value)
        return (
            is_plain and value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)
        )
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OT" and not value.dtype.hasobject


def array_bytes(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        dense = as_integers(dtensors.local(array).detach().resolve_conj().resolve_neg()).cpu().contiguous()
        return bytes(memory_of(dense))
    return np.ndarray.tobytes(array)


def sample(array: Any) -> Any:
    """Evenly spread items, at a cost that does not grow with the array."""
    array = dtensors.local(array).detach() if isinstance(array, torch.Tensor) else array.view(np.ndarray)
    size = int(np.prod(array.shape))
    if size <= SAMPLES:
        return array
    index = np.unravel_index(_spread(size), tuple(array.shape))
    return array[
        tuple(map(torch.from_numpy, map(np.ascontiguousarray, index))) if isinstance(array, torch.Tensor) else index
    ]


def sample_items(container: Any) -> list[Any]:
    if isinstance(container, list | tuple):
        return [container[index] for index in _spread(len(container)).tolist()]
    return list(itertools.islice(dict.values(container) if isinstance(container, dict) else container, SAMPLES))


def _spread(size: int) -> NDArray[np.int64]:
    return np.linspace(0, size - 1, min(size, SAMPLES), dtype=np.int64)


def _parts(value: Any, sampled: bool, depth: int) -> Iterator[bytes]:
    cls: type = type(value)
    if value is None or isinstance(value, bool | int | float | complex | str | enum.Enum | np.generic):
        yield ascii(value).encode()
    elif isinstance(value, bytes | bytearray):
        yield bytes(value)
    elif is_array(value):
        yield f"{value.dtype} {tuple(value.shape)}".encode() + array_bytes(sample(value) if sampled else value)
    elif depth > _MAX_DEPTH or not plain_base(cls):
        yield cls.__name__.encode()
    else:
        is_container = isinstance(value, dict | list | tuple | deque | set | frozenset)
        yield f"{cls.__name__} {len(value) if is_container else ''}".encode()
        items = sample_items(value) if sampled and is_container else contents_of(value) if is_container else None
        if isinstance(value, set | frozenset):  # Their order differs from process to process.
            items = sorted(value, key=ascii) if len(value) <= _MAX_VALUES else []
        for item in itertools.chain(items if isinstance(items, list) else (), attributes_of(value).values()):
            yield from _parts(item, sampled, depth + 1)
