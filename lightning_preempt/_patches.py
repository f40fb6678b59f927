"""The one way to change another library's objects for a while."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack

_ABSENT = object()


class Patches(ExitStack):
    """Undoes its patches when it closes. Open it in a `with`, or hand it to a stack that closes."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Replaces an attribute. A value that someone else has put there since stays."""
        self.callback(_put_back, owner, name, value, vars(owner).get(name, _ABSENT))
        _assign(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Wraps a method of one object. `wrapper` gets the original method, then the caller's arguments."""
        wrapped = _WrappedMethod(owner, name, wrapper)
        self.callback(wrapped.remove)
        _assign(owner, name, wrapped)


class SharedPatches:
    """Patches on classes and modules, for where there is no hook to make them in. They last while anyone holds this."""

    def __init__(self, apply: Callable[[Patches], None]) -> None:
        self._apply = apply
        patches = Patches()
        weakref.finalize(self, patches.close)
        apply(patches)

    @classmethod
    def hold(cls, apply: Callable[[Patches], None]) -> "SharedPatches":
        held = _in_place[apply] = _in_place.get(apply) or cls(apply)
        return held

    def __reduce__(self) -> tuple[object, ...]:
        return self.hold, (self._apply,)


_in_place: "weakref.WeakValueDictionary[object, SharedPatches]" = weakref.WeakValueDictionary()


class NotPickled:
    """A base for what hangs on the Trainer during a fit and means nothing in a copy of it."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()


class _WrappedMethod:
    """What `Patches.wrap` puts in a method's place."""

    def __init__(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        self._owner = owner
        self._name = name
        self._wrapper: Callable[..., object] | None = wrapper
        self._original = getattr(owner, name)
        self._shadowed = vars(owner).get(name, _ABSENT)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._wrapper(self._original, *args, **kwargs) if self._wrapper else self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        # Spawned loader workers may be sent the whole Trainer. Their copy gets the plain method.
        return getattr, (self._owner, self._name)

    def remove(self) -> None:
        """A wrapper that someone else has since wrapped stays, but does nothing."""
        self._wrapper = None
        while isinstance(top := vars(self._owner).get(self._name), _WrappedMethod) and top._wrapper is None:
            _assign(self._owner, self._name, top._shadowed)


def _put_back(owner: object, name: str, ours: object, original: object) -> None:
    if vars(owner).get(name) is ours:
        _assign(owner, name, original)


def _assign(owner: object, name: str, value: object) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value  # A DataLoader's `__setattr__` refuses some names.
