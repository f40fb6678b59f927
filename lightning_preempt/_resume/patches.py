"""Wraps methods of single objects, never of classes, and takes the wrappers off again."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class _Wrapped:
    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self.owner, self.name = owner, name
        self.wrapper: Callable[..., Any] | None = wrapper
        self.original = getattr(owner, name)
        self.shadowed = vars(owner).get(name, _ABSENT)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.original, *args, **kwargs) if self.wrapper else self.original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned loader workers may be sent the whole Trainer. Their copy gets the plain method.
        return getattr, (self.owner, self.name)


class Unpickled:
    """A base for what hangs on the Trainer during a fit and means nothing in a copy of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Patches:
    def __init__(self) -> None:
        self._wrapped: list[_Wrapped] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is called with the original method, then the caller's arguments."""
        self._wrapped.append(_Wrapped(owner, name, wrapper))
        vars(owner)[name] = self._wrapped[-1]

    def undo(self) -> None:
        """A wrapper that someone else has since wrapped stays, but does nothing."""
        while self._wrapped:
            wrapped = self._wrapped.pop()
            wrapped.wrapper, attributes = None, vars(wrapped.owner)
            while isinstance(top := attributes.get(wrapped.name), _Wrapped) and top.wrapper is None:
                if top.shadowed is _ABSENT:
                    del attributes[top.name]
                else:
                    attributes[top.name] = top.shadowed
