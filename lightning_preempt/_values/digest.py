"""Short digests of any value, which are the same in another process. They store nothing of the value."""

import itertools
from typing import Any

import xxhash

from lightning_preempt._values.arrays import SAMPLES, array_bytes, dense_parts, is_array, sample
from lightning_preempt._values.objects import attributes_of, contents_of
from lightning_preempt._values.types import MAX_INTEGER_BITS, Kind
from lightning_preempt._values.walk import Members, Path, members, walk

_MAX_DEPTH = 8
_MAX_VALUES = 20_000
_NESTED = (Kind.MAPPING, Kind.SEQUENCE, Kind.OBJECT)


def digest(value: object, *, sampled: bool = False, most: int = _MAX_VALUES) -> int:
    """Of the first `most` values within it. A handle counts only by its class.

    Checkpoints hold digests of batches, so a change to the result is a change of the format.
    """

    def enter(path: Path, held: Any, kind: Kind) -> Members:
        if len(path) > _MAX_DEPTH or kind not in _NESTED:
            return ()
        items: Any = ()
        if isinstance(held, set | frozenset):  # Their order differs from process to process.
            items = sorted(held, key=ascii) if len(held) <= most else ()
        elif kind is not Kind.OBJECT:
            items = [each for _, each in members(held, kind, SAMPLES)] if sampled else contents_of(held)
        return list(enumerate(itertools.islice(itertools.chain(items, list(attributes_of(held).values())), most)))

    result = xxhash.xxh3_64()
    for path, each, kind in itertools.islice(walk(value, enter), most):
        result.update(_own_bytes(each, Kind.HANDLE if len(path) > _MAX_DEPTH and kind in _NESTED else kind, sampled))
    return result.intdigest()


def _own_bytes(value: Any, kind: Kind, sampled: bool) -> bytes:
    if kind is Kind.ATOM:
        if isinstance(value, bytes):
            return value
        return (hex(value) if type(value) is int and value.bit_length() > MAX_INTEGER_BITS else ascii(value)).encode()
    if kind is Kind.ARRAY:
        return b"".join(
            f"{part.dtype} {tuple(part.shape)}".encode() + array_bytes(sample(part) if sampled else part)
            for part in ([value] if is_array(value) else dense_parts(value))
        )
    name = type(value).__name__
    if kind in _NESTED:
        return f"{name} {'' if kind is Kind.OBJECT else len(value)}".encode()
    return name.encode()
