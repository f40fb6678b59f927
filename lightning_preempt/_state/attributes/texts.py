"""Text may be a secret, or a path of the old machine. So only its digest is stored, and a resume looks that up."""

import enum
import itertools
import pathlib
import sys
import types
from collections.abc import Iterable, Iterator

import xxhash

from lightning_preempt._values.types import Kind
from lightning_preempt._values.walk import Members, members, walk

_MAX_VALUES = 1000  # Within one global, or one attribute of a class.
_LIBRARIES_WITHOUT_SCRIPTS = {*sys.stdlib_module_names, "torch", "numpy"}


def is_text(value: object) -> bool:
    cls = type(value)
    return issubclass(cls, str | bytes | pathlib.PurePath) and not issubclass(cls, enum.Enum)


def digest_of_text(text: object) -> str:
    data = text if isinstance(text, bytes) else str(text).encode(errors="surrogatepass")
    return xxhash.xxh3_64_hexdigest(type(text).__name__.encode() + data)


def known_texts(live: Iterable[object]) -> dict[str, object]:
    """By digest: the texts among these values, and those in their classes' code and in those classes' modules."""
    values = list(live)
    bases = {base for cls in set(map(type, values)) for base in cls.__mro__}
    classes = [cls for cls in bases if str(cls.__module__).partition(".")[0] not in _LIBRARIES_WITHOUT_SCRIPTS]
    modules = {sys.modules.get(cls.__module__) for cls in classes} - {None}
    defined = [each for namespace in (*classes, *modules) for each in list(vars(namespace).values())]
    defined += [each for each in values if type(each) is types.FunctionType]
    literals = (literal for each in defined for literal in _literals(each))
    return {digest_of_text(each): each for each in itertools.chain(literals, values) if is_text(each)}


def _literals(definition: object) -> Iterator[object]:
    def enter(path: object, value: object, kind: Kind) -> Members:
        within = list(members(value, kind, _MAX_VALUES)) if kind is not Kind.OBJECT else []
        return within or list(enumerate(_parts_of_code(value)))

    return (value for _, value, _ in itertools.islice(walk(definition, enter), _MAX_VALUES))


def _parts_of_code(value: object) -> tuple[object, ...]:
    if type(value) is types.FunctionType:
        return value.__code__, value.__defaults__, vars(value).get("__wrapped__")
    if type(value) is types.CodeType:
        return value.co_consts
    if type(value) is property:
        return value.fget, value.fset
    return (value.__func__,) if type(value) is staticmethod or type(value) is classmethod else ()
