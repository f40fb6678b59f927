"""The script's own objects as plain data, and back, without importing or calling anything that the store names."""

import collections
import dataclasses
import enum
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.nn.utils.prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_preempt._values import metrics

T = TypeVar("T")
Contents = list[Any] | int | float | str | None  # What an object holds as a container, a number or a text.

_CONTAINERS = (collections.OrderedDict, dict, list, collections.deque, set, frozenset, tuple)
_BASES = (*_CONTAINERS, int, float, str, SimpleNamespace)
_ALWAYS_KNOWN = (*_BASES, collections.defaultdict, collections.Counter)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=4096)(function)


def class_name(cls: type) -> str:
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"  # As a spawned rank calls it.


@per_class
def plain_base(cls: type) -> Any:
    """The built-in class that an object's state lies in, beside its attributes. `None` if C code holds some of it."""
    base: Any = next((base for base in _BASES if issubclass(cls, base)), object)
    if cls is object or hasattr(cls, "__del__"):
        return None
    try:
        base.__new__(cls)
    except TypeError:
        return None
    return base


@per_class
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    found = (item for base in cls.__mro__ for item in vars(base).items())
    return {name: slot for name, slot in found if type(slot) is MemberDescriptorType and not name.endswith("__")}


def attributes_of(thing: object) -> dict[str, Any]:
    """Reads them past any property or `__getattr__`. Do not change the result."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        attributes = {}
    for name, slot in _slots(type(thing)).items():
        with suppress(AttributeError):
            attributes = {**attributes, name: slot.__get__(thing)}
    return attributes


def set_attribute(thing: object, name: str, value: object) -> None:
    """Writes past any `__setattr__`, as a frozen dataclass and `nn.Module` have."""
    if slot := _slots(type(thing)).get(name):
        slot.__set__(thing, value)
    else:
        object.__getattribute__(thing, "__dict__")[name] = value


def contents_of(thing: Any) -> Contents:
    """A mapping gives its keys and values in turn."""
    base = plain_base(type(thing))
    if base in (dict, collections.OrderedDict):
        return [part for item in list(base.items(thing)) for part in item]  # In one go, as a thread may be adding.
    if base in _CONTAINERS:
        return list(base.__iter__(thing))
    return base.__getnewargs__(thing)[0] if base in (int, float, str) else None


def set_contents(container: Any, contents: list[Any]) -> None:
    base = plain_base(type(container))
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


def build(cls: type, contents: Any, attributes: Mapping[str, object]) -> object:
    """Makes an instance without running any of the class's own code."""
    base = plain_base(cls)
    thing = base.__new__(cls, contents) if base in (tuple, frozenset, int, float, str) else base.__new__(cls)
    if isinstance(thing, dict | list | set | collections.deque):
        set_contents(thing, contents)
    for name, value in attributes.items():
        set_attribute(thing, name, value)
    return thing


class ScriptClasses:
    """The classes that a load may fill in: those of the script's live objects, and those defined beside them."""

    def __init__(self, live: Iterable[object] = ()) -> None:
        self.missing: dict[str, str] = {}  # By place: what a load had to put a stand-in for.
        self._live = live
        self._classes: dict[str, type] | None = None
        self._instances: dict[type, dict[int, object]] = collections.defaultdict(dict)

    def find(self, name: str) -> type | None:
        if self._classes is None:
            for thing in self._live:
                self._instances[thing if isinstance(thing, type) else type(thing)][id(thing)] = thing
            classes = {*_ALWAYS_KNOWN, *self._instances, *_related_classes(self._instances), *_torch_classes()}
            self._classes = {class_name(cls): cls for cls in [*classes, *self._instances]}
        return self._classes.get(name)

    def take_instance(self, cls: type, attributes: Mapping[str, object]) -> object:
        """The script's own instance whose plain attributes are most like these, if it has one left."""

        def likeness(thing: object) -> int:
            live = attributes_of(thing)
            return sum(
                type(each) in (str, int, float, bool) and repr(live.get(name)) == repr(each)
                for name, each in attributes.items()
            )

        instances = self._instances.get(cls, {})
        best = max((each for each in instances.values() if each is not cls), key=likeness, default=None)
        return instances.pop(id(best), None)


def _related_classes(classes: Iterable[type]) -> Iterable[type]:
    bases = {
        base
        for cls in classes
        for base in cls.__mro__
        if base.__module__.partition(".")[0] not in sys.stdlib_module_names
    }
    modules = {base.__module__: getattr(sys.modules.get(base.__module__), "__dict__", {}) for base in bases}
    namespaces = [*modules.items(), *((base.__module__, vars(base)) for base in bases)]
    for module, namespace in namespaces:
        for value in list(namespace.values()):
            cls = value if issubclass(type(value), type) else type(value)
            is_data = dataclasses.is_dataclass(cls) or issubclass(cls, enum.Enum | tuple | torch.nn.Module)
            if is_data or cls.__module__ == module:
                yield cls


def _torch_classes() -> Iterable[type]:
    """Layers, their hooks, metrics, optimizers and schedulers, which training may add."""
    for module in (torch.nn, torch.nn.utils.prune, torch.optim, torch.optim.lr_scheduler):
        yield from (value for value in vars(module).values() if isinstance(value, type))
    yield from (SpectralNorm, WeightNorm, *metrics.classes())
